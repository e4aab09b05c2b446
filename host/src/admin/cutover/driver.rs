//! One cutover, from its plan to the last message on the old group.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use amqplug_core::cutover::{Counts, Pause, Sides, Steering};
use amqplug_core::history::{Event, Kind};
use tokio::time::sleep;
use tracing::info;

use super::calls::{Calls, Failure, LoginId, Side};
use super::carry::Carrier;
use super::checks;
use super::inventory::{Clients, Inventory, Name, text};
use super::report::{Queue, Report, Stage};
use crate::admin::proxy::Proxy;
use crate::logging::history;

/// For how long the plan watches what clients publish to and poll.
const WATCH_FOR: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(200);
const POLL_WHEN_DONE: Duration = Duration::from_secs(2);
const POLL_IN_PAUSE: Duration = Duration::from_millis(10);
/// For replies, then for the queues, and then for the move. Together they are the core's longest pause.
const PAUSE_LIMITS: [Duration; 3] = [Duration::from_secs(2), Duration::from_secs(2), Duration::from_secs(6)];
/// Between two pauses that lead to no move.
const PAUSE_GAP: Duration = Duration::from_secs(10);
/// A queue that is being fed may never be seen empty, and this many can go within a pause.
const NEARLY_EMPTY: u64 = 100;
const RETRY_CARRYING_AFTER: Duration = Duration::from_secs(30);
/// From one queue, before the others have their turn and the report is renewed.
const CARRIED_AT_ONCE: u64 = 2048;

/// What the driver shares with those who ask about it.
pub struct Progress {
    pub report: RefCell<Report>,
    pub now: Cell<bool>,
}

pub struct Driver {
    proxy: Rc<Proxy>,
    calls: Calls,
    inventory: Inventory,
    report: Report,
    /// Queues whose messages could not be carried, and when that was.
    stuck: BTreeMap<Name, (Instant, String)>,
}

impl Driver {
    /// `steering` is how things stand before it.
    pub fn new(proxy: &Rc<Proxy>, from: &str, to: &str, steering: Steering) -> Self {
        let report = Report {
            vhost: steering.vhost.clone(),
            from: from.into(),
            to: to.into(),
            stage: Stage::Planned,
            together: false,
            publishers: Sides::default(),
            consumers: Sides::default(),
            declared: 0,
            queues: Vec::new(),
            unacked: 0,
            carried: 0,
            waiting_for: None,
            warnings: Vec::new(),
            problems: Vec::new(),
            configured: false,
            steering,
        };
        Self::resume(proxy, report)
    }

    pub fn resume(proxy: &Rc<Proxy>, report: Report) -> Self {
        let mut inventory = Inventory::new(&report.vhost, &report.from, &report.to, proxy.workers.len());
        report.queues.iter().for_each(|queue| inventory.add_queue(queue.name.clone().into(), LoginId::default()));
        let calls = Calls::new(proxy.workers.clone(), &report.from, &report.to);
        Self { proxy: proxy.clone(), calls, inventory, report, stuck: BTreeMap::new() }
    }

    pub fn report(&self) -> &Report {
        &self.report
    }

    /// For a cutover that undoes another, whose clients may have gone since.
    pub fn add_queues_of(&mut self, earlier: &Report) {
        earlier.queues.iter().for_each(|it| self.inventory.add_queue(it.name.clone().into(), LoginId::default()));
    }

    /// Consumers that the earlier cutover has not moved yet stay where they are.
    pub fn start_from(&mut self, earlier: &Steering) {
        self.report.steering.publishers.clone_from(&earlier.publishers);
        self.report.steering.consumers.clone_from(&earlier.consumers);
    }

