//! A circuit breaker that keeps a failing plugin from keeping its worker busy.
//!
//! Faults draw on a budget of CPU time that refills at a tenth of real time. Whatever faulted waits
//! until the budget is full again, and so do new logins from a user and address that has faulted on
//! two connections. A delivery that faulted is not offered again until then, whomever it goes to. With
//! half of the budget spent the plugin is called only for clients that it has served since their last
//! fault, and with all of it spent for nobody.
//!
//! The extra time that a large message brings is not drawn from the budget, which one such fault would
//! empty. Instead its user and address go without extra time for ten times as long as they wasted.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use amqplug_core::Time;
use amqplug_core::frame::{Properties, TableBuilder};
use amqplug_core::policy::{ClientInfo, MessageEvent};
use sha2::{Digest, Sha256};

/// Faults may take one part in this many of a worker's time.
const REFILL_DIVISOR: u32 = 10;
/// Charged on top of what was measured, as the start of a call is not.
const FAULT_OVERHEAD: Duration = Duration::from_micros(500);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
const MAX_RECENT_FAULTS: usize = 32;

/// A user and an address, which a client keeps when it reconnects.
type Identity = (Box<str>, Option<IpAddr>);

fn identity(client: &ClientInfo) -> Identity {
    (client.user.clone(), client.peer.address.map(|address| address.ip()))
}

/// The same for each copy of a message. A broker counts redeliveries in headers that begin with `x-`.
fn digest(message: &MessageEvent) -> [u8; 32] {
    let properties = Properties::parse(message.properties).unwrap_or_default();
    let headers = TableBuilder::filtered(properties.headers.unwrap_or_default(), |name| !name.starts_with(b"x-"));
    let properties = Properties { headers: Some(headers.table()), ..properties }.to_vec();
    let parts = [message.exchange, b"\0", message.routing_key, b"\0", &properties];
    parts.into_iter().chain(message.body.pieces()).fold(Sha256::new(), Digest::chain_update).finalize().into()
}

pub struct Breaker {
    budget: Duration,
    /// When the budget will be full again. None while it is known to be.
    full_at: Option<Time>,
    /// The clients that have faulted since the budget was last full.
    faulted: VecDeque<(u64, Identity)>,
    /// The size and digest of each delivery that has faulted since then.
    poison: VecDeque<(u64, [u8; 32])>,
    /// Who gets no extra time, and until when.
    wasteful: VecDeque<(Identity, Time)>,
    /// Connected clients whose last method or message the plugin handled without a fault.
    served: foldhash::HashSet<u64>,
    /// Saves a lookup for each message of a burst.
    last_served: Option<u64>,
}

impl Breaker {
    pub fn new(deadline: Duration) -> Self {
        Self {
            budget: (deadline * 8).max(Duration::from_secs(2)),
            full_at: None,
            faulted: VecDeque::new(),
            poison: VecDeque::new(),
            wasteful: VecDeque::new(),
            served: foldhash::HashSet::default(),
            last_served: None,
        }
    }

