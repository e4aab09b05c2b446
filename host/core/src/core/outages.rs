//! What becomes of the clients of a link that is lost, and of those that wait for a dial which fails.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Core, Policy};
use crate::channel::Pin;
use crate::channel::handlers::{consume, lane_loss, moves};
use crate::client::{Client, restore, setbacks};
use crate::close_reason::CloseReason;
use crate::frame::{MethodId, code};
use crate::history::{Event, Kind};
use crate::id::{ChannelId, ClientId, ConsumerId, LaneId, LinkId, PoolId, Task};
use crate::link::{Pending, Role};
use crate::policy::{Cause, DialFailure, DialPlan, DialVerdict, Exposure, Loss, RecoveryPlan, Reply};
use crate::pool::dial::{self, Dial};
use crate::pool::lifecycle;
use crate::rabbitmq::{QUEUE_SETTLES_WITHIN, replies};
use crate::recovery::Impact;
use crate::session::{Phase, Secret, Session, Wait};

/// No plugin can make the proxy dial in a tight loop.
const LEAST_RETRY: Duration = Duration::from_millis(10);
/// A wait that is overdue ends when every upstream is down, which other workers may be the ones to find.
const OVERDUE_POLL: Duration = Duration::from_secs(1);
/// A link that another client has taken for a declare or a delete.
const LINK_RETURNS_WITHIN: Duration = Duration::from_secs(3);

/// A held client that a failed dial was for.
struct Held {
    pool: PoolId,
    id: ClientId,
    /// It falls back on an existing link. That may be dead too, so the policy still plans the next dial.
    is_served: bool,
}

/// Why a pool gets no new link from a broker that may well be there.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Refusal {
    /// Another may do better.
    ByOneUpstream,
    AtLimit,
    Password,
    Final,
}

impl<P: Policy> Core<P> {
    /// Gets links for the clients that wait.
    pub(super) fn review_pool(&mut self, id: PoolId) {
        let (pool, links) = self.pools.with_links(id);
        if pool.wake_one_for_room(links, &mut self.clients, &mut self.cx) {
            return self.cx.schedule(Task::Pool(id));
        }
        if self.pools[id].waiters_mut().first(Wait::Shared, &mut self.clients).is_some() {
            if !self.pools[id].is_dialling() {
                self.dial(id, None);
            }
            dial::probe_other_upstreams(&mut self.pools, id, &mut self.clients, &mut self.cx);
        }
        while let Some(client) = self.pools[id].waiters_mut().first(Wait::Private, &mut self.clients) {
            let ((pool, links), session) = (self.pools.with_links(id), self.clients[client].session_mut());
            let waited = self.cx.now - session.membership().waiting_since();
            if pool.open_links() == 0 && session.awaits_shared_dial() {
                // A dial of its own would try a refused password twice. It asks again when its recovery goes on.
                session.membership_mut().stop_waiting(Wait::Private);
            } else if pool.claim_idle(session, links, &mut self.cx) {
                self.cx.metrics().observe_wait("private_link", waited);
            } else if !self.dial(id, Some(client)) {
                break;
            }
            self.pools[id].waiters_mut().dequeue(client);
        }
        dial::tidy(&mut self.pools, id, &mut self.clients, &mut self.cx);
    }

    /// For `owner`, or for all who wait for a shared link. False if they wait on without a dial.
    fn dial(&mut self, pool: PoolId, owner: Option<ClientId>) -> bool {
        let (cause, refusal) = match dial::start(&mut self.pools, pool, owner, &mut self.clients, &mut self.cx) {
            Dial::Started => return true,
            Dial::Later => return false,
            // Going through all waiters for each newcomer would cost their square.
            Dial::AtLimit(_) if owner.is_none() && self.cx.now < self.pools[pool].backoff().retry_at() => {
                dial::retry_later(&self.pools, pool, &mut self.cx);
                return false;
            }
            Dial::AtLimit(cause) => (cause, Refusal::AtLimit),
            Dial::Impossible(cause) => (cause, Refusal::Final),
        };
        self.refuse_waiters(pool, owner, "", &cause, refusal);
        let waits = owner.is_none_or(|client| self.clients[client].session().membership().waits_for(Wait::Private));
        if waits {
            dial::retry_later(&self.pools, pool, &mut self.cx);
        }
        !waits
    }

