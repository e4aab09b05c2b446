//! What the host counts about a plugin.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Defines an enum whose cases are the values of a metric label.
macro_rules! label {
    ($kind:ident { $($case:ident $name:literal),* $(,)? }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $kind { $($case),* }

        impl $kind {
            pub const NAMES: &[&str] = &[$($name),*];

            pub fn name(self) -> &'static str {
                Self::NAMES[self as usize]
            }
        }
    };
}

label!(Event {
    Configure "configure", Tick "tick", Login "login", Gone "gone", Method "method", Publish "publish",
    Delivery "delivery", Close "close", Cancel "cancel", Lost "lost", DialFailed "dial_failed", Restored "restored",
    Terms "terms", Setback "setback", Settlement "settlement", Outcome "outcome", Result "result",
});

label!(Verdict {
    Forward "forward", Allow "allow", Pass "pass", Delay "delay", Refuse "refuse", Route "route", Replace "replace",
    Change "change", Reject "reject", Hold "hold", Suppress "suppress", Answer "answer", Recover "recover",
    Retry "retry", GiveUp "give_up", Keep "keep", Tell "tell", Wait "wait", Absorb "absorb", Defer "defer",
});

label!(Action {
    CancelConsumer "cancel_consumer", ResubscribeConsumer "resubscribe_consumer", SetPrefetch "set_prefetch",
    CloseChannel "close_channel", CloseClient "close_client", Broker "broker_call", Http "http_request", MapNames "map_names",
});

label!(Cause { Trap "trap", Deadline "deadline", Memory "memory", Stack "stack", Sleep "sleep", Invalid "invalid" });

impl Verdict {
    pub fn has_effect(self) -> bool {
        !matches!(self, Self::Forward | Self::Allow | Self::Pass)
    }
}

/// A counter that one thread writes, which therefore needs no locked instruction.
#[derive(Default)]
pub struct Count(AtomicU64);

impl Count {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// One worker's counts for one plugin, on cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
pub struct Stats {
    pub calls: [Count; Event::NAMES.len()],
    pub nanos: Count,
    /// By `Mode`, then by kind.
    pub verdicts: [[Count; Verdict::NAMES.len()]; 2],
    pub actions: [[Count; Action::NAMES.len()]; 2],
    pub faults: [Count; Cause::NAMES.len()],
    /// Events that were not offered to the plugin because it keeps failing.
    pub skipped: Count,
}