    /// True if `admits` would say yes to anything; needs no clock.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.full_at.is_none()
    }

    fn until_full(&self, now: Time) -> Duration {
        self.full_at.unwrap_or(now).saturating_sub(now)
    }

    pub fn refill(&mut self, now: Time) {
        if self.until_full(now).is_zero() {
            self.full_at = None;
            self.faulted.clear();
            self.poison.clear();
        }
    }

    pub fn admits(&self, now: Time, client: Option<u64>) -> bool {
        let allowed = if client.is_some_and(|id| self.served.contains(&id)) { self.budget } else { self.budget / 2 };
        self.until_full(now) / REFILL_DIVISOR <= allowed
    }

    /// How long whatever has just faulted is to wait.
    pub fn backoff(&self, now: Time) -> Duration {
        self.until_full(now).min(MAX_BACKOFF)
    }

    /// Slows a sender that reconnects after each fault. One faulty connection delays no login.
    pub fn login_delay(&self, now: Time, client: &ClientInfo) -> Duration {
        let wanted = identity(client);
        let connections = self.faulted.iter().filter(|(_, identity)| *identity == wanted).count();
        if connections >= 2 { self.backoff(now) } else { Duration::ZERO }
    }

    #[inline]
    pub fn record_success(&mut self, client: u64) {
        if self.last_served.replace(client) != Some(client) {
            self.served.insert(client);
        }
    }

    pub fn record_fault(&mut self, now: Time, took: Duration, client: Option<&ClientInfo>) {
        self.refill(now);
        self.full_at = Some(now + self.until_full(now) + (took + FAULT_OVERHEAD) * REFILL_DIVISOR);
        let Some(client) = client else { return };
        self.forget(client.id);
        if self.faulted.iter().all(|(id, _)| *id != client.id) {
            self.faulted.truncate(MAX_RECENT_FAULTS - 1);
            self.faulted.push_front((client.id, identity(client)));
        }
    }

    pub fn grants_extra_time(&self, now: Time, client: &ClientInfo) -> bool {
        let mut withheld = self.wasteful.iter().filter(|(_, until)| *until > now);
        withheld.clone().count() < MAX_RECENT_FAULTS && !withheld.any(|(other, _)| *other == identity(client))
    }

    pub fn record_wasted_extra_time(&mut self, now: Time, took: Duration, client: &ClientInfo) {
        self.wasteful.retain(|(_, until)| *until > now);
        if !took.is_zero() {
            self.wasteful.push_back((identity(client), now + took * REFILL_DIVISOR));
        }
    }

    /// Else one message that goes from consumer to consumer, or to many at once, could spend the whole budget.
    pub fn record_poison(&mut self, message: &MessageEvent) {
        self.poison.truncate(MAX_RECENT_FAULTS - 1);
        self.poison.push_front((message.size, digest(message)));
    }

    pub fn is_poison(&self, message: &MessageEvent) -> bool {
        self.poison.iter().any(|(size, _)| *size == message.size)
            && self.poison.contains(&(message.size, digest(message)))
    }

    pub fn forget(&mut self, client: u64) {
        self.served.remove(&client);
        self.last_served = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOOP: Duration = Duration::from_millis(270);
    const HOUR: Duration = Duration::from_secs(3600);

    fn breaker() -> Breaker {
        Breaker::new(Duration::from_millis(250))
    }

    fn client(id: u64) -> ClientInfo {
        ClientInfo { id, user: "app".into(), ..ClientInfo::default() }
    }

    #[test]
    fn one_sender_cannot_shut_out_a_new_client() {
        for reconnects in [false, true] {
            let (mut breaker, mut now, mut id) = (breaker(), Time::ZERO, 1);
            while now < HOUR {
                now += LOOP;
                breaker.record_fault(now, LOOP, Some(&client(id)));
                assert!(breaker.admits(now, Some(u64::MAX)), "at {now:?}");
                id += u64::from(reconnects);
                now += if reconnects { breaker.login_delay(now, &client(id)) } else { breaker.backoff(now) };
            }
        }
    }

    #[test]
    fn logins_wait_only_after_faults_on_two_connections_of_their_own_user() {
        let (mut breaker, now) = (breaker(), Time::ZERO);
        breaker.record_fault(now, LOOP, Some(&client(1)));
        breaker.record_fault(now, LOOP, Some(&client(1)));
        assert_eq!(breaker.login_delay(now, &client(3)), Duration::ZERO);
        breaker.record_fault(now, LOOP, Some(&client(2)));
        assert_eq!(breaker.login_delay(now, &client(3)), (LOOP + FAULT_OVERHEAD) * 30);
        assert_eq!(breaker.login_delay(now, &ClientInfo { user: "other".into(), ..client(3) }), Duration::ZERO);
        breaker.record_fault(HOUR, LOOP, Some(&client(3)));
        assert_eq!(breaker.login_delay(HOUR, &client(4)), Duration::ZERO);
    }

    #[test]
    fn a_crowd_of_senders_gets_a_tenth_of_the_time_and_spares_served_clients() {
        let (mut breaker, mut now, mut id, mut busy) = (breaker(), Time::ZERO, 1, Duration::ZERO);
        breaker.record_success(1);
        while now < HOUR {
            id += 1;
            now += Duration::from_millis(10);
            if breaker.admits(now, Some(id)) {
                (now, busy) = (now + LOOP, busy + LOOP);
                breaker.record_fault(now, LOOP, Some(&client(id)));
            }
            breaker.forget(id);
            assert!(breaker.admits(now, Some(1)));
        }
        assert!(busy < HOUR / 9, "{busy:?}");
    }

    #[test]
    fn extra_time_is_withheld_only_from_whoever_wasted_it() {
        let (mut breaker, second) = (breaker(), Duration::from_secs(1));
        breaker.record_wasted_extra_time(Time::ZERO, second, &client(1));
        assert_eq!([9, 10].map(|seconds| breaker.grants_extra_time(second * seconds, &client(2))), [false, true]);
        assert!(breaker.grants_extra_time(second, &ClientInfo { user: "other".into(), ..client(3) }));
    }

    #[test]
    fn a_burst_of_faults_spares_a_client_that_was_served_since_its_last() {
        let (mut breaker, now) = (breaker(), Time::ZERO);
        breaker.record_success(1);
        breaker.record_success(2);
        for id in 2..=1000 {
            if breaker.admits(now, Some(id)) {
                breaker.record_fault(now, LOOP, Some(&client(id)));
            }
        }
        assert_eq!([1, 2, 1000].map(|id| breaker.admits(now, Some(id))), [true, false, false]);
        breaker.record_success(2);
        assert!(breaker.admits(now, Some(2)));
    }

    #[test]
    fn a_plugin_that_fails_for_all_is_set_aside_and_comes_back() {
        let (mut breaker, now) = (breaker(), Time::ZERO);
        let mut calls = 0;
        for id in 1..=1000 {
            breaker.record_success(id);
            if breaker.admits(now, Some(id)) {
                breaker.record_fault(now, LOOP, Some(&client(id)));
                calls += 1;
            }
        }
        assert_eq!(calls, 8);
        breaker.refill(HOUR);
        assert!(breaker.admits(HOUR, None) && breaker.is_full());
    }
}
