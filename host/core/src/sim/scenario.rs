//! What a seed chooses before it starts. Each has only some of the troubles, so that the checks which
//! a trouble would excuse still apply to many.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::faults::Fault;
use crate::frame::flag;
use crate::policy::Terms;
use crate::{DEFAULT_GROUP, Group, Settings, Upstream};

pub const SMALL_MESSAGE_LIMIT: usize = 3000;
const EXCHANGE_SHAPES: [&str; 6] =
    ["direct-durable", "fanout-durable", "direct-transient", "fanout-transient", "direct-auto", "fanout-auto"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holding {
    Nobody,
    /// Everyone with no unconfirmed publish at risk, for longer than any outage.
    Safe,
    /// Also those with such publishes.
    Everyone,
    /// Anyone, for any time.
    Random,
}

/// What the policy makes of setbacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Telling {
    Never,
    /// Of all that cannot be made good.
    Always,
    Random,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub workers: usize,
    pub apps: usize,
    pub nodes: usize,
    pub faults: Vec<Fault>,
    /// Clients mostly declare and bind, and faults come when there is something to lose.
    pub topology_heavy: bool,
    /// Clients mostly consume, settle and publish with confirms, and lose links while they hold something.
    pub message_heavy: bool,
    /// The endings of the exchanges' names. They are few, so that clients meet on the shared ones.
    pub exchange_shapes: [&'static str; 2],
    /// Messages large enough to congest a link.
    pub large_messages: bool,
    /// Limits that well-behaved clients run into.
    pub tight_limits: bool,
    pub shares_consumers: bool,
    pub dedups: bool,
    pub holding: Holding,
    pub terms: Terms,
    pub telling: Telling,
    /// At a restart the broker also forgets what clients declared as durable.
    pub restarts_empty: bool,
    pub admits_in_outage: bool,
    pub reaps: bool,
    pub resubscribes: bool,
    /// The policy delays, holds and rewrites at random.
    pub delays: bool,
    /// The policy refuses, closes and cancels at random.
    pub refuses: bool,
    /// The policy defers, absorbs, marks and settles at random.
    pub acts: bool,
    /// There is a second group with the same nodes, and most drains are cutovers or rebalances.
    pub steers: bool,
}

pub const GROUPS: [&str; 2] = [DEFAULT_GROUP, "green"];

pub fn one_in(rng: &mut Rng, chances: u32) -> bool {
    rng.u32(..chances) == 0
}

pub fn pick<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

pub fn millis(rng: &mut Rng, options: &[u64]) -> Duration {
    Duration::from_millis(pick(rng, options))
}

/// An exchange's name says its type and flags, so that all who declare it agree.
pub fn exchange_shape(name: &[u8]) -> (&'static [u8], u8) {
    let kind = if name.split(|&byte| byte == b'-').any(|part| part == b"fanout") { b"fanout" } else { b"direct" };
    let flags = match name.rsplit(|&byte| byte == b'-').next() {
        Some(b"transient") => 0,
        Some(b"auto") => flag::EXCHANGE_AUTO_DELETE,
        _ => flag::DURABLE,
    };
    (kind, flags)
}

pub fn is_auto_delete(exchange: &[u8]) -> bool {
    exchange_shape(exchange).1 == flag::EXCHANGE_AUTO_DELETE
}

impl Scenario {
    pub fn new(rng: &mut Rng) -> Self {
        let (has_policy, has_faults) = (!one_in(rng, 6), !one_in(rng, 4));
        let holdings = [Holding::Nobody, Holding::Safe, Holding::Safe, Holding::Safe, Holding::Random];
        // Shutdowns and evictions end the clients, so some seeds keep to what clients live through.
        let lasting =
            [Fault::Reset, Fault::ForcedClose, Fault::Outage, Fault::Drain, Fault::Alarm, Fault::QueueDeleted];
        let (faults, chances) = if one_in(rng, 3) { (&lasting[..], 2) } else { (&Fault::ALL[..], 4) };
        let tight_limits = one_in(rng, 7);
        let topology_heavy = has_policy && has_faults && one_in(rng, 3);
        let restarts = topology_heavy && !one_in(rng, 4);
        let faults = faults.iter().copied().filter(|_| has_faults && one_in(rng, chances));
        let faults: Vec<_> = faults.chain([Fault::Outage; 3].into_iter().filter(|_| restarts)).collect();
        let holdings =
            if topology_heavy { &[Holding::Everyone, Holding::Everyone, Holding::Safe][..] } else { &holdings };
        let message_heavy = has_policy && has_faults && !topology_heavy && one_in(rng, 3);
        let losses = [Fault::Reset, Fault::ForcedClose, Fault::Drain, Fault::Silence];
        let faults = if message_heavy {
            [Fault::Reset, pick(rng, &losses), pick(rng, &losses)].into_iter().skip(rng.usize(..3)).collect()
        } else {
            faults
        };
        let holdings = if message_heavy { &[Holding::Everyone][..] } else { holdings };
        let (tight_limits, is_meddling) =
            (tight_limits && !message_heavy, has_policy && !(message_heavy && rng.bool()));
        let has_terms = has_policy && (message_heavy || !one_in(rng, 4));
        let [resend_confirmed, reattach, redeclare_durable] = [(); 3].map(|()| has_terms && !one_in(rng, 8));
        let terms =
            Terms { resend_confirmed, resend_unconfirmed: has_terms && one_in(rng, 3), reattach, redeclare_durable };
        Self {
            steers: faults.contains(&Fault::Drain) && !topology_heavy && rng.clone().bool(),
            message_heavy,
            terms,
            telling: if has_terms {
                pick(rng, &[Telling::Never, Telling::Always, Telling::Random])
            } else {
                Telling::Never
            },
            restarts_empty: restarts && redeclare_durable && rng.bool(),
            admits_in_outage: has_policy && one_in(rng, 5),
            workers: pick(rng, &[1, 2, 2, 2]),
            apps: if one_in(rng, 4) { rng.usize(10..=40) } else { rng.usize(1..=8) },
            nodes: if restarts { 1 } else { pick(rng, &[1, 1, 2, 3]) },
            faults,
            topology_heavy,
            exchange_shapes: [(); 2].map(|()| pick(rng, &EXCHANGE_SHAPES)),
            large_messages: one_in(rng, if tight_limits { 4 } else { 15 }),
            tight_limits,
            shares_consumers: one_in(rng, 4),
            dedups: has_policy && !one_in(rng, 4),
            holding: if has_policy { pick(rng, holdings) } else { Holding::Nobody },
            reaps: is_meddling && one_in(rng, 4),
            resubscribes: has_policy && one_in(rng, 3),
            delays: has_policy && one_in(rng, 4),
            refuses: is_meddling && one_in(rng, 5),
            acts: has_policy && one_in(&mut rng.clone(), 4),
        }
    }

    pub fn holds_anyone(&self) -> bool {
        matches!(self.holding, Holding::Everyone | Holding::Random)
    }

    pub fn settings(&self, rng: &mut Rng) -> Settings {
        let upstreams = (0..self.nodes).map(|node| Arc::new(Upstream::new(node.to_string(), true))).collect();
        let names = &GROUPS[..1 + usize::from(self.steers)];
        let groups = names.iter().map(|&name| Group { name: name.into(), upstreams: Vec::clone(&upstreams) }).collect();
        let mut settings = Settings { groups, ..Settings::default() };
        settings.auth.recheck_after = millis(rng, &[0, 1000, 60_000]);
        settings.auth.admit_in_outage = Duration::from_secs(if self.admits_in_outage { 300 } else { 0 });
        let (pool, limits) = (&mut settings.pool, &mut settings.limits);
        pool.share_consumers = self.shares_consumers;
        pool.heartbeat = pick(rng, &[2, 10]);
        pool.idle_timeout = millis(rng, &[0, 300, 5000, 5000]);
        pool.max_channels = pick(rng, &[1, 2, u16::MAX, u16::MAX]);
        limits.tasks_at_once = pick(rng, &[8, limits.tasks_at_once, limits.tasks_at_once, limits.tasks_at_once]);
        if self.tight_limits {
            limits.clients = pick(rng, &[2, self.apps.div_ceil(2), 100, 100]);
            limits.links = pick(rng, &[1, 2, 3, self.apps, 100]);
            limits.channels_per_client = pick(rng, &[2, 100, 100]);
            limits.message_size = pick(rng, &[SMALL_MESSAGE_LIMIT as u64, limits.message_size]);
            limits.buffer_per_client = pick(rng, &[300, 5000, 100_000]);
            limits.buffer_total = pick(rng, &[200_000, 600_000, 1_500_000, limits.buffer_total]);
            limits.uncounted_state = pick(rng, &[0, limits.uncounted_state / 64]);
            limits.memory_wait = millis(rng, &[1000, 20_000]);
        }
        settings
    }
}