    pub(super) fn link_lost(&mut self, id: LinkId, cause: &Cause, about: MethodId) {
        let lanes = self.pools.links()[id].lanes().ids();
        lanes.iter().for_each(|&lane| self.pools.links_mut()[lane].end());
        for &lane in &lanes {
            self.run_delayed(lane);
            if let Some(channel) = self.pools.links()[lane].parked_for() {
                self.with_channel(channel, |channel, env| moves::lose_parked(channel, lane, env));
            }
        }
        self.go_on_without(id, &lanes, cause, about);
    }

    /// Takes a link from its users, and these of its lanes from their owners.
    pub(super) fn go_on_without(&mut self, id: LinkId, lanes: &[LaneId], cause: &Cause, about: MethodId) {
        let link = &self.pools.links()[id];
        let (Some(pool), upstream) = (link.pool(), link.upstream().clone()) else { return };
        let since = if *cause == Cause::Silent { link.known_alive_at() } else { self.cx.now };
        let (is_abandoned, stays_in_group) =
            (link.is_abandoned(), link.is_rebalanced() || upstream.draining.load(Relaxed));
        let owner = self.pools.links_mut().take_owner(id, &mut self.clients, &mut self.cx);
        let mut impact = Impact::new(&upstream.name, cause, since);
        if *cause == Cause::Drained && stays_in_group && !self.pools[pool].is_all_down(&self.cx) {
            impact.note_move_within_cluster();
        }
        if is_abandoned {
            impact.note_abandoned();
        }
        self.assess(id, owner, &mut impact);
        let owner_info = owner.map(|client| &**self.clients[client].session().info());
        lifecycle::note_loss(&mut self.pools, id, cause, owner_info, &self.cx);
        let failed = self.failed_attaches(lanes, cause, about);
        let to_put_off = self.hold_again(&failed);
        if let Some(client) = owner {
            // One that is leaving may have waited for nothing but this link.
            self.cx.schedule(Task::Client(client));
            let in_question = if failed.is_empty() { lanes } else { &[] };
            let pending = || in_question.iter().map(|&lane| self.pools.links()[lane].pending());
            let membership = self.clients[client].session_mut().membership_mut();
            // A hold counts its own refusals, and ends in a cancel.
            let counts = cause.protocol_error().is_some() && (failed.is_empty() || to_put_off.contains(&client));
            let is_repeat = counts && membership.note_link_error(self.cx.now);
            let was_replay = is_repeat || pending().any(|it| it.has_replayed(about));
            let was_provoked = was_replay || pending().any(Pending::may_have_provoked_error);
            if let Some(reply) = cause.protocol_error().filter(|it| was_provoked || !replies::may_be_node_failure(it)) {
                let reason = CloseReason::new(reply.clone(), about);
                if was_replay {
                    restore::forget_step_in_flight(&mut self.clients[client]);
                }
                self.close(client, &reason);
                self.lose_lanes(lanes, false);
                return if was_replay { self.tell(client, &reason.reply) } else { self.give_up(client, &reason) };
            }
            self.clients[client].session_mut().note_private_link_lost();
        }
        if let Some(plan) = self.hold_or_close(&impact, lanes) {
            if cause.protocol_error().is_none() {
                self.pools.dialer_mut().plan_first_dial(&upstream, self.cx.after_hold(plan.after));
            }
            self.pools[pool].backoff_mut().prefer(plan.prefer);
        }
        for client in to_put_off {
            let recovery = self.clients[client].session_mut().recovery_mut();
            recovery.into_iter().for_each(|it| it.put_off(self.cx.after(QUEUE_SETTLES_WITHIN)));
        }
    }

    /// The proxy's own consumes that a 541 may be about. It comes from a quorum queue that has no
    /// process, which is no fault of the client's.
    fn failed_attaches(&self, lanes: &[LaneId], cause: &Cause, about: MethodId) -> Vec<(ChannelId, ConsumerId)> {
        let lanes = || lanes.iter().map(|&lane| &self.pools.links()[lane]);
        let is_unexplained = |reply| {
            replies::may_be_node_failure(reply)
                && about == MethodId::default()
                && !lanes().any(|lane| lane.pending().may_have_provoked_error())
        };
        if !cause.protocol_error().is_some_and(|it| replies::is_failed_quorum_consume(it) || is_unexplained(it)) {
            return Vec::new();
        }
        lanes().filter_map(|lane| lane.channel().zip(lane.pending().attaching())).collect()
    }

