//! Works out whom a fault touches. Which client is on which link is read from the cores' reports, as
//! an operator would; what a loss should then disturb is decided here.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::incidents::{Cause, Period, Scope};
use super::network::index_at;
use super::oracle::user_of;
use super::policy::TestPolicy;
use super::world::World;
use crate::report::LinkReport;
use crate::{Core, Time};

/// Shorter steps of the clock fit into the slack of any wait.
const SHORTEST_DELAY: Duration = Duration::from_millis(1);
/// Between two dials, by the policy's choice or the core's.
const LONGEST_BACKOFF: Duration = Duration::from_millis(500);

/// What lasts from one step to another.
#[derive(Default)]
pub struct Ongoing {
    /// Those of the causes that concern the whole proxy which hold now.
    global: Vec<Cause>,
    /// A client whose broker has restarted, and its pool's links from before that.
    restarts: Vec<(usize, Vec<usize>)>,
    pub restarted_at: Time,
}

/// A link as its worker saw it.
struct Link {
    connection: Option<usize>,
    report: LinkReport,
    users: Vec<(usize, Scope)>,
}

impl Link {
    fn is_open(&self) -> bool {
        matches!(&*self.report.state, "open" | "blocked")
    }

    fn holds_up_publishers(&self) -> bool {
        self.report.state == "blocked" && self.report.role == "shared"
    }

    fn is_dialling(&self) -> bool {
        self.report.state == "dialling"
    }
}

fn links(core: &Core<TestPolicy>) -> Vec<Link> {
    let (clients, present) = (core.client_reports(0, usize::MAX), &core.policy().present);
    let describe = |report: LinkReport| {
        let owners = clients.iter().filter(|client| client.private_link == Some(report.id));
        let owners = owners.map(|client| (index_at(&client.address), Scope::Connection));
        let lanes = report.channels.iter().filter_map(|lane| {
            Some((*present.get(&lane.client?)?, lane.client_channel.map_or(Scope::Connection, Scope::Channel)))
        });
        Link { connection: report.local_address.as_deref().map(index_at), users: owners.chain(lanes).collect(), report }
    };
    core.link_reports().into_iter().map(describe).collect()
}

impl World {
    /// A link that has yet to log in may serve any login.
    fn pool(&self, worker: usize, user: &str) -> impl Iterator<Item = usize> {
        let is_member = move |&app: &usize| user.is_empty() || user_of(app) == user.as_bytes();
        (0..self.apps.len()).filter(move |&app| self.apps[app].wire.worker == worker).filter(is_member)
    }

    /// Runs a step that may end the given connection, or any of the worker's, and records what that touches.
    pub fn step_watching(&mut self, worker: usize, only: Option<usize>, call: impl FnOnce(&mut Core<TestPolicy>)) {
        let connections = &self.broker.connections;
        let is_watched = |at: usize| {
            let connection = &connections[at];
            connection.wire.worker == worker
                && !connection.wire.core_closed
                && (connection.is_ending() || connection.is_blocked())
        };
        if !only.map_or_else(|| (0..connections.len()).any(is_watched), is_watched) {
            return self.step(worker, call);
        }
        let before = self.workers[worker].view(links);
        self.step(worker, call);
        let after = self.workers[worker].view(links);
        for link in &before {
            let Some(at) =
                link.connection.filter(|&at| self.broker.connections[at].is_ending() || link.report.state == "closing")
            else {
                continue;
            };
            match after.iter().find(|it| it.report.id == link.report.id) {
                None => self.link_ended(worker, at, link, &after),
                Some(rest)
                    if link.report.role == "private"
                        && rest.report.role == "retiring"
                        && self.broker.connections[at].drained =>
                {
                    self.handed_over(link, rest);
                }
                Some(_) => {}
            }
        }
    }

    /// `rest` has the lanes that stay open for deliveries.
    fn handed_over(&self, link: &Link, rest: &Link) {
        for user @ (app, scope) in &link.users {
            let cause = if rest.users.contains(user) { Cause::HandedOver } else { Cause::LinkLost };
            self.oracle.incidents.record(*app, scope.clone(), cause);
        }
    }