    /// Looks at the clients and at both groups, and changes nothing.
    pub async fn plan(&mut self) {
        self.inventory.watch(&self.proxy, &mut self.calls, true).await;
        sleep(WATCH_FOR).await;
        self.inventory.watch(&self.proxy, &mut self.calls, false).await;
        let clients = self.survey().await;
        let mut problems = checks::logins(&mut self.calls).await;
        if self.calls.logins(LoginId::default()).next().is_none() {
            problems
                .push("no client uses this vhost now, so the new group cannot be checked; is its name right?".into());
        } else if problems.is_empty() {
            problems = checks::undeclared(&self.inventory, &mut self.calls).await;
        }
        problems.extend(checks::clients(&clients, self.proxy.plugins.can_recover()));
        if let Err(why) = self.count_queues(|_| true).await {
            self.report.warnings.push(format!("the old queues cannot be counted, so only --now can finish: {why}"));
        }
        self.report.warnings.extend(self.warnings(&clients));
        (self.report.problems, self.report.declared) = (problems, self.inventory.declared().count() as u64);
    }

    fn warnings(&self, clients: &Clients) -> Vec<String> {
        let is_shared = |it: &&Queue| it.consumers > clients.consumers.get(it.name.as_bytes()).copied().unwrap_or(0);
        let shared = self.report.queues.iter().filter(is_shared).map(|queue| {
            format!(
                "the queue {:?} has consumers that do not come through this proxy, and they will not move",
                queue.name
            )
        });
        let streams =
            self.inventory.streams().iter().map(|it| format!("the messages of the stream {:?} stay behind", text(it)));
        let waiting = ["retry", "delay"].into_iter().filter(|name| self.proxy.plugins.enforces(name)).map(|name| {
            format!(
                "messages that {name} keeps for later move only when they come due, so keep the old group until then"
            )
        });
        shared.chain(streams).chain(waiting).collect()
    }

    /// Declares the topology on the new group. No client is moved yet.
    pub async fn prepare(&mut self) -> anyhow::Result<()> {
        let is_one = checks::are_one_cluster(&mut self.calls).await;
        anyhow::ensure!(
            !is_one,
            "both groups lead to the same cluster; to move clients between its nodes, use `amqplug drain`"
        );
        self.report.declared = 0;
        let problems = self.declare().await;
        self.report.problems.extend(problems);
        self.report.stage = Stage::Emptying;
        Ok(())
    }

    async fn declare(&mut self) -> Vec<String> {
        let (granted, problems) = checks::declare(&mut self.inventory, &mut self.calls).await;
        self.report.declared += granted;
        problems
    }

    /// With `force`, what the new group refuses holds nothing up.
    pub async fn run(mut self, progress: Rc<Progress>, force: bool) {
        if self.report.stage == Stage::Emptying {
            self.announce("began");
            self.empty(&progress, force).await;
            self.inventory.watch(&self.proxy, &mut self.calls, false).await;
            self.report.stage = Stage::Finishing;
            self.announce("has moved the clients");
        }
        while !self.proxy.stopping.get() {
            let (was_done, carried) = (self.report.stage == Stage::Done, self.report.carried);
            let outcome = self.finish().await;
            if was_done && outcome == Err(Failure::NoAnswer) {
                return self.announce("no longer looks for late messages, since the old group has gone");
            }
            self.report.waiting_for = outcome.unwrap_or_else(|why| Some(format!("the old group: {why}")));
            if self.report.waiting_for.is_none() && !was_done {
                self.report.stage = Stage::Done;
                self.announce("is done");
            }
            progress.report.replace(self.report.clone());
            if self.report.carried == carried {
                sleep(if was_done { POLL_WHEN_DONE } else { POLL }).await;
            }
        }
    }