    /// Those of these consumers that were held go back to waiting. Returns the other clients, which will try again.
    fn hold_again(&mut self, failed: &[(ChannelId, ConsumerId)]) -> BTreeSet<ClientId> {
        let (mut waiting, mut others) = (BTreeSet::new(), BTreeSet::new());
        for &(channel, consumer) in failed {
            let was_held = self.with_channel(channel, |channel, env| consume::detach_held(channel, consumer, env));
            let clients = if was_held { &mut waiting } else { &mut others };
            clients.insert(self.clients.channels()[channel].client());
        }
        for &client in &waiting {
            self.with_client(client, |client, env| client.with_each_channel(env, consume::hold_again));
        }
        &others - &waiting
    }

    fn assess(&self, id: LinkId, owner: Option<ClientId>, impact: &mut Impact) {
        let links = self.pools.links();
        for lane in links[id].lanes().ids() {
            if let Some(channel) = links[lane].channel().map(|channel| &self.clients.channels()[channel]) {
                lane_loss::expose(channel, lane, links, impact.add(channel.client()));
            }
        }
        owner.map(|client| impact.add(client));
        let may_be_restart = impact.cause().may_be_restart();
        if may_be_restart && self.pools.of_link(id).is_some_and(|pool| pool.open_links() == 0) {
            // Clients without a lane have lost their broker too, and perhaps what they declared.
            self.members(id).for_each(|session| _ = impact.add(session.id()));
        } else if may_be_restart || impact.cause().protocol_error().is_some_and(replies::may_be_node_failure) {
            self.add_in_doubt(id, impact);
        }
    }

    /// The open clients of a link's pool.
    fn members(&self, id: LinkId) -> impl Iterator<Item = &Session> {
        let members = self.pools.of_link(id).into_iter().flat_map(|pool| pool.members());
        members.map(|&client| self.clients[client].session()).filter(|session| session.is_open())
    }

    fn add_in_doubt(&self, lost: LinkId, impact: &mut Impact) {
        let (Some(gap), links) = (lifecycle::possible_restart(&self.pools, lost), self.pools.links()) else { return };
        // A private link from before the gap speaks for its own client.
        let is_in_doubt = |session: &&Session| {
            session.journal().is_some_and(|journal| journal.since() < gap.end)
                && session.membership().private_link().is_none_or(|link| links[link].dialled_at() > gap.start)
        };
        self.members(lost).filter(is_in_doubt).for_each(|session| impact.add_in_doubt(session.id()));
    }

    pub(super) fn close_unanswered(&mut self, id: LinkId, cause: &Cause) {
        let upstream = self.pools.links()[id].upstream().clone();
        let mut impact = Impact::new(&upstream.name, cause, self.pools.links()[id].known_alive_at());
        self.add_in_doubt(id, &mut impact);
        self.hold_or_close(&impact, &[]);
    }

    /// Holds the clients that the policy wants held and closes the rest. Returns its plan for the next dial.
    fn hold_or_close(&mut self, impact: &Impact, lanes: &[LaneId]) -> Option<DialPlan> {
        let reason = CloseReason::of(impact.reason());
        let (mut ids, mut offered, mut callers) = (Vec::new(), Vec::new(), Vec::new());
        for (id, exposure) in impact.exposures() {
            let has_publishes = exposure.unconfirmed + exposure.awaiting_confirm > 0;
            if has_publishes && self.clients[id].session().phase() == Phase::ClosedByClient {
                // Its close-ok would say that the broker has everything.
                self.close(id, &reason);
            }
            let session = self.clients[id].session();
            if session.info().is_caller {
                callers.push(id);
            } else if session.is_open()
                || session.membership().is_waiting()
                || self.clients.channels().have_work_left(session)
            {
                let exposure = if session.is_open() { exposure } else { Exposure::default() };
                ids.push(id);
                offered.push(Exposure { client: session.info().id, held: session.is_held(), ..exposure });
            }
        }
        let mut plan = if self.cx.stopping { None } else { self.ask_about_loss(impact, &ids, offered) };
        plan.iter_mut().for_each(|plan| plan.hold.sort_unstable());
        let (mut held, mut closed): (Vec<_>, Vec<_>) = ids.into_iter().partition(|&id| {
            let session = self.clients[id].session();
            session.is_recoverable()
                && plan.as_ref().is_some_and(|it| it.hold.binary_search(&session.info().id).is_ok())
        });
        let can_replay = |id: &mut ClientId| !impact.is_certain(*id) && self.clients[*id].session().is_recoverable();
        let in_doubt: Vec<_> = closed.extract_if(.., can_replay).collect();
        let is_planned = *impact.cause() == Cause::Drained;
        closed.extend(held.extract_if(.., |&mut id| {
            impact.is_certain(id)
                && !self.with_client(id, |it, env| setbacks::may_hold(it.session_mut(), is_planned, env))
        }));
        // They are closed before their lanes go, so that they hear of nothing else first.
        closed.iter().chain(&callers).for_each(|&id| self.with_client(id, |client, env| client.cut_off(&reason, env)));
        self.lose_lanes(lanes, impact.cause().protocol_error().is_some());
        callers.into_iter().for_each(|id| self.give_up(id, &reason));
        for id in closed {
            // Without a plan, nobody would tell a refused login from an outage, and end the dials for it.
            match plan {
                Some(_) => self.tell(id, &reason.reply),
                None => self.give_up(id, &reason),
            }
        }
        for id in in_doubt {
            self.with_client(id, |client, env| restore::replay_in_doubt(client, &reason.reply, env));
        }
        let plan = plan?;
        for id in held {
            self.with_client(id, |client, env| restore::hold(client, impact, plan.give_up_after, env));
        }
        Some(plan.dial)
    }