    fn link_ended(&mut self, worker: usize, at: usize, link: &Link, others: &[Link]) {
        let (connection, incidents, now) = (&self.broker.connections[at], &self.oracle.incidents, self.oracle.now);
        if link.is_dialling() {
            let at_limit = connection.failures.contains(&Cause::BrokerLimit);
            self.dial_failed(worker, &link.report.user, at_limit, now..=now);
            let refused = self.pool(worker, &link.report.user).filter(|_| at_limit);
            return refused.for_each(|app| incidents.record(app, Scope::Connection, Cause::BrokerLimit));
        }
        let drain = connection.drained.then_some(&Cause::LinkLost);
        for (app, scope) in &link.users {
            connection.failures.iter().chain(drain).for_each(|&cause| incidents.record(*app, scope.clone(), cause));
            if let Some(noticed_at) = connection.noticed_at().filter(|_| self.broker.queues.has_exclusive(at)) {
                // Its exclusive queues stay locked.
                incidents.record_period(*app, Scope::Connection, Cause::Delayed, now..=noticed_at.max(now));
            }
        }
        if link.holds_up_publishers() {
            // They go on in the same step, and so may meet a loss on a link that no report showed them on.
            for app in self
                .pool(worker, &link.report.user)
                .filter(|&app| self.apps[app].is_publishing(connection.accepted_at, &self.oracle))
            {
                self.apps[app]
                    .channel_numbers()
                    .for_each(|number| incidents.record(app, Scope::Channel(number), Cause::LinkLost));
            }
        }
        if !link.is_open() {
            // Its close may have had no answer.
            return self
                .pool(worker, &link.report.user)
                .for_each(|app| incidents.record(app, Scope::Connection, Cause::PossibleRestart));
        } else if !connection.failures.contains(&Cause::LinkLost) {
            return;
        }
        let is_spared = |app: usize| link.users.iter().all(|&(other, _)| other != app) && !self.apps[app].is_gone();
        let spares = self.pool(worker, &link.report.user).any(is_spared);
        let rest: Vec<_> = others.iter().filter(|it| it.is_open() && it.report.user == link.report.user).collect();
        let mut rest_at_broker = rest.iter().filter_map(|it| it.connection).map(|at| &self.broker.connections[at]);
        let heard_at = connection.wire.heard_at();
        // In a cutover a login has two pools, and reports do not say which a link is in.
        let is_split = self.oracle.steering.is_some();
        if is_split || !rest_at_broker.any(|other| other.node == connection.node && other.accepted_at <= heard_at) {
            let cause = if is_split || rest.is_empty() { Cause::PoolLost } else { Cause::PossibleRestart };
            self.pool(worker, &link.report.user).for_each(|app| incidents.record(app, Scope::Connection, cause));
        } else if spares {
            self.oracle.saw("loss spared a client of its pool");
        }
    }

    /// Trouble that `is_lasting` also excuses the wait. With no upstream left, all workers wait for the one dial that probes.
    fn dial_failed(&self, worker: usize, user: &str, is_lasting: bool, period: Period) {
        let none_left = self.settings.upstreams().all(|it| it.down.load(Relaxed) || it.draining.load(Relaxed));
        let apps: Vec<_> = if none_left { (0..self.apps.len()).collect() } else { self.pool(worker, user).collect() };
        let period = *period.start()..=*period.end() + LONGEST_BACKOFF;
        for cause in [Cause::DialFailed].into_iter().chain(is_lasting.then_some(Cause::Delayed)) {
            apps.iter()
                .for_each(|&app| self.oracle.incidents.record_period(app, Scope::Connection, cause, period.clone()));
        }
    }

    fn back_off(&self, app: usize, from: Time) {
        self.oracle.incidents.record_period(app, Scope::Connection, Cause::Delayed, from..=from + LONGEST_BACKOFF);
    }

    /// The logins that are dialling `node` and have no socket yet.
    pub fn logins_dialling(&self, worker: usize, node: usize) -> Vec<String> {
        let reports = self.workers[worker].view(Core::link_reports).into_iter();
        reports.filter(|it| it.local_address.is_none() && it.upstream == node.to_string()).map(|it| it.user).collect()
    }

    pub fn dials_failed(&self, worker: usize, logins: &[String], period: Period) {
        logins.iter().for_each(|user| self.dial_failed(worker, user, true, period.clone()));
    }

