//! One cutover, from its plan to the last message on the old group.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use amqplug_core::cutover::{Counts, LONGEST_PAUSE, Pause, Sides, Steering};
use amqplug_core::history::{Event, Kind};
use tokio::time::sleep;
use tracing::info;

use super::calls::{Calls, Failure, LoginId, Side};
use super::checks;
use super::inventory::{Clients, Inventory, Name, text};
use super::old_queues::OldQueues;
use super::progress::Progress;
use super::report::{Order, Queue, Report, Stage};
use crate::admin::proxy::Proxy;
use crate::logging::history;

/// For how long the plan watches what clients publish to and poll.
const WATCH_FOR: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(200);
const POLL_WHEN_DONE: Duration = Duration::from_secs(2);
const POLL_IN_PAUSE: Duration = Duration::from_millis(10);
/// For replies, and then for the queues.
const PAUSE_STEP: Duration = Duration::from_secs(2);
/// For subscribers to arrive, while nobody may publish.
const LONGEST_MOVE: Duration = Duration::from_secs(30);
/// Between two uses of a queue that waits on the new group, where a policy may delete an unused one.
const RENEWAL_GAP: Duration = Duration::from_secs(1);
/// Between two pauses that lead to no move.
const PAUSE_GAP: Duration = Duration::from_secs(10);
/// A queue that is being fed may never be seen empty, and this many can go within a pause.
const NEARLY_EMPTY: u64 = 100;

/// Requests in a row that get no answer, for the old group to count as down.
const SILENCES_WHEN_GONE: u32 = 2;

const HELD_UP: &str = "open transactions, and the jobs of exclusive and single active consumers";
const UNANSWERED: &str = "replies to requests that clients have sent";

pub struct Driver {
    proxy: Rc<Proxy>,
    calls: Calls,
    inventory: Inventory,
    report: Report,
    old_queues: OldQueues,
}

impl Driver {
    /// `steering` is how things stand before it.
    pub fn new(proxy: &Rc<Proxy>, order: &Order, steering: Steering) -> Self {
        let [from, to] = steering.groups.clone();
        let report = Report {
            vhost: steering.vhost.clone(),
            from,
            to,
            stage: Stage::Planned,
            together: false,
            publishers: Sides::default(),
            consumers: Sides::default(),
            declared: 0,
            queues: Vec::new(),
            users: BTreeSet::new(),
            unacked: 0,
            carried: 0,
            waiting_for: None,
            warnings: Vec::new(),
            problems: Vec::new(),
            failures: Vec::new(),
            undo: order.to.is_none(),
            now: order.now,
            force: order.force,
            configured: false,
            steering,
        };
        let mut driver = Self::resume(proxy, report);
        order.queues.iter().for_each(|name| driver.inventory.add_named_queue(name));
        driver
    }

    pub fn resume(proxy: &Rc<Proxy>, report: Report) -> Self {
        let mut inventory = Inventory::new(&report.vhost, &report.from, &report.to, proxy.workers.len());
        report.queues.iter().for_each(|queue| inventory.add_named_queue(&queue.name));
        report.queues.iter().filter(|it| it.consumers > 0).for_each(|it| inventory.note_read(it.name.clone().into()));
        let old_queues = OldQueues::new(&report.queues);
        let calls = Calls::new(proxy.workers.clone(), &report.from, &report.to);
        Self { proxy: proxy.clone(), calls, inventory, report, old_queues }
    }

    pub fn report(&self) -> &Report {
        &self.report
    }

    /// For a cutover that undoes another, whose clients may have gone since.
    pub fn add_queues_of(&mut self, earlier: &Report) {
        earlier.queues.iter().for_each(|it| self.inventory.add_named_queue(&it.name));
    }

    /// Consumers that the earlier cutover has not moved yet stay where they are.
    pub fn start_from(&mut self, earlier: &Steering) {
        self.report.steering.publishers.clone_from(&earlier.publishers);
        self.report.steering.consumers.clone_from(&earlier.consumers);
    }

    /// Looks at the clients and at both groups, and changes nothing.
    pub async fn plan(&mut self, order: &Order) {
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
        if let Err(why) = self.count_queues(|_, _| true).await {
            self.report.warnings.push(format!("the old queues cannot be counted, so only --now can finish: {why}"));
        }
        problems.extend(self.report.missing_queues(&order.queues));
        self.report.users = self.calls.logins(LoginId::default()).map(|login| self.calls.user(login)).collect();
        self.report.warnings.extend(self.warnings(&clients));
        (self.report.problems, self.report.declared) = (problems, self.inventory.topology.declared().count() as u64);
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
        let problems = self.declare().await;
        self.report.problems.extend(problems);
        self.report.stage = Stage::Emptying;
        Ok(())
    }

