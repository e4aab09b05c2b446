//! One wake-up for each thing that waits. Whatever is woken checks all of its own deadlines.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::{ChannelId, ClientId, LaneId, LinkId, PoolId, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Timer {
    Client(ClientId),
    Channel(ChannelId),
    Lane(LaneId),
    Link(LinkId),
    Pool(PoolId),
    TrimBuffers,
}

/// Times are kept as microseconds, which halves the size of an entry.
#[derive(Default)]
pub struct Timers {
    order: BTreeSet<(u64, Timer)>,
    due: HashMap<Timer, u64>,
}

impl Timers {
    /// Keeps an earlier wake-up. `Time::MAX` is never.
    pub fn arm(&mut self, timer: Timer, at: Time) {
        let Ok(at) = u64::try_from(at.as_nanos().div_ceil(1000)) else { return };
        if self.due.get(&timer).is_none_or(|&armed| at < armed) {
            self.cancel(timer);
            self.due.insert(timer, at);
            self.order.insert((at, timer));
        }
    }

    pub fn cancel(&mut self, timer: Timer) {
        if let Some(at) = self.due.remove(&timer) {
            self.order.remove(&(at, timer));
        }
    }

    pub fn next(&self) -> Option<Time> {
        self.order.first().map(|&(at, _)| Time::from_micros(at))
    }

    pub fn pop_due(&mut self, now: Time) -> Option<Timer> {
        let &(_, timer) = self.order.first().filter(|&&(at, _)| Time::from_micros(at) <= now)?;
        self.cancel(timer);
        Some(timer)
    }
}
