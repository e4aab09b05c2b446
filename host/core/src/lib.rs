//! The channel-state core. Bytes, events and the time go in; bytes, actions and a deadline come out.
//!
//! A client has channels; a link has lanes, which are broker-side channels; a pool has the links of
//! one login. Handlers change state and queue `Work`, and `run` does that work before a call returns.
//! Clients, channels and pools are removed only by their own work or frames, so a handler may hold
//! their ids throughout. An id that waited in a queue or a timer may be stale, and is looked up.

mod buffer;
mod census;
mod channel;
mod client;
pub mod frame;
mod inspect;
#[cfg(test)]
mod invariants;
mod io;
mod journal;
mod ledger;
mod link;
mod message;
mod metrics;
mod operate;
pub mod policy;
mod pool;
mod recovery;
pub mod report;
mod settings;
mod shared;
#[cfg(test)]
mod sim;
mod socket;
mod timers;
mod toll;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use foldhash::HashMap;
use slotmap::SlotMap;

pub use census::Clients;
pub use metrics::Metrics;
pub use policy::{Peer, Policy};
pub use report::Tapped;
pub use settings::*;
pub use shared::{Shared, Upstream};
use timers::Timer;

/// The time since a moment that all workers agree on.
pub type Time = Duration;

const TRIM_EVERY: Duration = Duration::from_secs(1);

slotmap::new_key_type! {
    pub struct ClientId;
    pub struct LinkId;
    pub struct ChannelId;
    pub struct LaneId;
    pub struct ConsumerId;
    pub struct PoolId;
}

/// One socket. Calls that name one which has been closed do nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Endpoint {
    Client(ClientId),
    Link(LinkId),
}

#[derive(Clone, Debug)]
pub enum Action {
    /// Answer with `connected` or `ended`. The core times the dial out, with `Close`.
    Dial(LinkId, Arc<Upstream>),
    /// Its output is no longer empty. Not repeated until all of it has been `sent`.
    Write(Endpoint),
    /// `may_read` said no, and may now say yes.
    Read(Endpoint),
    /// The core has forgotten it: drop the socket or the dial.
    Close(Endpoint),
}

/// Something that may be able to take its next step. Doing it needlessly is harmless.
#[derive(Clone, Copy, Debug)]
enum Work {
    Client(ClientId),
    Channel(ChannelId),
    Lane(LaneId),
    Pool(PoolId),
}

pub struct Core<P> {
    settings: Arc<Settings>,
    shared: Arc<Shared>,
    policy: P,
    interests: policy::Interests,
    now: Time,
    census: Clients,
    links: SlotMap<LinkId, link::Link>,
    lanes: SlotMap<LaneId, link::Lane>,
    pools: SlotMap<PoolId, pool::Pool>,
    pool_index: HashMap<pool::PoolKey, PoolId>,
    salt: u64,
    health: HashMap<String, pool::Health>,
    greeting: pool::Greeting,
    timers: timers::Timers,
    work: VecDeque<Work>,
    actions: socket::Actions,
    blocked_links: usize,
    stopping: bool,
    toll: toll::Toll,
    tally: metrics::Tally,
    /// This worker's part of `Shared::buffered`.
    reported_bytes: usize,
    trimming: bool,
    shed_at: Time,
    tapped: Option<inspect::TapBuffer>,
    scratch: Vec<u8>,
}

impl<P: Policy> Core<P> {
    /// `seed` salts the digests of logins, and should be random.
    pub fn new(settings: Arc<Settings>, shared: Arc<Shared>, policy: P, seed: u64) -> Self {
        shared.workers.fetch_add(1, Relaxed);
        Self {
            settings,
            shared,
            interests: policy.interests(),
            policy,
            now: Time::ZERO,
            census: Clients::default(),
            links: SlotMap::default(),
            lanes: SlotMap::default(),
            pools: SlotMap::default(),
            pool_index: HashMap::default(),
            salt: seed,
            health: HashMap::default(),
            greeting: pool::Greeting::default(),
            timers: timers::Timers::default(),
            work: VecDeque::new(),
            actions: VecDeque::new(),
            blocked_links: 0,
            stopping: false,
            toll: toll::Toll::default(),
            tally: metrics::Tally::default(),
            reported_bytes: 0,
            trimming: false,
            shed_at: Time::ZERO,
            tapped: None,
            scratch: Vec::new(),
        }
    }

    /// Sets the time for the calls that follow, and runs what is due.
    pub fn advance(&mut self, now: Time) {
        self.now = self.now.max(now);
        while let Some(timer) = self.timers.pop_due(self.now) {
            match timer {
                Timer::Client(id) => self.client_timer(id),
                Timer::Channel(id) => self.channel_timer(id),
                Timer::Lane(id) => self.lane_timer(id),
                Timer::Link(id) => self.link_timer(id),
                Timer::Pool(id) => self.work.push_back(Work::Pool(id)),
                Timer::TrimBuffers => self.housekeeping(),
            }
            self.run();
        }
        if self.policy.next_tick().is_some_and(|due| due <= self.now) {
            self.policy.tick(self.now, &mut self.census);
            self.run();
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.timers.next().into_iter().chain(self.policy.next_tick()).min()
    }

    #[inline]
    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    #[inline]
    fn run(&mut self) {
        while !self.work.is_empty() || self.obey_orders() {
            match self.work.pop_front() {
                Some(Work::Client(id)) => self.review_client(id),
                Some(Work::Channel(id)) => self.run_channel(id),
                Some(Work::Lane(id)) => self.review_lane(id),
                Some(Work::Pool(id)) => self.review_pool(id),
                None => {}
            }
        }
    }

    fn housekeeping(&mut self) {
        self.trimming = false;
        buffer::trim();
        self.report_held_bytes();
        self.toll.log();
    }
}
