//! What a seed chooses before it starts. Each has only some of the troubles, so that the checks which
//! a trouble would excuse still apply to many.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::faults::Fault;
use crate::{DEFAULT_GROUP, Group, Settings, Upstream};

pub const SMALL_MESSAGE_LIMIT: usize = 3000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holding {
    Nobody,
    /// Everyone with no unconfirmed publish at risk, for longer than any outage.
    Faithful,
    /// Anyone, for any time.
    Fickle,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub apps: usize,
    pub nodes: usize,
    pub faults: Vec<Fault>,
    /// Messages large enough to congest a link.
    pub bulky: bool,
    /// Limits that well-behaved clients run into.
    pub cramped: bool,
    pub shares_consumers: bool,
    pub dedups: bool,
    pub holding: Holding,
    pub reaps: bool,
    pub resubscribes: bool,
    /// The policy delays, holds and rewrites at random.
    pub dawdles: bool,
    /// The policy refuses and gives orders at random.
    pub meddles: bool,
}

pub fn one_in(rng: &mut Rng, chances: u32) -> bool {
    rng.u32(..chances) == 0
}

pub fn pick<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

pub fn millis(rng: &mut Rng, options: &[u64]) -> Duration {
    Duration::from_millis(pick(rng, options))
}

impl Scenario {
    pub fn new(rng: &mut Rng) -> Self {
        let (has_policy, has_faults) = (!one_in(rng, 6), !one_in(rng, 4));
        let holdings = [Holding::Nobody, Holding::Faithful, Holding::Faithful, Holding::Faithful, Holding::Fickle];
        // Shutdowns and evictions end the clients, so some seeds keep to what clients live through.
        let lasting =
            [Fault::Reset, Fault::ForcedClose, Fault::Outage, Fault::Drain, Fault::Alarm, Fault::QueueDeleted];
        let (faults, chances) = if one_in(rng, 3) { (&lasting[..], 2) } else { (&Fault::ALL[..], 4) };
        Self {
            apps: rng.usize(1..=5),
            nodes: pick(rng, &[1, 1, 2, 3]),
            faults: faults.iter().copied().filter(|_| has_faults && one_in(rng, chances)).collect(),
            bulky: one_in(rng, 15),
            cramped: one_in(rng, 7),
            shares_consumers: one_in(rng, 4),
            dedups: has_policy && !one_in(rng, 4),
            holding: if has_policy { pick(rng, &holdings) } else { Holding::Nobody },
            reaps: has_policy && one_in(rng, 4),
            resubscribes: has_policy && one_in(rng, 3),
            dawdles: has_policy && one_in(rng, 4),
            meddles: has_policy && one_in(rng, 5),
        }
    }

    pub fn settings(&self, rng: &mut Rng) -> Settings {
        let upstreams = (0..self.nodes).map(|node| Arc::new(Upstream::new(node.to_string(), true))).collect();
        let groups = vec![Group { name: DEFAULT_GROUP.into(), upstreams }];
        let mut settings = Settings { groups, ..Settings::default() };
        settings.auth.recheck_after = millis(rng, &[0, 1000, 60_000]);
        let (pool, limits) = (&mut settings.pool, &mut settings.limits);
        pool.share_consumers = self.shares_consumers;
        pool.heartbeat = pick(rng, &[2, 10]);
        pool.idle_timeout = millis(rng, &[0, 300, 5000, 5000]);
        pool.max_channels = pick(rng, &[1, 2, u16::MAX, u16::MAX]);
        if self.cramped {
            limits.clients = pick(rng, &[2, 100, 100]);
            limits.links = pick(rng, &[1, 2, 3, 100]);
            limits.channels_per_client = pick(rng, &[2, 100, 100]);
            limits.message_size = pick(rng, &[SMALL_MESSAGE_LIMIT as u64, limits.message_size]);
            limits.buffer_per_client = pick(rng, &[300, 5000, 100_000]);
            limits.buffer_total = pick(rng, &[200_000, limits.buffer_total]);
        }
        settings
    }
}
