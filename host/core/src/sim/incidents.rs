//! Who was touched, by what and when. Every excuse must point to one of these records.

use std::cell::{Cell, RefCell};
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::Time;

/// A record is made where its cause is, never because the core reacted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// It had a lane on the link, or the link was its own.
    LinkLost,
    /// Its link was drained, and the channel's lane stayed open for what it held.
    HandedOver,
    /// Another connection has its exclusive queue.
    LockTaken,
    /// Its pool was left without a link.
    PoolLost,
    /// Its pool lost a link, and has none that would show that the broker did not restart.
    PossibleRestart,
    /// A dial that it may have needed hangs or has failed.
    DialFailed,
    /// Every upstream is out of rotation.
    NoUpstream,
    /// The broker closed its link with 541, for no client's fault.
    InternalError,
    /// The broker closed its link for its own mistake.
    MistakeAtBroker,
    /// From a restart until its pool has seen the last old link end.
    Restart,
    /// Its pool had no link at a restart, so the proxy cannot know of it.
    UnseenRestart,
    /// A replayed binding of its was refused for lack of something that it had not declared itself.
    BindingEndMissing,
    /// It was publishing in an alarm.
    Alarm,
    /// Its socket or its link passed nothing for a moment.
    SlowWire,
    /// A silent link, a drain, an outage or a limit was in its way, or the policy made it wait.
    Delayed,

    /// From the policy's decision to hold it until it was restored.
    Held,
    NotHeld,
    /// The last second of its hold, when the core gives up what fails in order to save the rest.
    HoldEnding,
    /// Its hold ran out, or the policy stopped dialling for it.
    GivenUp,
    /// The policy stopped dialling for its login, or had no plan at all. That also ends the wait of kept publishes.
    Abandoned,
    /// The policy closed it, or refused a method in a way that closes it.
    Refused,
    MessageRejected,
    /// The policy took a message over, or settled it otherwise than its client.
    Absorbed,
    Reaped,
    PrefetchSet,
    /// The broker cancelled a consumer, which the policy kept.
    ConsumerHeld,

    /// The broker closed the channel.
    ChannelFailed,
    /// The client did what closes the channel or the connection.
    OwnError,
    /// The channel did what takes its consumers off a shared link.
    ConsumersMoved,
    Evicted,
    Shutdown,

    ClientLimit,
    LinkLimit,
    BufferLimit,
    /// The broker's limit on a user's connections or channels.
    BrokerLimit,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scope {
    Connection,
    Channel(u16),
    Consumer(Vec<u8>),
    Publish(usize),
    /// By its serial number.
    Delivery(usize),
}

#[derive(Clone, Debug)]
struct Incident {
    cause: Cause,
    scope: Scope,
    from: Time,
    until: Time,
}

pub type Period = RangeInclusive<Time>;

/// The policies write here too, from inside their cores.
pub struct Incidents {
    now: Cell<Time>,
    by_client: RefCell<Vec<Vec<Incident>>>,
}

impl Incidents {
    pub fn new(clients: usize) -> Self {
        Self { now: Cell::default(), by_client: RefCell::new(vec![Vec::new(); clients]) }
    }

    pub fn set_time(&self, now: Time) {
        self.now.set(now);
    }

    pub fn now(&self) -> Time {
        self.now.get()
    }

    pub fn record(&self, client: usize, scope: Scope, cause: Cause) {
        self.record_period(client, scope, cause, self.now()..=self.now());
    }

    pub fn record_period(&self, client: usize, scope: Scope, cause: Cause, period: Period) {
        trace!("      incident for client {client}: {cause:?}, {scope:?}, {period:?}");
        let (incidents, (from, until)) = (&mut self.by_client.borrow_mut()[client], period.into_inner());
        match incidents.last_mut().filter(|it| it.cause == cause && it.scope == scope) {
            Some(last) if (last.from..=last.until).contains(&from) => last.until = last.until.max(until),
            _ => incidents.push(Incident { cause, scope, from, until }),
        }
    }

    /// It lasts until `end`.
    pub fn begin(&self, client: usize, cause: Cause) {
        self.record_period(client, Scope::Connection, cause, self.now()..=Time::MAX);
    }

    /// Cuts it short, and withdraws it if it had yet to begin.
    pub fn end(&self, client: usize, cause: Cause) {
        let incidents = &mut self.by_client.borrow_mut()[client];
        incidents.retain(|it| it.cause != cause || it.from <= self.now());
        incidents.iter_mut().filter(|it| it.cause == cause).for_each(|it| it.until = it.until.min(self.now()));
    }

    /// Whether one of `causes` touched a part of the client that passes `is_meant`, within `period`.
    pub fn find(&self, client: usize, causes: &[Cause], period: Period, is_meant: impl Fn(&Scope) -> bool) -> bool {
        let overlaps = |it: &Incident| it.from <= *period.end() && it.until >= *period.start();
        self.by_client.borrow()[client]
            .iter()
            .any(|it| causes.contains(&it.cause) && overlaps(it) && is_meant(&it.scope))
    }

    pub fn times(&self, client: usize, cause: Cause) -> Vec<Time> {
        self.by_client.borrow()[client].iter().filter(|it| it.cause == cause).map(|it| it.from).collect()
    }

    /// How much of `period` one of `causes` covers.
    pub fn covered(&self, client: usize, causes: &[Cause], period: Period) -> Duration {
        let incidents = &self.by_client.borrow()[client];
        let mut spans: Vec<_> =
            incidents.iter().filter(|it| causes.contains(&it.cause)).map(|it| (it.from, it.until)).collect();
        spans.sort_unstable();
        let (mut reached, mut sum) = (*period.start(), Duration::ZERO);
        for (from, until) in spans {
            let until = until.min(*period.end());
            sum += until.saturating_sub(from.max(reached));
            reached = reached.max(if from <= until { until } else { reached });
        }
        sum
    }
}

#[test]
fn an_incident_covers_only_its_client_scope_and_period() {
    let (incidents, at) = (Incidents::new(2), Duration::from_secs);
    incidents.record_period(0, Scope::Channel(1), Cause::Delayed, at(2)..=at(5));
    incidents.record_period(0, Scope::Connection, Cause::Delayed, at(4)..=at(6));
    let finds =
        |client, number, period| incidents.find(client, &[Cause::Delayed], period, |it| *it == Scope::Channel(number));
    assert!(finds(0, 1, at(5)..=at(9)));
    assert!(!finds(1, 1, at(0)..=at(9)) && !finds(0, 2, at(0)..=at(9)) && !finds(0, 1, at(6)..=at(9)));
    assert_eq!(incidents.covered(0, &[Cause::Delayed], at(3)..=at(9)), at(3));
}
