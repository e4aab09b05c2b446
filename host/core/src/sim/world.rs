//! The clock and the network: gives each actor its turns, and moves bytes as the real workers do.

use std::io::IoSlice;
use std::sync::Arc;
use std::time::Duration;

use bytes::Buf;
use fastrand::Rng;

use super::app::App;
use super::broker::{Broker, Connection, Node};
use super::faults::{Fault, Repair, SHUTDOWN_PATIENCE};
use super::oracle::{Oracle, Sightings};
use super::policy::TestPolicy;
use super::scenario::{Scenario, millis, one_in, pick};
use super::wire::Wire;
use crate::{Action, Core, Endpoint, LinkId, Metrics, Peer, Settings, Shared, Time};

const MOST_ROUNDS: u64 = 300_000;
const LONGEST_CHAOS: Duration = Duration::from_secs(40);
/// Longer than any chain of the core's own time-outs.
const PATIENCE: Duration = Duration::from_secs(200);

pub struct World {
    pub core: Core<TestPolicy>,
    pub settings: Arc<Settings>,
    pub oracle: Oracle,
    pub broker: Broker,
    pub apps: Vec<App>,
    pub repairs: Vec<(Time, Repair)>,
    /// When each client that has yet to connect does so, the next one last.
    arrivals: Vec<Time>,
    dials: Vec<(LinkId, usize)>,
    /// In how many of four rounds the core reads, the core writes, the broker acts and a client acts.
    pace: [u8; 4],
    rounds: u64,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let scenario = Scenario::new(&mut rng);
        let settings = Arc::new(scenario.settings(&mut rng));
        trace!("{scenario:?}\n{:?}\n{:?}", settings.pool, settings.limits);
        let shared = Arc::new(Shared::new(Metrics::register(&prometheus::Registry::new()).unwrap()));
        let mut oracle = Oracle::new(rng.fork(), scenario.clone());
        let policy = TestPolicy::new(rng.fork(), scenario.clone(), oracle.let_go.clone());
        let mut arrivals: Vec<_> = (0..scenario.apps).map(|_| millis(&mut rng, &[0, 0, 0, 3, 700, 2000])).collect();
        arrivals.sort_by(|a, b| b.cmp(a));
        let mut core = Core::new(settings.clone(), shared, policy, seed);
        core.set_tapping(one_in(&mut rng, 10));
        Self {
            core,
            settings,
            broker: Broker::new(&mut oracle),
            oracle,
            apps: Vec::new(),
            repairs: Vec::new(),
            arrivals,
            dials: Vec::new(),
            pace: [(); 4].map(|()| rng.u8(1..=4)),
            rounds: 0,
        }
    }

    pub fn run(mut self) -> Sightings {
        let (mut faults, mut gap) = (pick(&mut self.oracle.rng, &[1, 3, 8, 20]), 80);
        while self.oracle.now < LONGEST_CHAOS && (!self.arrivals.is_empty() || self.apps.iter().any(App::has_plans)) {
            if faults > 0 && self.rounds > 20 && one_in(&mut self.oracle.rng, gap) {
                // A short gap lands the next fault in the recovery from this one.
                (faults, gap) = (faults - 1, pick(&mut self.oracle.rng, &[4, 15, 60, 150]));
                self.inject_fault();
                self.take_actions();
            }
            if one_in(&mut self.oracle.rng, 30) {
                self.broker.feed_a_queue(&mut self.oracle);
            }
            if !self.round() {
                self.skip_ahead(LONGEST_CHAOS);
            }
        }

        trace!("CALM");
        self.core.change_policy(TestPolicy::calm_down);
        self.apps.iter_mut().for_each(App::calm_down);
        self.run_until(Self::audit_service);

        trace!("LEAVING");
        if one_in(&mut self.oracle.rng, 4) {
            self.oracle.happened.insert(Fault::Shutdown);
            self.core.shut_down(SHUTDOWN_PATIENCE);
        } else {
            self.apps.iter_mut().for_each(|app| app.leave(&mut self.oracle));
        }
        self.run_until(Self::audit_emptiness);
        self.apps.iter().for_each(|app| app.check_legacy(&self.oracle));
        self.oracle.sightings.insert("rounds", self.rounds);
        self.oracle.sightings
    }

    fn run_until(&mut self, audit: fn(&Self) -> Result<(), String>) {
        let deadline = self.oracle.now + PATIENCE;
        self.take_actions();
        loop {
            while self.round() {}
            match audit(self) {
                Ok(()) if self.repairs.is_empty() => return,
                Err(why) if self.oracle.now >= deadline => {
                    trace!("{:#?}\n{:#?}", self.core.client_reports(0, usize::MAX), self.core.link_reports());
                    panic!("long after the last fault, {why}")
                }
                _ => self.skip_ahead(deadline),
            }
        }
    }

    fn skip_ahead(&mut self, limit: Time) {
        let now = self.oracle.now;
        let apps = self.apps.iter().flat_map(App::wake_times);
        let others = apps.chain(self.broker.connections.iter().flat_map(Connection::wake_times));
        let others = others.chain(self.repairs.iter().map(|&(at, _)| at)).chain(self.arrivals.last().copied());
        let next = others.filter(|&at| at > now).chain(self.core.next_deadline()).fold(limit, Time::min);
        self.oracle.now = now.max(next);
        trace!("{:?}", self.oracle.now);
        self.core.advance(self.oracle.now);
    }

    /// Gives everyone a chance to act, and says whether anyone had something to do.
    fn round(&mut self) -> bool {
        self.rounds += 1;
        assert!(self.rounds < MOST_ROUNDS, "the traffic never comes to rest");
        self.oracle.now += Duration::from_micros(self.oracle.rng.u64(..100));
        trace!("{:?}", self.oracle.now);
        self.core.advance(self.oracle.now);
        self.make_repairs();
        if self.arrivals.pop_if(|at| *at <= self.oracle.now).is_some() {
            let wire = Wire::new(Endpoint::Client(self.core.accept(Peer::default())), self.window());
            self.apps.push(App::new(self.apps.len(), wire, &mut self.oracle));
        }
        self.take_actions();
        let mut busy = self.answer_a_dial() || self.arrivals.last().is_some_and(|&at| at <= self.oracle.now);
        for at in 0..self.apps.len() + self.broker.connections.len() {
            busy |= self.read(at) | self.write(at);
        }
        for at in 0..self.broker.connections.len() {
            if self.broker.has_work(at, self.oracle.now) {
                busy = true;
                if self.takes_turn(2) {
                    self.broker.work(at, &mut self.oracle);
                }
            }
        }
        for at in 0..self.apps.len() {
            if self.apps[at].has_work(self.oracle.now) {
                busy = true;
                if self.takes_turn(3) {
                    self.apps[at].work(&self.broker, &mut self.oracle);
                }
            }
        }
        if one_in(&mut self.oracle.rng, 200) {
            // None of these may panic in any state.
            drop((self.core.client_reports(0, 9), self.core.link_reports(), self.core.consumer_reports()));
            self.core.take_tapped();
        }
        self.core.end_turn();
        self.core.check_invariants();
        self.take_actions() || busy
    }

    fn takes_turn(&mut self, actor: usize) -> bool {
        self.oracle.rng.u8(..4) < self.pace[actor]
    }

    fn window(&mut self) -> usize {
        let windows = if self.oracle.scenario.bulky { [30_000, 200_000] } else { [200, 200_000] };
        pick(&mut self.oracle.rng, &windows)
    }

    /// The clients' wires, then the broker's.
    fn wire(&mut self, at: usize) -> &mut Wire {
        match at.checked_sub(self.apps.len()) {
            None => &mut self.apps[at].wire,
            Some(at) => &mut self.broker.connections[at].wire,
        }
    }

    fn wire_of(&mut self, endpoint: Endpoint) -> Option<&mut Wire> {
        let wires = self.apps.iter_mut().map(|app| &mut app.wire);
        let mut wires = wires.chain(self.broker.connections.iter_mut().map(|connection| &mut connection.wire));
        wires.find(|wire| wire.endpoint == endpoint)
    }

    fn take_actions(&mut self) -> bool {
        let mut any = false;
        while let Some(action) = self.core.next_action() {
            any = true;
            match action {
                Action::Dial(link, upstream) => {
                    trace!("  the core dials node {} for {link:?}", upstream.name);
                    self.dials.push((link, upstream.name.parse().unwrap()));
                }
                Action::Write(to) => self.wire_of(to).into_iter().for_each(|wire| wire.wants_write = true),
                Action::Read(from) => self.wire_of(from).into_iter().for_each(|wire| wire.paused = false),
                Action::Close(endpoint) => {
                    trace!("  the core closes {endpoint:?}");
                    self.dials.retain(|&(link, _)| Endpoint::Link(link) != endpoint);
                    self.wire_of(endpoint).into_iter().for_each(|wire| wire.core_closed = true);
                }
            }
        }
        any
    }

    fn answer_a_dial(&mut self) -> bool {
        if self.dials.is_empty() || !self.takes_turn(2) {
            return !self.dials.is_empty();
        }
        let (link, node) = self.dials.swap_remove(self.oracle.rng.usize(..self.dials.len()));
        match self.broker.nodes[node] {
            Node::Refusing => self.core.ended(Endpoint::Link(link), "connection refused"),
            Node::Ignoring => {}
            Node::Up | Node::Mute => {
                trace!("  {link:?} is connection {}", self.broker.connections.len());
                let wire = Wire::new(Endpoint::Link(link), self.window());
                self.broker.accept(node, wire);
                self.core.connected(link, None);
            }
        }
        self.take_actions();
        true
    }

    /// Mostly all of `len`, else any part of it.
    fn portion(&mut self, len: usize) -> usize {
        if len > 0 && one_in(&mut self.oracle.rng, 4) { self.oracle.rng.usize(1..=len) } else { len }
    }

    fn read(&mut self, at: usize) -> bool {
        let now = self.oracle.now;
        let wire = self.wire(at);
        let (endpoint, len) = (wire.endpoint, wire.to_core.len());
        if wire.core_closed || wire.paused || wire.delayed_until > now || (len == 0 && !wire.peer_closed) {
            return false;
        }
        if !self.takes_turn(0) {
            return true;
        }
        if !self.core.may_read(endpoint) {
            trace!("  the core does not read {endpoint:?}");
            self.oracle.saw("reading paused");
            self.wire(at).paused = true;
        } else if len == 0 {
            trace!("  the core sees the end of {endpoint:?}");
            self.wire(at).core_closed = true;
            self.core.ended(endpoint, "connection reset");
        } else {
            let count = self.portion(len.min(256 * 1024));
            trace!("  the core reads {count} of {len} from {endpoint:?}");
            let bytes = self.wire(at).to_core.copy_to_bytes(count);
            self.wire(at).read_by_core += count;
            self.core.receive(endpoint, &bytes);
        }
        self.take_actions();
        true
    }

    fn write(&mut self, at: usize) -> bool {
        let now = self.oracle.now;
        let wire = self.wire(at);
        let (endpoint, broken) = (wire.endpoint, wire.peer_closed);
        let room = wire.window.saturating_sub(wire.from_core.len());
        if wire.core_closed || !wire.wants_write || wire.delayed_until > now || (room == 0 && !broken) {
            return false;
        }
        if !self.takes_turn(1) {
            return true;
        }
        if broken && (room == 0 || self.oracle.rng.bool()) {
            trace!("  a write to {endpoint:?} fails");
            self.wire(at).wants_write = false;
            self.core.write_failed(endpoint);
        } else {
            let waiting = self.core.output_len(endpoint);
            let (most, mut bytes) = (self.portion(waiting.min(room)), Vec::new());
            let mut slices = [IoSlice::new(&[]); 4];
            let used = self.core.output(endpoint, &mut slices);
            for slice in &slices[..used] {
                bytes.extend_from_slice(&slice[..slice.len().min(most - bytes.len())]);
            }
            let wire = self.wire(at);
            wire.from_core.extend_from_slice(&bytes);
            wire.wants_write = bytes.len() < waiting;
            self.core.sent(endpoint, bytes.len());
        }
        self.take_actions();
        true
    }
}