    /// Once for each login of the clients' own. There are several where a plugin has mapped them to one.
    fn ask_about_loss(&mut self, impact: &Impact, ids: &[ClientId], offered: Vec<Exposure>) -> Option<RecoveryPlan> {
        let mut by_login = BTreeMap::<_, Vec<_>>::new();
        for (&id, exposure) in ids.iter().zip(offered) {
            let info = self.clients[id].session().info();
            by_login.entry((&*info.user, &*info.vhost)).or_default().push(exposure);
        }
        let (upstream, cause) = (impact.upstream(), impact.cause());
        let plans = by_login.iter().filter_map(|(&(user, vhost), clients)| {
            self.cx.policy.link_lost(&Loss { upstream, user, vhost, cause, clients })
        });
        plans.fold(None, |joint, plan| Some(RecoveryPlan::joined(joint, plan)))
    }

    fn tell(&mut self, id: ClientId, reason: &Reply) {
        if self.clients[id].session().info().is_caller {
            return self.give_up(id, &CloseReason::of(reason.clone()));
        }
        self.with_client(id, |client, env| restore::tell(client, reason, env));
    }

    /// With `find_suspects`, the channels that may have caused the loss try again on their own.
    fn lose_lanes(&mut self, lanes: &[LaneId], find_suspects: bool) {
        for &id in lanes {
            let lane = &self.pools.links()[id];
            let is_suspect = find_suspects && (lane.pending().has_client_request() || self.has_publishes_in_flight(id));
            let was_attaching = find_suspects && lane.pending().attaching().is_some();
            match lane.channel() {
                Some(channel) => self.with_channel(channel, |channel, env| {
                    if is_suspect || was_attaching {
                        channel.add_pin(if was_attaching { Pin::Consume } else { Pin::Suspect }, env);
                    }
                    lane_loss::lose(channel, id, true, env);
                }),
                None => self.detach_lane(id),
            }
        }
    }

    /// Only `auth.admit_in_outage` lets a client into a pool that has no link.
    pub(super) fn hold_if_admitted_in_outage(&mut self, id: ClientId) {
        if let Some(pool) = self.pools.of(self.clients[id].session()).filter(|pool| pool.open_links() == 0) {
            let upstreams = pool.upstreams(&self.cx);
            self.strand(
                &[id],
                upstreams.first().map_or("", |it| &it.name),
                &Cause::Dropped("it does not answer".into()),
            );
        }
    }

    /// For clients that need a link when no broker answers.
    fn strand(&mut self, clients: &[ClientId], upstream: &str, cause: &Cause) {
        let mut impact = Impact::new(upstream, cause, self.cx.now);
        for &id in clients {
            if self.clients[id].is_in_handshake() {
                self.with_client(id, |client, env| client.refuse_login(&impact.login_refusal(), env));
            } else {
                impact.add(id);
            }
        }
        self.hold_or_close(&impact, &[]);
    }

    /// Counts a failed dial against a waiting client, and returns how many it has met. None if an
    /// existing link can serve it after all.
    fn fail_waiter(&mut self, pool: PoolId, id: ClientId, may_fall_back: bool) -> Option<usize> {
        let session = self.clients[id].session_mut();
        let is_served = may_fall_back && self.pools[pool].fall_back(session, self.pools.links(), &mut self.cx);
        (!is_served).then(|| session.membership_mut().note_failed_dial())
    }

