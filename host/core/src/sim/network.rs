//! Moves bytes between the wires and the cores, and carries out the cores' actions, as `net` does.

use std::io::IoSlice;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;

use super::app::App;
use super::broker::Node;
use super::policy::TestPolicy;
use super::scenario::{one_in, pick};
use super::wire::Wire;
use super::world::{Actor, World};
use crate::{Action, Core, Endpoint, LinkId, Peer};

pub struct Dial {
    pub worker: usize,
    pub link: LinkId,
    pub node: usize,
    /// Those that it may be for. Known once it has failed.
    pub logins: Vec<String>,
}

/// Reports name a client or a link by its address, whose port is its index in the simulator.
pub fn address(index: usize) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, index as u16).into()
}

pub fn index_at(address: &str) -> usize {
    address.parse::<SocketAddr>().expect("a report has a malformed address").port().into()
}

impl World {
    /// The worker with the fewest clients takes it.
    pub fn accept_client(&mut self) {
        let load =
            |&worker: &usize| self.apps.iter().filter(|app| app.wire.worker == worker && !app.wire.core_closed).count();
        let (worker, index) = ((0..self.workers.len()).min_by_key(load).unwrap(), self.apps.len());
        let id = self.workers[worker].step(|core| core.accept(Peer { address: Some(address(index)), tls: false }));
        let wire = Wire::new(worker, Endpoint::Client(id), self.window());
        self.apps.push(App::new(index, wire, &mut self.oracle));
        self.take_actions(worker);
    }

    fn window(&mut self) -> usize {
        let windows = if self.oracle.scenario.large_messages { [30_000, 200_000] } else { [200, 200_000] };
        pick(&mut self.oracle.rng, &windows)
    }

    /// The clients' wires, then the broker's.
    fn wire(&mut self, at: usize) -> &mut Wire {
        match at.checked_sub(self.apps.len()) {
            None => &mut self.apps[at].wire,
            Some(at) => &mut self.broker.connections[at].wire,
        }
    }

    fn step_wire(&mut self, at: usize, call: impl FnOnce(&mut Core<TestPolicy>)) {
        let worker = self.wire(at).worker;
        match at.checked_sub(self.apps.len()) {
            None => self.step(worker, call),
            connection => self.step_watching(worker, connection, call),
        }
    }

    /// Before the clock moves on, so that a client can tell when the core sent what it reads.
    pub fn note_output(&mut self) {
        for App { wire, .. } in &mut self.apps {
            let waiting = if wire.wants_write {
                self.workers[wire.worker].view(|core| core.output_len(wire.endpoint))
            } else {
                0
            };
            wire.note_output(waiting, self.oracle.now);
        }
    }

    fn wire_of(&mut self, worker: usize, endpoint: Endpoint) -> Option<&mut Wire> {
        let is_it = |wire: &&mut Wire| wire.worker == worker && wire.endpoint == endpoint;
        match endpoint {
            Endpoint::Client(_) => self.apps.iter_mut().map(|app| &mut app.wire).find(is_it),
            Endpoint::Link(_) => self.broker.connections.iter_mut().rev().map(|it| &mut it.wire).find(is_it),
        }
    }

    pub fn take_actions(&mut self, worker: usize) {
        while let Some(action) = self.workers[worker].next_action() {
            self.acted = true;
            match action {
                Action::Dial(link, upstream) => {
                    trace!("  worker {worker} dials node {} for {link:?}", upstream.name);
                    self.dials.push(Dial { worker, link, node: upstream.name.parse().unwrap(), logins: Vec::new() });
                }
                Action::Write(to) => self.wire_of(worker, to).into_iter().for_each(|wire| wire.wants_write = true),
                Action::Read(from) => self.wire_of(worker, from).into_iter().for_each(|wire| wire.paused = false),
                Action::Close(endpoint) | Action::Reset(endpoint) => {
                    trace!("  worker {worker} closes {endpoint:?}");
                    let (now, is_other) =
                        (self.oracle.now, |dial: &Dial| dial.worker != worker || Endpoint::Link(dial.link) != endpoint);
                    self.dials.retain(is_other);
                    for dial in self.hanging_dials.extract_if(.., |dial| !is_other(dial)).collect::<Vec<_>>() {
                        self.dials_failed(worker, &dial.logins, now..=now);
                    }
                    self.wire_of(worker, endpoint).into_iter().for_each(|wire| wire.close_for_core(now));
                }
            }
        }
    }

