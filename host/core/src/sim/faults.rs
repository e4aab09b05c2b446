//! What goes wrong, and when it is put right.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::broker::{Node, WORK_QUEUES};
use super::scenario::{millis, one_in, pick};
use super::world::World;
use crate::frame::code;

pub const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
}

impl Fault {
    pub const ALL: [Self; 13] = [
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
                let until = oracle.now + millis(&mut oracle.rng, &[1, 30, 300, 600]);
                let wires = self.apps.iter_mut().map(|app| &mut app.wire);
                let wires = wires.chain(broker.connections.iter_mut().map(|connection| &mut connection.wire));
                wires.filter(|_| one_in(&mut oracle.rng, 3)).for_each(|wire| wire.delayed_until = until);
            }
            (Fault::ChannelClose, Some(victim)) => broker.time_out_a_channel(victim, oracle),
            (Fault::QueueDeleted, _) => {
                let name = pick(&mut oracle.rng, &WORK_QUEUES);
                broker.queues.delete(name);
                self.repairs.push((until, Repair::Queue(name)));
            }
            (Fault::Alarm, _) => {
                broker.alarm = true;
                self.repairs.push((until, Repair::Alarm));
            }
            (Fault::Reset, Some(victim)) => broker.connections[victim].reset(oracle),
            (Fault::ForcedClose, Some(victim)) => broker.force_close(victim, code::CONNECTION_FORCED, oracle),
            (Fault::InternalError, Some(victim)) => broker.force_close(victim, code::INTERNAL_ERROR, oracle),
            (Fault::Silence, Some(victim)) => broker.connections[victim].fall_silent(oracle),
            (Fault::Garbage, Some(victim)) => broker.connections[victim].babble(),
            (Fault::Outage, _) => {
                let state = pick(&mut oracle.rng, &[Node::Refusing, Node::Refusing, Node::Ignoring, Node::Mute]);
                broker.stop_node(node, state, oracle);
                self.repairs.push((until, Repair::Node(node)));
            }
            (Fault::Drain, _) => {
                self.set_draining(node, true);
                self.repairs.push((until, Repair::Rotation(node)));
            }
            (Fault::Eviction, _) => {
                let reports = self.core.client_reports(0, usize::MAX);
                oracle.rng.choice(reports).map(|client| self.core.close_client(client.id));
            }
            (Fault::Shutdown, _) if one_in(&mut oracle.rng, 3) => self.core.shut_down(SHUTDOWN_PATIENCE),
            _ => return,
        }
        self.oracle.happened.insert(fault);
    }

    fn set_draining(&mut self, node: usize, draining: bool) {
        self.settings.groups[0].upstreams[node].draining.store(draining, Relaxed);
        if self.oracle.rng.bool() {
            self.core.drain_upstreams();
        } else {
            self.core.reconfigure(Arc::clone(&self.settings));
        }
    }

    pub fn make_repairs(&mut self) {
        let now = self.oracle.now;
        for (_, repair) in self.repairs.extract_if(.., |(at, _)| *at <= now).collect::<Vec<_>>() {
            trace!("  REPAIR {repair:?}");
            match repair {
                Repair::Queue(name) => self.broker.queues.ensure_durable(name),
                Repair::Alarm => self.broker.alarm = false,
                Repair::Node(node) => self.broker.nodes[node] = Node::Up,
                Repair::Rotation(node) => self.set_draining(node, false),
            }
        }
    }
}
