//! One seed's run: the clock, and whose turn it is.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::app::App;
use super::broker::{Broker, Connection};
use super::faults::Repair;
use super::held_publishes::HeldPublishes;
use super::impact::Ongoing;
use super::network::Dial;
use super::oracle::{Coverage, Oracle};
use super::policy::TestPolicy;
use super::scenario::{Scenario, millis, one_in, pick};
use super::worker::Worker;
use crate::{Core, Settings, Time, testing};

const MOST_ROUNDS: u64 = 300_000;
const LONGEST_FAULT_PHASE: Duration = Duration::from_secs(40);
/// Longer than any chain of the core's own time-outs.
const AUDIT_TIMEOUT: Duration = Duration::from_secs(200);

#[derive(Clone, Copy)]
pub enum Actor {
    Reader,
    Writer,
    Broker,
    Client,
}

pub struct World {
    pub workers: Vec<Worker>,
    pub settings: Arc<Settings>,
    pub shared: Arc<crate::Shared>,
    pub oracle: Oracle,
    pub broker: Broker,
    pub apps: Vec<App>,
    pub repairs: Vec<(Time, Repair)>,
    pub dials: Vec<Dial>,
    /// Those that get no answer.
    pub hanging_dials: Vec<Dial>,
    pub ongoing: Ongoing,