    /// Brings the new group's topology up to date, and returns its refusals.
    async fn declare(&mut self) -> Vec<String> {
        checks::remove(&mut self.inventory, &mut self.calls).await;
        self.survey().await;
        let problems = checks::declare(&mut self.inventory, &mut self.calls).await;
        self.report.declared = self.inventory.topology.declared().count().saturating_sub(problems.len()) as u64;
        problems
    }

    pub async fn run(mut self, progress: Rc<Progress>) {
        if self.report.stage == Stage::Emptying {
            self.announce("began");
            self.empty(&progress).await;
            self.report.stage = Stage::Finishing;
            self.announce("has moved the clients");
        }
        let (mut silences, mut is_following) = (0, self.report.stage != Stage::Done);
        while !self.proxy.stopping.get() {
            self.take_flags(&progress).await;
            let (was_done, carried) = (self.report.stage == Stage::Done, self.report.carried);
            let mut refusal = None;
            if is_following {
                (is_following, refusal) = self.follow_changes().await;
            }
            let outcome = self.finish(&progress).await;
            silences = if outcome == Err(Failure::NoAnswer) { silences + 1 } else { 0 };
            self.report.waiting_for = match outcome {
                _ if was_done && silences >= 2 * SILENCES_WHEN_GONE => {
                    return self.announce("no longer looks for late messages, since the old group has gone");
                }
                _ if !was_done
                    && !is_following
                    && silences >= SILENCES_WHEN_GONE
                    && self.report.now
                    && self.report.publishers.old + self.report.consumers.old == 0 =>
                {
                    self.report.failures.push("the old group does not answer, so its messages stay there".into());
                    None
                }
                // A refusal comes first, since the operator may have to end it.
                outcome => refusal
                    .or(outcome.unwrap_or_else(|why| Some(format!("the old group: {why}"))))
                    .or(is_following.then(|| "the last declares and binds on the old group".into())),
            };
            if self.report.waiting_for.is_none() && !was_done {
                self.report.stage = Stage::Done;
                self.announce("is done");
            }
            progress.show(self.report.clone());
            if self.report.carried == carried {
                sleep(if was_done { POLL_WHEN_DONE } else { POLL }).await;
            }
        }
    }

    /// Repeats on the new group what clients change as they leave the old one. Returns whether it must be called
    /// again, and the new group's refusal.
    async fn follow_changes(&mut self) -> (bool, Option<String>) {
        // In this order, a change is either noted or its client is counted.
        let Counts { publishers, consumers, .. } = self.survey().await.counts;
        let refusals = self.catch_up().await;
        let refusal = self.wait_for_refused(&refusals);
        if refusal.is_some() || publishers.old + consumers.old > 0 || self.inventory.has_just_removed() {
            return (true, refusal);
        }
        self.inventory.watch(&self.proxy, &mut self.calls, false).await;
        // The command has shown the problems, and --force has passed over these without a word.
        self.report.failures.extend(refusals.into_iter().filter(|it| !self.report.problems.contains(it)));
        (false, None)
    }

    /// Repeats what clients have changed since the last call. Returns the new group's refusals.
    async fn catch_up(&mut self) -> Vec<String> {
        self.inventory.watch(&self.proxy, &mut self.calls, true).await;
        self.declare().await
    }

    fn wait_for_refused(&self, refusals: &[String]) -> Option<String> {
        let refusal = refusals.first().filter(|_| !self.report.force);
        refusal.map(|refusal| format!("a declare that the new group takes: {refusal}"))
    }

    /// An operator can add them by repeating the command.
    async fn take_flags(&mut self, progress: &Progress) {
        (self.report.now, self.report.force) = (progress.now.get(), progress.force.get());
        for name in progress.take_queues() {
            self.inventory.add_named_queue(&name);
            if self.report.stage == Stage::Done {
                self.report.stage = Stage::Finishing;
            }
        }
        self.steer(Steering { hurry: self.report.now, ..self.report.steering.clone() }).await;
    }