    /// Before the clock moves to `until`: records who has to wait meanwhile.
    pub fn note_delays(&mut self, until: Time) {
        let (incidents, now) = (&self.oracle.incidents, self.oracle.now);
        if until < self.oracle.now + SHORTEST_DELAY {
            return;
        }
        let record = |cause| move |app| incidents.record_period(app, Scope::Connection, cause, now..=until);
        if let Some(since) = self.broker.alarm_since {
            (0..self.apps.len())
                .filter(|&app| self.apps[app].is_publishing(since, &self.oracle))
                .for_each(record(Cause::Alarm));
        }
        for dial in &self.hanging_dials {
            self.dials_failed(dial.worker, &dial.logins, now..=until);
        }
        let is_slow = |at: usize| {
            let connection = &self.broker.connections[at];
            // On a full link, a channel waits for another's lane to finish closing.
            let is_full = connection.channel_count() >= self.oracle.channel_max.into();
            !connection.wire.core_closed
                && (connection.is_ending() || is_full || connection.wire.delayed_until > self.oracle.now)
        };
        if !(0..self.broker.connections.len()).any(is_slow) {
            return;
        }
        for worker in 0..self.workers.len() {
            for link in self.workers[worker].view(links) {
                let Some(at) = link.connection.filter(|&at| is_slow(at)) else { continue };
                let delay = record(if self.broker.connections[at].wire.delayed_until > now {
                    Cause::SlowWire
                } else {
                    Cause::Delayed
                });
                if link.holds_up_publishers() {
                    // The pool's publishers wait for this link's connection.unblocked.
                    let since = self.broker.connections[at].accepted_at;
                    self.pool(worker, &link.report.user)
                        .filter(|&app| self.apps[app].is_publishing(since, &self.oracle))
                        .for_each(delay);
                }
                match (link.is_dialling(), self.broker.connections[at].failures.is_empty()) {
                    (true, false) => self.dial_failed(worker, &link.report.user, true, now..=until),
                    (true, true) => self.pool(worker, &link.report.user).for_each(delay),
                    (false, _) => link.users.iter().for_each(|&(app, _)| delay(app)),
                }
            }
        }
    }

    /// For a cause that concerns the whole proxy for as long as it holds.
    pub fn set_global(&mut self, cause: Cause, holds: bool) {
        if self.ongoing.global.contains(&cause) == holds {
            return;
        }
        self.ongoing.global.retain(|&other| other != cause);
        self.ongoing.global.extend(holds.then_some(cause));
        for app in 0..self.oracle.scenario.apps {
            if holds {
                self.oracle.incidents.begin(app, cause)
            } else {
                self.oracle.incidents.end(app, cause)
            }
            if !holds && matches!(cause, Cause::NoUpstream | Cause::LinkLimit) {
                self.back_off(app, self.oracle.now);
            }
        }
    }

    pub fn is_shutting_down(&self) -> bool {
        self.ongoing.global.contains(&Cause::Shutdown)
    }

    /// The only node has stopped, and forgotten what was transient.
    pub fn note_restart(&mut self) {
        self.ongoing.restarted_at = self.oracle.now;
        for worker in 0..self.workers.len() {
            let links = self.workers[worker].view(links);
            for app in self.pool(worker, "").collect::<Vec<_>>() {
                let own = links.iter().filter(|link| link.is_open() && link.report.user.as_bytes() == user_of(app));
                let own: Vec<_> = own.filter_map(|link| link.connection).collect();
                if own.is_empty() {
                    self.oracle.incidents.record(app, Scope::Connection, Cause::UnseenRestart);
                } else {
                    self.oracle.incidents.begin(app, Cause::Restart);
                    self.ongoing.restarts.push((app, own));
                }
            }
        }
    }

    /// At the end of a round.
    pub fn review_losses(&mut self) {
        let (incidents, now, restarts) = (&self.oracle.incidents, self.oracle.now, &mut self.ongoing.restarts);
        let is_over =
            |(_, links): &mut (usize, Vec<usize>)| links.iter().all(|&at| self.broker.connections[at].wire.core_closed);
        for (app, links) in restarts.extract_if(.., is_over).collect::<Vec<_>>() {
            // A link that the core is closing anyway tells it nothing.
            if links.iter().all(|&at| self.broker.connections[at].drained)
                && !incidents.find(app, &[Cause::Held], now..=now, |_| true)
            {
                incidents.record(app, Scope::Connection, Cause::UnseenRestart);
            }
            if restarts.iter().all(|&(other, _)| other != app) {
                incidents.end(app, Cause::Restart);
            }
        }
        for what in self.workers.iter().flat_map(|worker| worker.view(|core| core.policy().seen.take())) {
            *self.oracle.coverage.entry(what).or_default() += 1;
        }
        for worker in &self.workers {
            for (app, at) in worker.view(|core| core.policy().exposed.take()) {
                use Cause::*;
                let causes = [LinkLost, PoolLost, PossibleRestart, DialFailed, NoUpstream];
                // Reports do not say whose link it is once the owner has disconnected.
                let is_new = self.apps[app].may_be_admitted_unchecked(at, &self.oracle);
                let is_touched =
                    self.apps[app].wire.core_closed || is_new || incidents.find(app, &causes, at..=now, |_| true);
                assert!(is_touched, "the policy was told of a loss for client {app}, which lost nothing");
            }
        }
    }
}