    pub(super) fn upstream_unreachable(&mut self, id: LinkId, cause: &Cause) {
        dial::requeue_owner(&mut self.pools, id, &mut self.clients, &mut self.cx);
        let (upstream, now) = (self.pools.links()[id].upstream().clone(), self.cx.now);
        let attempt = self.pools.dialer_mut().note_failure(&upstream, now);
        if upstream.note_unreachable() && !self.cx.stopping {
            tracing::warn!(upstream = upstream.name, reason = %cause, "cannot reach the broker");
            let event = Event::new(Kind::Loss, &format!("cannot reach the broker: {cause}"));
            self.cx.record(event.at_upstream(&upstream.name));
        }
        let mut held = Vec::new();
        for pool in self.pools.ids() {
            let waiters = self.pools[pool].waiters_mut().prune(true, &mut self.clients);
            let upstreams = self.pools[pool].upstreams(&self.cx);
            if waiters.is_empty() || !upstreams.iter().any(|known| known.name == upstream.name) {
                continue;
            }
            self.cx.schedule(Task::Pool(pool));
            let (is_all_down, mut stranded) = (self.pools[pool].is_all_down(&self.cx), Vec::new());
            if is_all_down {
                self.pools[pool].backoff_mut().note_failure(now);
            }
            for id in waiters {
                match self.fail_waiter(pool, id, is_all_down) {
                    failed if self.clients[id].session().is_held() => {
                        held.push(Held { pool, id, is_served: failed.is_none() })
                    }
                    Some(failed) if is_all_down && failed >= upstreams.len() => stranded.push(id),
                    _ => {}
                }
            }
            self.strand(&stranded, &upstream.name, cause);
        }
        if let Some(after) = self.ask_about_dial(&held, &upstream.name, cause, attempt, false) {
            self.pools.dialer_mut().set_retry_at(&upstream, now + after);
        }
    }

    pub(super) fn login_refused(&mut self, id: LinkId, cause: &Cause) {
        let link = &self.pools.links()[id];
        let (Some(pool), role, upstream) = (link.pool(), link.role(), link.upstream().clone()) else { return };
        let has_made_room = dial::note_refusal(&mut self.pools, id, cause, &mut self.clients, &mut self.cx);
        let owner = dial::requeue_owner(&mut self.pools, id, &mut self.clients, &mut self.cx);
        let code = if let Cause::Closed(reply) = cause { Some(reply.code) } else { None };
        let secret = owner.and_then(|client| self.clients[client].session_mut().secret_mut());
        let tries_again = code == Some(code::ACCESS_REFUSED) && secret.is_some_and(Secret::try_other_password);
        if !tries_again && !has_made_room && role != Role::Spare {
            let refusal = match code {
                Some(code::ACCESS_REFUSED) => Refusal::Password,
                Some(code::NOT_ALLOWED) => Refusal::Final,
                _ => Refusal::ByOneUpstream,
            };
            self.refuse_waiters(pool, owner, &upstream.name, cause, refusal);
        }
    }

    /// For `owner`, or for all who wait for a shared link.
    fn refuse_waiters(
        &mut self,
        pool: PoolId,
        owner: Option<ClientId>,
        upstream: &str,
        cause: &Cause,
        refusal: Refusal,
    ) {
        let (is_final, now) = (refusal != Refusal::ByOneUpstream, self.cx.now);
        let attempt = self.pools[pool].backoff_mut().note_refusal(self.cx.now);
        let (tries, mut held, mut stranded) = (self.pools[pool].upstreams(&self.cx).len(), Vec::new(), Vec::new());
        for id in
            owner.map_or_else(|| self.pools[pool].waiters_mut().prune(false, &mut self.clients), |owner| vec![owner])
        {
            if refusal == Refusal::Password && self.with_client(id, Client::withdraw_login) {
                self.clients.renumber(id, self.cx.shared.next_id());
                self.with_client(id, Client::try_other_name);
                continue;
            }
            let session = self.clients[id].session_mut();
            if self.pools[pool].fall_back(session, self.pools.links(), &mut self.cx) {
                continue;
            }
            let waited = now - session.membership().waiting_since();
            let may_inherit_link =
                self.pools[pool].open_links() > 0 && session.is_open() && waited < LINK_RETURNS_WITHIN;
            match cause {
                _ if session.is_held() => held.push(Held { pool, id, is_served: false }),
                // `limit_wait_for_link` ends this wait.
                _ if refusal == Refusal::AtLimit && !self.cx.stopping => {
                    let deadline = session.membership().waiting_since().saturating_add(self.cx.limits().link_wait);
                    session.review_at(deadline, &mut self.cx);
                }

                _ if refusal == Refusal::Password && owner.is_some() && session.may_do_without_private_link(now) => {
                    session.do_without_private_link(&mut self.cx);
                }
                _ if refusal == Refusal::Password && owner.is_none() && may_inherit_link => {
                    session.membership_mut().note_locked_out(now);
                    self.pools[pool].backoff_mut().set_retry_at(now + LINK_RETURNS_WITHIN);
                }
                _ if !is_final && session.membership_mut().note_failed_dial() < tries => {}
                Cause::Closed(reply) if is_final || self.clients[id].is_in_handshake() => {
                    self.give_up(id, &CloseReason::of(reply.clone()));
                }
                _ => stranded.push(id),
            }
        }
        if owner.is_none() {
            // Those who have moved to another pool are about to wait again.
            self.pools[pool].waiters_mut().prune(false, &mut self.clients);
        }
        self.strand(&stranded, upstream, cause);
        if let Some(after) = self.ask_about_dial(&held, upstream, cause, attempt, true) {
            self.pools[pool].backoff_mut().set_retry_at(self.cx.now + after);
        }
    }