    /// Returns once the consumers belong on the new group.
    async fn empty(&mut self, progress: &Progress) {
        let (mut next_pause, mut obstacle) = (None, None);
        let (began, mut renewed) = (Instant::now(), Instant::now());
        loop {
            self.take_flags(progress).await;
            let refusals = self.catch_up().await;
            let refusal = self.wait_for_refused(&refusals);
            // Until the new group has all that the consumers have declared, it would drop messages for them.
            let may_lead = !self.report.together && refusal.is_none();
            let publishers = if may_lead { &self.report.to } else { &self.report.steering.consumers }.clone();
            self.steer(Steering { publishers, pause: Pause::Nothing, ..self.report.steering.clone() }).await;
            if renewed.elapsed() >= RENEWAL_GAP {
                self.renew_queues().await;
                renewed = Instant::now();
            }

            let (now, clients) = (self.report.now, self.survey().await);
            let backlog = if now { Ok(0) } else { self.backlog(&clients).await };
            let is_due = next_pause.is_none_or(|at| Instant::now() >= at);
            self.report.waiting_for = match (refusal, backlog) {
                (Some(refusal), _) => Some(refusal),
                (_, Err(why)) => Some(format!("the old group: {why}")),
                _ if !now && self.has_predecessor() => Some("the clients of the process that this one replaces".into()),
                _ if !now && clients.counts.held_up > 0 && clients.counts.moving > 0 => Some(HELD_UP.into()),
                (_, Ok(left))
                    if now || (is_due && (left == 0 || (left <= NEARLY_EMPTY && began.elapsed() >= PAUSE_GAP))) =>
                {
                    let Err(found) = self.move_consumers().await else { return };
                    (next_pause, obstacle) = (Some(Instant::now() + PAUSE_GAP), Some(found));
                    obstacle.clone()
                }
                (_, Ok(0)) => obstacle.clone(),
                (_, Ok(_)) => Some(format!("consumers to empty the old queues, above all {:?}", self.fullest_queue())),
            };
            progress.show(self.report.clone());
            sleep(POLL).await;
        }
    }

    fn fullest_queue(&self) -> &str {
        self.report.queues.iter().max_by_key(|it| (it.consumers > 0, it.messages)).map_or("", |queue| &queue.name)
    }

    /// Its consumers may still be emptying the old queues, and come here once it stops.
    fn has_predecessor(&mut self) -> bool {
        let has_one = self.proxy.predecessors.list().iter().any(|old| old.status.consumers > 0);
        for queue in self.report.queues.iter().filter(|it| has_one && it.consumers > 0) {
            self.inventory.note_read(queue.name.clone().into());
        }
        has_one
    }

    /// Uses the queues whose consumers have yet to come, and declares again if one has gone all the same.
    async fn renew_queues(&mut self) {
        for (name, login) in self.inventory.queues() {
            if self.inventory.was_read_lately(&name) || self.inventory.is_polled(&name) {
                match self.calls.count(login, Side::New, &name).await {
                    Err(Failure::Missing(_)) => return self.inventory.declare_again(),
                    Err(Failure::NoAnswer) => return,
                    _ => {}
                }
            }
        }
    }

    /// Pauses publishes so that nothing is left behind, and moves everyone. Fails with what kept it from that.
    async fn move_consumers(&mut self) -> Result<(), String> {
        if !checks::new_group_answers(&mut self.calls).await {
            return Err("a broker of the new group to answer".into());
        }
        if let Err(obstacle) = self.come_to_rest().await
            && !self.report.now
        {
            self.pause(Pause::Nothing).await;
            return Err(obstacle);
        }
        // A subscriber's queue must be there before anyone publishes.
        let (to, pause) =
            (self.report.to.clone(), if self.report.together { Pause::Publishes } else { Pause::Nothing });
        self.steer(Steering { publishers: to.clone(), consumers: to, pause, ..self.report.steering.clone() }).await;
        let deadline = Instant::now() + LONGEST_MOVE;
        while pause == Pause::Publishes
            && let Err(counts) = self.wait_until(false, |it| it.moving == 0).await
        {
            if Instant::now() >= deadline {
                let late = counts.moving;
                self.report.failures.push(format!(
                    "{late} clients had not arrived when publishes went on, and their temporary queues may have missed messages"
                ));
                break;
            }
            // The workers end a pause that is not renewed.
            self.apply().await;
        }
        self.pause(Pause::Nothing).await;
        Ok(())
    }