    /// Returns once the consumers belong on the new group.
    async fn empty(&mut self, progress: &Progress, force: bool) {
        let (mut next_pause, mut obstacle) = (None, None);
        let began = Instant::now();
        loop {
            self.inventory.watch(&self.proxy, &mut self.calls, true).await;
            let clients = self.survey().await;
            let refusal = self.declare().await.into_iter().next().filter(|_| !force);
            // Until the new group has all that the consumers have declared, it would drop messages for them.
            let may_lead = !self.report.together && refusal.is_none();
            let publishers = if may_lead { &self.report.to } else { &self.report.steering.consumers };
            self.steer(Steering {
                publishers: publishers.clone(),
                pause: Pause::Nothing,
                ..self.report.steering.clone()
            })
            .await;

            let now = progress.now.get();
            let backlog = if now { Ok(0) } else { self.backlog(&clients).await };
            let is_due = next_pause.is_none_or(|at| Instant::now() >= at);
            self.report.waiting_for = match (refusal, backlog) {
                (Some(refusal), _) => Some(format!("a declare that the new group takes: {refusal}")),
                (_, Err(why)) => Some(format!("the old group: {why}")),
                (_, Ok(left))
                    if now || (is_due && (left == 0 || (left <= NEARLY_EMPTY && began.elapsed() >= PAUSE_GAP))) =>
                {
                    let Some(found) = self.move_consumers(now).await else { return };
                    (next_pause, obstacle) = (Some(Instant::now() + PAUSE_GAP), Some(found));
                    obstacle.clone()
                }
                (_, Ok(0)) => obstacle.clone(),
                (_, Ok(_)) => Some("consumers to empty the old queues".into()),
            };
            progress.report.replace(self.report.clone());
            sleep(POLL).await;
        }
    }

    /// Pauses publishes so that nothing is left behind, and moves everyone. Returns what kept it from that.
    async fn move_consumers(&mut self, now: bool) -> Option<String> {
        let [for_replies, for_queues, for_move] = PAUSE_LIMITS;
        let mut obstacle = None;
        if self.report.together {
            self.pause(Pause::Requests).await;
            let is_answered = self.wait_until(for_replies, false, |it| it.awaiting_replies == 0).await;
            obstacle = (!is_answered).then_some("replies to requests that clients have sent");
        }
        if obstacle.is_none() || now {
            self.pause(Pause::Publishes).await;
            let is_quiet = |it: &Counts| it.publishing + it.moving + it.unacked_temporary + it.awaiting_replies == 0;
            let is_empty = self.wait_until(for_queues, !now, is_quiet).await;
            obstacle =
                (!is_empty).then_some("a moment at which the old queues are empty and their publishes confirmed");
        }
        if let Some(obstacle) = obstacle.filter(|_| !now) {
            self.pause(Pause::Nothing).await;
            return Some(obstacle.into());
        }
        // A subscriber's queue must be there before anyone publishes.
        let (to, pause) =
            (self.report.to.clone(), if self.report.together { Pause::Publishes } else { Pause::Nothing });
        self.steer(Steering { publishers: to.clone(), consumers: to, pause, ..self.report.steering.clone() }).await;
        self.wait_until(for_move, false, |it| it.moving == 0).await;
        self.pause(Pause::Nothing).await;
        None
    }

    /// False if the time runs out. With `needs_empty`, the consumers' queues must be empty too.
    async fn wait_until(&mut self, limit: Duration, needs_empty: bool, holds: impl Fn(&Counts) -> bool) -> bool {
        let deadline = Instant::now() + limit;
        while Instant::now() < deadline {
            let clients = self.survey().await;
            if holds(&clients.counts) && (!needs_empty || self.backlog(&clients).await == Ok(0)) {
                return true;
            }
            sleep(POLL_IN_PAUSE).await;
        }
        false
    }

