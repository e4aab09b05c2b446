//! What goes wrong, and when it is put right.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::broker::{Node, WORK_QUEUES};
use super::incidents::{Cause, Scope};
use super::network::index_at;
use super::scenario::{GROUPS, Telling, millis, one_in, pick};
use super::topology::{Effect, Item};
use super::world::World;
use crate::cutover::{Pause, Steering};
use crate::frame::code;
use crate::{Core, Time};

pub const LONGEST_DELAY: Duration = Duration::from_millis(600);
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Delay,
    ChannelClose,
    QueueDeleted,
    Alarm,
    Reset,
    ForcedClose,
    /// The broker closes a connection with 541 for no client's fault.
    InternalError,
    Silence,
    Garbage,
    /// A node stops, and refuses or ignores dials for a while.
    Outage,
    Drain,
    /// The operator closes a client.
    Eviction,
    Shutdown,
    /// A link is reset, and another connection takes an exclusive queue that it had.
    LockTaken,
}

impl Fault {
    pub fn cancels_consumers(self) -> bool {
        matches!(self, Self::QueueDeleted | Self::Drain | Self::Shutdown)
    }

    pub const ALL: [Self; 14] = [
        Self::LockTaken,
        Self::Delay,
        Self::ChannelClose,
        Self::QueueDeleted,
        Self::Alarm,
        Self::Reset,
        Self::ForcedClose,
        Self::InternalError,
        Self::Silence,
        Self::Garbage,
        Self::Outage,
        Self::Drain,
        Self::Eviction,
        Self::Shutdown,
    ];
}

#[derive(Clone, Copy, Debug)]
pub enum Repair {
    Queue(&'static [u8]),
    Alarm,
    Node(usize),
    Rotation(usize),
    Pause,
}

impl World {
    pub fn inject_fault(&mut self) {
        let (oracle, broker) = (&mut self.oracle, &mut self.broker);
        let Some(&fault) = oracle.rng.choice(&oracle.scenario.faults) else { return };
        let live: Vec<_> = (0..broker.connections.len()).filter(|&at| broker.connections[at].is_live()).collect();
        let (victim, node) = (oracle.rng.choice(live.iter().copied()), oracle.rng.usize(..broker.nodes.len()));
        let until = oracle.now + millis(&mut oracle.rng, &[2, 40, 700, 3000, 8000]);
        trace!("  FAULT {fault:?}, connection {victim:?} or node {node}");
        match (fault, victim) {
            (Fault::Delay, _) => {
                let until = oracle.now + millis(&mut oracle.rng, &[1, 30, 300, LONGEST_DELAY.as_millis() as u64]);
                for (index, app) in self.apps.iter_mut().enumerate().filter(|_| one_in(&mut oracle.rng, 3)) {
                    app.wire.delayed_until = until;
                    oracle.incidents.record_period(index, Scope::Connection, Cause::SlowWire, oracle.now..=until);
                }
                let links = broker.connections.iter_mut().filter(|_| one_in(&mut oracle.rng, 3));
                links.for_each(|connection| connection.wire.delayed_until = until);
            }
            (Fault::ChannelClose, Some(victim)) => broker.time_out_a_channel(victim, oracle),
            (Fault::QueueDeleted, _) => {
                let name = pick(&mut oracle.rng, &WORK_QUEUES);
                broker.queues.delete(name);
                oracle.topology.record(&Item::Queue(name.to_vec()), None, Effect::Removes, oracle.now..=until);
                self.repairs.push((until, Repair::Queue(name)));
            }
            (Fault::Alarm, _) => {
                broker.alarm_since.get_or_insert(oracle.now);
                self.repairs.push((until, Repair::Alarm));
            }
            // Few runs have a lock to take, so several faults go for one.
            (Fault::LockTaken | Fault::Reset | Fault::ForcedClose | Fault::ChannelClose, _)
                if oracle.scenario.telling == Telling::Always && broker.take_a_lock(oracle) => {}
            (Fault::Reset, Some(victim)) => broker.connections[victim].reset(oracle),
            (Fault::ForcedClose, Some(victim)) => broker.force_close(victim, code::CONNECTION_FORCED, oracle),
            (Fault::InternalError, Some(victim)) => broker.force_close(victim, code::INTERNAL_ERROR, oracle),
            (Fault::Silence, Some(victim)) => broker.connections[victim].fall_silent(oracle),
            (Fault::Garbage, Some(victim)) => broker.connections[victim].send_garbage(),
            (Fault::Outage, _) => {
                let state = pick(&mut oracle.rng, &[Node::Refusing, Node::Refusing, Node::Ignoring, Node::Mute]);
                let is_restart = broker.nodes == [Node::Up];
                broker.stop_node(node, state, oracle);
                self.repairs.push((until, Repair::Node(node)));
                if is_restart {
                    self.held_publishes = None;
                    self.note_restart();
                }
            }
            (Fault::Drain, _) if oracle.scenario.steers && !one_in(&mut oracle.rng, 5) => {
                oracle.drained_at.get_or_insert(oracle.now);
                broker.connections.iter_mut().for_each(|connection| connection.drained = true);
                if one_in(&mut oracle.rng, 3) { self.rebalance(node) } else { self.cut_over(until) }
            }
            (Fault::Drain, _) => {
                oracle.drained_at.get_or_insert(oracle.now);
                self.set_draining(node, true);
                self.repairs.push((until, Repair::Rotation(node)));
            }
            (Fault::Eviction, _) => {
                let reports = self.workers.iter().flat_map(|it| it.view(|core| core.client_reports(0, usize::MAX)));
                let Some(client) = oracle.rng.choice(reports.collect::<Vec<_>>()) else { return };
                let app = index_at(&client.address);
                oracle.incidents.record(app, Scope::Connection, Cause::Evicted);
                let owner = self.apps[app].wire.worker;
                for worker in 0..self.workers.len() {
                    let found = self.step(worker, |core| core.close_client(client.id));
                    assert_eq!(found, worker == owner, "a client's number does not name that client alone");
                }
            }
            (Fault::Shutdown, _) if one_in(&mut oracle.rng, 3) => self.shut_down(),
            _ => {}
        }
    }