    /// Leaves publishes paused. Fails with what is still under way.
    async fn come_to_rest(&mut self) -> Result<(), String> {
        let is_answered = |it: &Counts| it.awaiting_replies == 0;
        if self.report.together {
            self.pause(Pause::Requests).await;
            if self.wait_until(false, is_answered).await.is_err() && !self.report.now {
                return Err(UNANSWERED.into());
            }
        }
        self.pause(Pause::Publishes).await;
        let is_quiet =
            |it: &Counts| is_answered(it) && it.publishing + it.moving + it.unacked_temporary + it.held_up == 0;
        self.wait_until(!self.report.now, is_quiet).await.map_err(|counts| match counts {
            Counts { held_up: 1.., .. } => HELD_UP.into(),
            Counts { awaiting_replies: 1.., .. } => UNANSWERED.into(),
            Counts { unacked_temporary: 1.., .. } => "acks of messages from exclusive or auto-delete queues".into(),
            Counts { unread: 1.., .. } | Counts { counting: 1.., .. } => {
                "clients to read the messages in their exclusive or auto-delete queues".into()
            }
            _ => "a moment at which the old queues are empty and their publishes confirmed".into(),
        })
    }

    /// Fails with the last counts if the time runs out. With `needs_empty`, the clients' queues must be empty too.
    async fn wait_until(&mut self, needs_empty: bool, holds: impl Fn(&Counts) -> bool) -> Result<(), Counts> {
        let (deadline, pause_ends) = (Instant::now() + PAUSE_STEP, Instant::now() + LONGEST_PAUSE - PAUSE_STEP);
        loop {
            let mut clients = self.survey().await;
            if holds(&clients.counts) && !needs_empty {
                return Ok(());
            }
            if holds(&clients.counts) && self.backlog(&clients).await == Ok(0) {
                let vhost = self.report.vhost.clone();
                self.proxy.on_each_worker(move |core| core.count_unread(&vhost)).await;
                // This also finds a message that was delivered while the queues were counted.
                clients = self.survey().await;
                let counted_by = deadline.max(Instant::now() + PAUSE_STEP / 2);
                while clients.counts.counting > 0 && Instant::now() < counted_by {
                    sleep(POLL_IN_PAUSE).await;
                    clients = self.survey().await;
                }
                if holds(&clients.counts)
                    && clients.counts.unread + clients.counts.counting == 0
                    && Instant::now() < pause_ends
                {
                    return Ok(());
                }
            }
            if Instant::now() >= deadline {
                return Err(clients.counts);
            }
            sleep(POLL_IN_PAUSE).await;
        }
    }

    /// Carries over what has no consumer left. Returns what the cutover still waits for.
    async fn finish(&mut self, progress: &Progress) -> Result<Option<String>, Failure> {
        // In this order, a delivery that is requeued meanwhile shows in one or the other.
        let Counts { publishers, consumers, unacked, moving, .. } = self.survey().await.counts;
        self.count_queues(|_, _| true).await?;
        let mut waiting_for = None;
        for (name, login) in self.inventory.queues() {
            // A temporary queue is on the new group only once its client is.
            if moving == 0 || !self.inventory.is_temporary(&name) {
                let _carrying = progress.carrying.lock().await;
                let (carried, left) = self.old_queues.carry(&name, login, &mut self.calls).await;
                self.report.carried += carried;
                waiting_for = left.or(waiting_for);
            }
        }
        self.report.queues = self.old_queues.report();
        Ok(match (publishers.old + consumers.old, unacked, moving) {
            (0, 0, 0) => waiting_for,
            (0, 0, _) => Some("the new group to take the clients in".into()),
            (0, ..) => Some("consumers to ack what the old group gave them".into()),
            _ => Some("clients whose last requests and confirms the old group has not answered".into()),
        })
    }

    async fn survey(&mut self) -> Clients {
        let clients = self.inventory.survey(&self.proxy, &mut self.calls).await;
        let Counts { publishers, consumers, unacked, .. } = clients.counts;
        (self.report.publishers, self.report.consumers, self.report.unacked) = (publishers, consumers, unacked);
        self.report.together |= self.inventory.needs_one_move();
        clients
    }

    /// The messages in the old queues that this proxy's consumers are going to take.
    async fn backlog(&mut self, clients: &Clients) -> Result<u64, Failure> {
        let has_pollers = clients.counts.consumers.old > 0;
        self.count_queues(|it, name| it.was_read_lately(name) || (has_pollers && it.is_polled(name))).await
    }

    /// Renews the report of the queues that are wanted, and returns the sum of their messages.
    async fn count_queues(&mut self, is_wanted: impl Fn(&Inventory, &Name) -> bool) -> Result<u64, Failure> {
        let mut queues = self.inventory.queues();
        queues.retain(|(name, _)| is_wanted(&self.inventory, name));
        let sum = self.old_queues.count(queues, &mut self.inventory, &mut self.calls).await?;
        self.report.queues = self.old_queues.report();
        Ok(sum)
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