    /// Carries over what has no consumer left. Returns what the old group is still needed for.
    async fn finish(&mut self) -> Result<Option<String>, Failure> {
        // In this order, a delivery that is requeued meanwhile shows in one or the other.
        let Counts { publishers, consumers, unacked, .. } = self.survey().await.counts;
        self.count_queues(|_| true).await?;
        self.stuck.retain(|_, (since, _)| since.elapsed() < RETRY_CARRYING_AFTER);
        let mut waiting_for = None;
        for (name, login) in self.inventory.queues() {
            let Some(queue) = self.queue_mut(&name).filter(|it| it.messages > 0).map(|it| it.clone()) else { continue };
            if queue.consumers > 0 {
                waiting_for = Some(format!("the consumers that the queue {:?} has on the old group", queue.name));
            } else if !self.stuck.contains_key(&name) {
                let (carried, failure) =
                    Carrier::run(&mut self.calls, &name, login, queue.messages.min(CARRIED_AT_ONCE)).await;
                self.report.carried += carried;
                self.stuck.extend(failure.map(|why| (name.clone(), (Instant::now(), why.to_string()))));
                waiting_for = Some("the proxy to carry the remaining messages over".into());
            }
            let problem = self.stuck.get(&name).map(|(_, why)| why.clone());
            self.queue_mut(&name).into_iter().for_each(|queue| queue.problem.clone_from(&problem));
        }
        Ok(match (publishers.old + consumers.old, unacked) {
            (0, 0) => waiting_for,
            (0, _) => Some("consumers to ack what the old group gave them".into()),
            _ => Some("clients whose last requests and confirms the old group has not answered".into()),
        })
    }

    async fn survey(&mut self) -> Clients {
        let clients = self.inventory.survey(&self.proxy, &mut self.calls).await;
        let Counts { publishers, consumers, unacked, .. } = clients.counts;
        (self.report.publishers, self.report.consumers, self.report.unacked) = (publishers, consumers, unacked);
        self.report.together |= self.inventory.has_temporary();
        clients
    }

    /// The messages in the old queues that this proxy's consumers are going to take.
    async fn backlog(&mut self, clients: &Clients) -> Result<u64, Failure> {
        let has_pollers = clients.counts.consumers.old > 0;
        let is_read =
            |name: &Name| clients.consumers.contains_key(name) || (has_pollers && self.inventory.is_polled(name));
        let read: BTreeSet<_> = self.inventory.queues().into_iter().map(|(name, _)| name).filter(is_read).collect();
        self.count_queues(|name| read.contains(name)).await
    }

    /// Renews the report of the queues that are wanted, and returns the sum of their messages.
    async fn count_queues(&mut self, is_wanted: impl Fn(&Name) -> bool) -> Result<u64, Failure> {
        let mut sum = 0;
        for (name, login) in self.inventory.queues().into_iter().filter(|(name, _)| is_wanted(name)) {
            let (messages, consumers) = match self.calls.count(login, Side::Old, &name).await {
                Err(Failure::Missing(_)) => (0, 0),
                counted => counted?,
            };
            sum += messages;
            let queue = Queue { name: text(&name), messages, consumers, problem: None };
            match self.report.queues.binary_search_by(|it| it.name.cmp(&queue.name)) {
                Ok(at) => self.report.queues[at] = queue,
                Err(at) => self.report.queues.insert(at, queue),
            }
        }
        Ok(sum)
    }

    fn queue_mut(&mut self, name: &[u8]) -> Option<&mut Queue> {
        let name = text(name);
        let at = self.report.queues.binary_search_by(|it| it.name.cmp(&name)).ok()?;
        self.report.queues.get_mut(at)
    }

    async fn pause(&mut self, pause: Pause) {
        self.steer(Steering { pause, ..self.report.steering.clone() }).await;
    }

    async fn steer(&mut self, steering: Steering) {
        if self.report.steering != steering {
            self.report.steering = steering;
            self.apply().await;
        }
    }

    pub async fn apply(&self) {
        let steering = self.report.steering.clone();
        self.proxy.cutovers.note_steering(&steering);
        self.proxy.on_each_worker(move |core| core.steer(&steering.vhost, Some(steering.clone()))).await;
    }

    fn announce(&self, what: &str) {
        let Report { vhost, from, to, .. } = &self.report;
        info!(vhost, from, to, "a cutover {what}");
        history::record(Event::new(Kind::Move, &format!("the cutover from {from} to {to} {what}")).in_vhost(vhost));
    }
}