    /// Says whether there was one to answer.
    pub fn answer_a_dial(&mut self) -> bool {
        if self.dials.is_empty() || !self.takes_turn(Actor::Broker) {
            return !self.dials.is_empty();
        }
        let Dial { worker, link, node, .. } = self.dials.swap_remove(self.oracle.rng.usize(..self.dials.len()));
        let endpoint = Endpoint::Link(link);
        match self.broker.nodes[node] {
            Node::Refusing => {
                let logins = self.logins_dialling(worker, node);
                self.step(worker, |core| core.ended(endpoint, "connection refused"));
                self.dials_failed(worker, &logins, self.oracle.now..=self.oracle.now);
            }
            Node::Ignoring => {
                self.hanging_dials.push(Dial { worker, link, node, logins: self.logins_dialling(worker, node) })
            }
            Node::Up | Node::Mute => {
                let (index, wire) = (self.broker.connections.len(), Wire::new(worker, endpoint, self.window()));
                trace!("  {wire} is connection {index}");
                self.broker.accept(node, wire, self.oracle.now);
                self.broker.connections[index].drained =
                    self.settings.groups[0].upstreams[node].draining.load(Relaxed) || self.oracle.steering.is_some();
                self.step(worker, |core| core.connected(link, Some(address(index))));
            }
        }
        true
    }

    /// Mostly all of `len`, else any part of it.
    fn portion(&mut self, len: usize) -> usize {
        if len > 0 && one_in(&mut self.oracle.rng, 4) { self.oracle.rng.usize(1..=len) } else { len }
    }

    /// Says whether there was anything to read.
    pub fn read(&mut self, at: usize) -> bool {
        let now = self.oracle.now;
        let wire = self.wire(at);
        let (worker, endpoint, len) = (wire.worker, wire.endpoint, wire.to_core.len());
        if wire.core_closed || wire.paused || wire.delayed_until > now || (len == 0 && !wire.peer_closed) {
            return false;
        }
        if !self.takes_turn(Actor::Reader) {
            return true;
        }
        let most = self.step(worker, |core| core.request_read(endpoint));
        if most == 0 {
            trace!("  worker {worker} does not read {endpoint:?}");
            self.oracle.saw("reading paused");
            self.wire(at).pause();
        } else if len == 0 {
            trace!("  worker {worker} sees the end of {endpoint:?}");
            self.step_wire(at, |core| core.ended(endpoint, "connection reset"));
            self.wire(at).close_for_core(now);
        } else {
            let count = self.portion(len.min(256 * 1024).min(most));
            trace!("  worker {worker} reads {count} of {len} from {endpoint:?}");
            let bytes = self.wire(at).take_input(count, now);
            if self.apps.get(at).is_some_and(App::is_logging_in) {
                self.note_client_limit(at);
            }
            self.step_wire(at, |core| core.receive(endpoint, &bytes));
        }
        true
    }

    /// Says whether there was anything to write.
    pub fn write(&mut self, at: usize) -> bool {
        let now = self.oracle.now;
        let wire = self.wire(at);
        let (worker, endpoint, broken) = (wire.worker, wire.endpoint, wire.peer_closed);
        let room = wire.window.saturating_sub(wire.from_core.len());
        if wire.core_closed || !wire.wants_write || wire.delayed_until > now || (room == 0 && !broken) {
            return false;
        }
        if !self.takes_turn(Actor::Writer) {
            return true;
        }
        if broken && (room == 0 || self.oracle.rng.bool()) {
            trace!("  worker {worker} fails to write to {endpoint:?}");
            self.wire(at).wants_write = false;
            self.step_wire(at, |core| core.write_failed(endpoint));
            return true;
        }
        let waiting = self.workers[worker].view(|core| core.output_len(endpoint));
        let (most, mut bytes) = (self.portion(waiting.min(room)), Vec::new());
        self.workers[worker].view(|core| {
            let mut slices = [IoSlice::new(&[]); 4];
            let used = core.output(endpoint, &mut slices);
            for slice in &slices[..used] {
                bytes.extend_from_slice(&slice[..slice.len().min(most - bytes.len())]);
            }
        });
        let wire = self.wire(at);
        wire.from_core.extend_from_slice(&bytes);
        wire.written_by_core += bytes.len();
        wire.wants_write = bytes.len() < waiting;
        self.step_wire(at, |core| core.sent(endpoint, bytes.len()));
        true
    }
}