    /// Lets the policy decide about the held clients, and returns its wait before the next dial.
    fn ask_about_dial(
        &mut self,
        held: &[Held],
        upstream: &str,
        cause: &Cause,
        attempt: u32,
        of_one_login: bool,
    ) -> Option<Duration> {
        let &Held { pool, id: first, .. } = held.first()?;
        let upstreams = self.pools[pool].upstreams(&self.cx);
        let candidates = upstreams.iter().map(|upstream| upstream.name.as_str()).collect();
        let login_of = |id: ClientId| {
            let info = self.clients[id].session().info();
            (&*info.user, &*info.vhost)
        };
        let is_shared = of_one_login && held.iter().all(|it| login_of(it.id) == login_of(first));
        let (user, vhost) = is_shared.then(|| login_of(first)).unzip();
        let failure = DialFailure { upstream, candidates, user, vhost, cause, attempt, held: held.len() as u32 };
        match self.cx.policy.dial_failed(&failure) {
            DialVerdict::Pass => {}
            DialVerdict::Retry(plan) => {
                held.iter().for_each(|it| self.pools[it.pool].backoff_mut().prefer(plan.prefer.clone()));
                return Some(plan.after.max(LEAST_RETRY).min(self.cx.limits().max_hold));
            }
            DialVerdict::GiveUp => {
                for &Held { id, .. } in held.iter().filter(|it| !it.is_served) {
                    let reply = match (cause, self.clients[id].session().recovery()) {
                        (Cause::Closed(reply), _) => reply,
                        (_, Some(recovery)) => recovery.reason(),
                        (_, None) => continue,
                    };
                    self.give_up(id, &CloseReason::of(reply.clone()));
                }
            }
        }
        None
    }

    /// Bounds the wait of a client that is not held, at `limits.links` or while someone else probes all upstreams.
    pub(super) fn limit_wait_for_link(&mut self, id: ClientId) {
        let (session, now) = (self.clients[id].session(), self.cx.now);
        let pool = self.pools.of(session).filter(|_| session.membership().is_waiting() && !session.is_held());
        let Some((pool, upstreams)) = pool.map(|pool| (pool, pool.upstreams(&self.cx))) else { return };
        let timeout = self.cx.settings.pool.connect_timeout.saturating_mul(upstreams.len() as u32);
        let since = session.membership().waiting_since();
        // No broker is asked during a wait at the limit.
        let deadline = since.max(self.cx.shared.short_of_links_until()).saturating_add(timeout);
        let limit_deadline = since.saturating_add(self.cx.limits().link_wait);
        if now >= limit_deadline && self.cx.shared.is_short_of_links(self.cx.limits().links, now) {
            self.tell(id, &dial::link_limit_reply(&self.cx));
        } else if now >= deadline && pool.is_all_down(&self.cx) {
            self.strand(&[id], upstreams.first().map_or("", |upstream| &upstream.name), &Cause::timed_out());
        } else {
            let next = |deadline| if now < deadline { deadline } else { now + OVERDUE_POLL };
            session.review_at(next(deadline).min(next(limit_deadline)), &mut self.cx);
        }
    }
}