    pub held_publishes: Option<HeldPublishes>,
    /// A core has asked for something in this round.
    pub acted: bool,
    /// When each client that has yet to connect does so, the next one last.
    arrivals: Vec<Time>,
    /// In how many of four rounds each `Actor` takes its turn.
    pace: [u8; 4],
    rounds: u64,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let scenario = Scenario::new(&mut rng);
        let settings = Arc::new(scenario.settings(&mut rng));
        trace!("{scenario:?}\n{:?}\n{:?}", settings.pool, settings.limits);
        let shared = testing::shared();
        let mut oracle = Oracle::new(rng.fork(), scenario.clone(), settings.limits.clone());
        let mut arrivals: Vec<_> = (0..scenario.apps).map(|_| millis(&mut rng, &[0, 0, 0, 3, 700, 2000])).collect();
        arrivals.sort_by(|a, b| b.cmp(a));
        let start_worker = |_| {
            let policy = TestPolicy::new(rng.fork(), scenario.clone(), oracle.incidents.clone());
            let mut worker = Worker::new(settings.clone(), shared.clone(), policy, rng.u64(..));
            worker.step(|core| core.set_tapping(one_in(&mut rng, 10)));
            worker.step(|core| core.set_metering(rng.clone().bool()));
            worker
        };
        Self {
            workers: (0..scenario.workers).map(start_worker).collect(),
            settings,
            shared,
            broker: Broker::new(&mut oracle),
            oracle,
            apps: Vec::new(),
            repairs: Vec::new(),
            dials: Vec::new(),
            hanging_dials: Vec::new(),
            ongoing: Ongoing::default(),

            held_publishes: None,
            acted: false,
            arrivals,
            pace: [(); 4].map(|()| rng.u8(1..=4)),
            rounds: 0,
        }
    }

    pub fn run(mut self) -> Coverage {
        let (mut faults, mut gap) = (pick(&mut self.oracle.rng, &[1, 3, 8, 20]), 80);
        let is_late = self.oracle.scenario.topology_heavy
            || self.oracle.scenario.message_heavy
            || one_in(&mut self.oracle.rng, 5);
        let first_round = if is_late {
            pick(
                &mut self.oracle.rng,
                if self.oracle.scenario.message_heavy { &[80, 150, 250] } else { &[150, 400, 1000] },
            )
        } else {
            20
        };
        while self.oracle.now < LONGEST_FAULT_PHASE
            && (!self.arrivals.is_empty() || self.apps.iter().any(App::has_plans))
        {
            if faults > 0 && self.rounds > first_round && one_in(&mut self.oracle.rng, gap) {
                // A short gap lands the next fault in the recovery from this one.
                (faults, gap) = (faults - 1, pick(&mut self.oracle.rng, &[4, 15, 60, 150]));
                self.inject_fault();
            }
            if one_in(&mut self.oracle.rng, if self.oracle.scenario.message_heavy { 8 } else { 30 }) {
                self.broker.feed_a_queue(&mut self.oracle);
            }
            if !self.round() {
                self.skip_ahead(LONGEST_FAULT_PHASE);
            }
        }

        if is_late && self.oracle.now < LONGEST_FAULT_PHASE {
            self.inject_fault();
        }
        trace!("FAULTS END");
        self.step_all(|core| core.change_policy(TestPolicy::stop_refusing_and_delaying));
        self.apps.iter_mut().for_each(App::stop_acting);
        self.run_until(Self::audit_service);
        self.note_coverage();

        trace!("LEAVING");
        if one_in(&mut self.oracle.rng, 4) {
            self.shut_down();
        } else {
            self.apps.iter_mut().for_each(|app| app.leave(&mut self.oracle));
        }
        self.run_until(Self::audit_emptiness);
        self.apps.iter().for_each(|app| app.check_forwarded(&mut self.oracle));
        self.oracle.coverage.insert("rounds", self.rounds);
        self.oracle.coverage
    }

    /// Calls into one core, and carries out what it asks for.
    pub fn step<T>(&mut self, worker: usize, call: impl FnOnce(&mut Core<TestPolicy>) -> T) -> T {
        let result = self.workers[worker].step(call);
        self.take_actions(worker);
        if self.oracle.scenario.tight_limits {
            self.note_limits();
        }
        result
    }

    pub fn step_all(&mut self, call: impl Fn(&mut Core<TestPolicy>)) {
        self.workers_in_turn().for_each(|worker| self.step(worker, &call));
    }

    /// Either may be first.
    fn workers_in_turn(&mut self) -> impl Iterator<Item = usize> + use<> {
        let (count, first) = (self.workers.len(), self.oracle.rng.usize(..self.workers.len()));
        (first..first + count).map(move |worker| worker % count)
    }

    fn run_until(&mut self, audit: fn(&Self) -> Result<(), String>) {
        let deadline = self.oracle.now + AUDIT_TIMEOUT;
        loop {
            while self.round() {}
            match audit(self) {
                Ok(()) if self.repairs.is_empty() => return,
                Err(why) if self.oracle.now >= deadline => {
                    for worker in &self.workers {
                        trace!("{:#?}", worker.view(|core| (core.client_reports(0, usize::MAX), core.link_reports())));
                    }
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
        let deadlines = self.workers.iter().filter_map(|worker| worker.view(Core::next_deadline));
        let next = others.filter(|&at| at > now).chain(deadlines).fold(limit, Time::min);
        self.advance(now.max(next));
    }

    fn advance(&mut self, now: Time) {
        self.note_output();
        self.note_delays(now);
        self.oracle.now = now;
        self.oracle.incidents.set_time(now);
        trace!("{now:?}");
        for worker in self.workers_in_turn() {
            if self.workers[worker].view(Core::next_deadline).is_some_and(|due| due <= now) {
                self.step_watching(worker, None, |core| core.advance(now));
            } else {
                self.step(worker, |core| core.advance(now));
            }
        }
    }

    /// Gives everyone a chance to act, and says whether anyone had something to do.
    fn round(&mut self) -> bool {
        self.rounds += 1;
        assert!(self.rounds < MOST_ROUNDS, "the traffic never comes to rest");
        let now = self.oracle.now + Duration::from_micros(self.oracle.rng.u64(..100));
        self.advance(now);
        self.make_repairs();
        if self.arrivals.pop_if(|at| *at <= now).is_some() {
            self.accept_client();
        }
        let mut busy = self.answer_a_dial() || self.arrivals.last().is_some_and(|&at| at <= now);
        for at in 0..self.apps.len() + self.broker.connections.len() {
            busy |= self.read(at) | self.write(at);
        }
        for at in 0..self.broker.connections.len() {
            if self.broker.has_work(at, now) {
                busy = true;
                if self.takes_turn(Actor::Broker) {
                    self.broker.work(at, &mut self.oracle);
                }
            }
        }
        for at in 0..self.apps.len() {
            if self.apps[at].has_work(now) {
                busy = true;
                if self.takes_turn(Actor::Client) {
                    self.apps[at].work(&self.broker, &mut self.oracle);
                }
            }
        }
        if one_in(&mut self.oracle.rng, 200) {
            // None of these may panic in any state.
            self.step_all(|core| {
                drop((core.client_reports(0, 9), core.link_reports(), core.consumer_reports(), core.take_tapped()));
            });
        }
        self.note_output();
        self.workers_in_turn().for_each(|worker| self.step(worker, Core::end_turn));
        self.review_losses();
        self.workers
            .iter()
            .for_each(|worker| worker.view(|core| core.policy().deferring.check_outcomes(&mut self.oracle)));
        self.check_held_publishes();
        std::mem::take(&mut self.acted) || busy
    }

    pub fn takes_turn(&mut self, actor: Actor) -> bool {
        self.oracle.rng.u8(..4) < self.pace[actor as usize]
    }
}