    pub fn shut_down(&mut self) {
        self.set_global(Cause::Shutdown, true);
        self.step_all(|core| core.shut_down(SHUTDOWN_GRACE));
    }

    fn rebalance(&mut self, node: usize) {
        let (upstream, most) = (self.settings.groups[0].upstreams[node].clone(), self.oracle.rng.usize(1..=8));
        let group = pick(&mut self.oracle.rng, &GROUPS);
        for worker in 0..self.workers.len() {
            if self.step(worker, |core| core.move_links(group, &upstream, most, true)) > 0 {
                self.oracle.saw("a link was rebalanced");
            }
        }
    }

    /// Takes any step of a cutover, whatever came before.
    fn cut_over(&mut self, until: Time) {
        let rng = &mut self.oracle.rng;
        let [publishers, consumers] = [(); 2].map(|()| pick(rng, &[GROUPS[0], GROUPS[1], GROUPS[1]]).to_owned());
        let pause = pick(rng, &[Pause::Nothing, Pause::Nothing, Pause::Requests, Pause::Publishes]);
        let (vhost, groups, hurry) = ("/".into(), GROUPS.map(String::from), rng.bool());
        let steering = Steering { vhost, groups, publishers, consumers, pause, hurry };
        trace!("  {steering:?}");
        self.oracle.steering = Some(steering.clone());
        for app in (0..self.oracle.scenario.apps).filter(|_| pause != Pause::Nothing) {
            self.oracle.incidents.record_period(app, Scope::Connection, Cause::Delayed, self.oracle.now..=until);
        }
        self.step_all(|core| core.steer("/", Some(steering.clone())));
        if pause == Pause::Publishes {
            self.step_all(|core| core.count_unread("/"));
        }
        self.repairs.push((until, Repair::Pause));
    }

    fn end_pause(&mut self) {
        let steering = self.oracle.steering.clone().map(|steering| Steering { pause: Pause::Nothing, ..steering });
        self.step_all(|core| core.steer("/", steering.clone()));
    }

    fn set_draining(&mut self, node: usize, draining: bool) {
        self.settings.groups[0].upstreams[node].draining.store(draining, Relaxed);
        self.broker
            .connections
            .iter_mut()
            .for_each(|connection| connection.drained |= draining && connection.node == node);
        let none_left = self.settings.upstreams().all(|upstream| upstream.draining.load(Relaxed));
        self.set_global(Cause::NoUpstream, none_left);
        if self.oracle.rng.bool() {
            self.step_all(Core::drain_upstreams);
        } else {
            let settings = Arc::clone(&self.settings);
            self.step_all(|core| core.reconfigure(settings.clone()));
        }
    }

    pub fn make_repairs(&mut self) {
        let now = self.oracle.now;
        for (_, repair) in self.repairs.extract_if(.., |(at, _)| *at <= now).collect::<Vec<_>>() {
            trace!("  REPAIR {repair:?}");
            match repair {
                Repair::Queue(name) => self.broker.queues.ensure_durable(name),
                Repair::Alarm => self.broker.alarm_since = None,
                Repair::Node(node) => {
                    if std::mem::replace(&mut self.broker.nodes[node], Node::Up) != Node::Up
                        && self.broker.nodes.len() == 1
                    {
                        self.note_held_publishes();
                    }
                }
                Repair::Rotation(node) => self.set_draining(node, false),
                Repair::Pause => self.end_pause(),
            }
        }
    }
}
