//! The links of one login. It hands them out, and queues the clients for which there is none yet.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::alarm::Alarm;
use super::backoff::Backoff;
use super::declares::AcceptedDeclares;
use super::login::{Login, PoolKey};
use crate::close_reason::Checked;
use crate::context::Context;
use crate::id::{ClientId, LaneId, LinkId, PoolId, Task, Time};
use crate::link::{Link, Links, Owner, Role};
use crate::rabbitmq::errors;
use crate::rabbitmq::token::Claims;
use crate::session::{LinkClass, Phase, Secret, Session, Sessions, Wait};
use crate::upstream::Upstream;

/// Past this many saturated links the broker is the bottleneck, and another link helps nobody.
const MOST_SATURATED: usize = 4;
/// How long new channels are kept off shared links after the pool met the broker's channel limit.
const CHANNEL_LIMIT_PAUSE: Duration = Duration::from_secs(300);

pub struct Pool {
    id: PoolId,
    key: PoolKey,
    login: Login,
    /// The pool that checks this one's password.
    auth_pool: Option<PoolId>,
    /// For an auth pool, also the pools that use its password.
    clients: usize,
    /// In any state.
    links: usize,
    open_links: usize,
    verified_until: Option<Time>,
    /// An auth pool's links, which wait for a vhost to open.
    authenticated: Vec<LinkId>,
    /// The most recently used last.
    idle: VecDeque<LinkId>,
    /// By class.
    shared: [Vec<LinkId>; 2],
    /// By what they wait for. A client that has stopped waiting is dropped when it is met.
    waiting: [VecDeque<ClientId>; 2],
    /// For those who wait for a shared link.
    is_dialling: bool,
    wants_spare_link: bool,
    channel_limited_until: Time,
    backoff: Backoff,
    alarm: Alarm,
    declares: AcceptedDeclares,
}

impl Pool {
    pub(super) fn new(id: PoolId, key: PoolKey, login: Login, auth_pool: Option<PoolId>) -> Self {
        Self {
            id,
            key,
            login,
            auth_pool,
            clients: 0,
            links: 0,
            open_links: 0,
            verified_until: None,
            authenticated: Vec::new(),
            idle: VecDeque::new(),
            shared: Default::default(),
            waiting: Default::default(),
            is_dialling: false,
            wants_spare_link: false,
            channel_limited_until: Time::ZERO,
            backoff: Backoff::default(),
            alarm: Alarm::default(),
            declares: AcceptedDeclares::default(),
        }
    }

    pub(super) fn key(&self) -> &PoolKey {
        &self.key
    }

    pub fn login(&self) -> &Login {
        &self.login
    }

    pub(super) fn auth_pool(&self) -> Option<PoolId> {
        self.auth_pool
    }

    pub fn backoff(&self) -> &Backoff {
        &self.backoff
    }

    pub fn backoff_mut(&mut self) -> &mut Backoff {
        &mut self.backoff
    }

    #[inline]
    pub fn alarm(&self) -> &Alarm {
        &self.alarm
    }

    pub fn alarm_mut(&mut self) -> &mut Alarm {
        &mut self.alarm
    }

    pub fn declares(&self) -> &AcceptedDeclares {
        &self.declares
    }

    pub fn declares_mut(&mut self) -> &mut AcceptedDeclares {
        &mut self.declares
    }

    /// The upstreams that it may dial.
    pub fn upstreams(&self, cx: &Context) -> Vec<Arc<Upstream>> {
        cx.settings.in_rotation(&self.login.group)
    }

    pub fn is_all_down(&self, cx: &Context) -> bool {
        self.upstreams(cx).iter().all(|upstream| upstream.is_down())
    }

    /// Whether a client with this login gets in without asking the broker.
    pub fn admits(&self, now: Time) -> bool {
        (self.open_links > 0 || self.login.vhost.is_none()) && self.verified_until.is_some_and(|until| now <= until)
    }

    /// The broker has just accepted or refused its login. A token that has run out gets in only by asking each time.
    pub fn set_verified(&mut self, accepted: bool, cx: &Context) {
        let until = cx.after(cx.settings.auth.recheck_after).min(self.expires_at(cx).max(cx.now));
        self.verified_until = accepted.then_some(until);
        cx.shared.accepted_logins.learn("", PoolKey::of(&self.login, cx.shared.login_salt), accepted.then_some(cx.now));
    }

    /// The next client has to ask the broker.
    pub fn doubt_login(&mut self) {
        self.verified_until = None;
    }

    pub(super) fn was_accepted_lately(&self, cx: &Context) -> bool {
        let accepted_at = cx.shared.accepted_logins.get("", PoolKey::of(&self.login, cx.shared.login_salt));
        accepted_at.is_some_and(|at| cx.now <= at.saturating_add(cx.settings.auth.admit_in_outage))
            && cx.now < self.expires_at(cx)
    }

    fn expires_at(&self, cx: &Context) -> Time {
        Claims::of(&self.login.password)
            // What cannot be read is an ordinary password once a broker has taken it only under a name.
            .filter(|claims| !claims.user.is_empty() || self.login.user.is_empty())
            .and_then(|claims| claims.expires_at)
            .map_or(Time::MAX, |at| at.saturating_sub(cx.epoch))
    }

    /// A link that nobody uses, to give up for a dial that the broker has no room for.
    pub(super) fn link_to_spare(&self) -> Option<LinkId> {
        self.idle.front().copied()
    }

    pub fn note_channel_limit(&mut self, now: Time) {
        self.channel_limited_until = now + CHANNEL_LIMIT_PAUSE;
    }

    /// The broker has lately closed a link over this user's channels, so opening one could end another.
    pub fn is_channel_limited(&self, now: Time) -> bool {
        self.channel_limited_until > now
    }

    pub fn has_met_channel_limit(&self) -> bool {
        self.channel_limited_until > Time::ZERO
    }

    pub(super) fn add_client(&mut self) {
        self.clients += 1;
    }

    pub(super) fn remove_client(&mut self) {
        self.clients -= 1;
    }

    pub(super) fn has_clients(&self) -> bool {
        self.clients > 0
    }

    pub(super) fn is_unused(&self) -> bool {
        self.clients == 0 && self.links == 0
    }

    pub fn open_links(&self) -> usize {
        self.open_links
    }

    pub fn is_dialling(&self) -> bool {
        self.is_dialling
    }

    pub(super) fn add_link(&mut self, role: Role) {
        self.links += 1;
        self.is_dialling |= role == Role::Awaited;
    }

    pub(super) fn dial_ended(&mut self, role: Role) {
        self.is_dialling &= role != Role::Awaited;
    }

    pub(super) fn link_opened(&mut self) {
        self.open_links += 1;
        self.backoff.note_success();
    }

    pub(super) fn link_closed(&mut self, id: LinkId, role: Role) {
        self.open_links -= 1;
        self.unlist(id, role);
    }

    pub(super) fn remove_link(&mut self, id: LinkId) {
        self.links -= 1;
        self.authenticated.retain(|&other| other != id);
    }

    /// An auth pool's dial has done its job. The link is kept for the login to go on with.
    pub(super) fn keep_authenticated(&mut self, id: LinkId) {
        self.is_dialling = false;
        self.authenticated.push(id);
    }

    pub(super) fn take_authenticated(&mut self) -> Option<LinkId> {
        self.authenticated.pop().inspect(|_| self.links -= 1)
    }

    /// So that no newcomer finds the link.
    pub(super) fn unlist(&mut self, id: LinkId, role: Role) {
        match role {
            Role::Idle => drop(self.idle.iter().rposition(|&other| other == id).map(|at| self.idle.remove(at))),
            Role::Shared(class) => self.shared[class as usize].retain(|&other| other != id),
            _ => {}
        }
    }

    pub(super) fn add_idle(&mut self, id: LinkId) {
        self.idle.push_back(id);
    }

    /// A link that cannot be reused is being closed, and `wanted` if another should be dialled for it.
    pub(super) fn want_spare_link(&mut self, wanted: bool) {
        self.wants_spare_link = wanted;
    }

    pub(super) fn take_spare_link_request(&mut self) -> bool {
        std::mem::take(&mut self.wants_spare_link) && self.idle.is_empty() && !self.is_dialling
    }

    /// A link to an upstream that has just failed is probably dead too, so a dial comes first.
    fn is_usable(&self, link: &Link, now: Time) -> bool {
        !link.is_blocked() && (!link.upstream().is_down() || self.backoff.has_just_failed(now))
    }

    fn with_room(&self, class: LinkClass, links: &Links, cx: &Context) -> impl Iterator<Item = LinkId> {
        let has_room = |link: &Link| link.room(cx.settings.pool.max_channels) > 0 && self.is_usable(link, cx.now);
        self.shared[class as usize].iter().rev().copied().filter(move |&id| has_room(&links[id]))
    }

    fn best_shared(&self, class: LinkClass, links: &Links, cx: &Context) -> Option<LinkId> {
        let healthy = self.with_room(class, links, cx).find(|&id| links[id].is_healthy(cx.now));
        healthy.or_else(|| self.best_idle(None, links, cx.now)).or_else(|| {
            let least_used = self.with_room(class, links, cx).min_by_key(|&id| links[id].lanes().used());
            least_used.filter(|_| !self.may_add_link(class, links, cx))
        })
    }

    fn may_add_link(&self, class: LinkClass, links: &Links, cx: &Context) -> bool {
        !self.backoff.has_just_failed(cx.now) && self.with_room(class, links, cx).count() < MOST_SATURATED
    }

    /// Whether a publisher on a saturated link could do better.
    pub fn offers_healthy_link(&self, links: &Links, cx: &Context) -> bool {
        self.may_add_link(LinkClass::Publishers, links, cx)
            || self.with_room(LinkClass::Publishers, links, cx).any(|id| links[id].is_healthy(cx.now))
    }

    /// A link keeps the name that it was dialled with, so it is reused under that name if possible.
    fn best_idle(&self, name: Option<&[u8]>, links: &Links, now: Time) -> Option<LinkId> {
        let any_name = self.backoff.is_failing(now);
        let suits = |link: &Link| self.is_usable(link, now) && (any_name || link.name() == name);
        self.idle.iter().rev().copied().find(|&id| suits(&links[id]))
    }

    /// A shared link with room for a lane. With None, the client is woken when there is one.
    pub fn acquire_shared(
        &mut self,
        class: LinkClass,
        session: &mut Session,
        links: &mut Links,
        cx: &mut Context,
    ) -> Option<LinkId> {
        let Some(id) = self.best_shared(class, links, cx) else {
            session.membership_mut().want(class);
            self.enqueue(Wait::Shared, session, cx);
            return None;
        };
        if links[id].role() == Role::Idle {
            self.unlist(id, Role::Idle);
            links[id].set_role(Role::Shared(class));
            self.shared[class as usize].push(id);
        }
        Some(id)
    }

    /// The client's private link, with room for a lane. With None, it is woken when there is one.
    pub fn acquire_private(
        &mut self,
        session: &mut Session,
        links: &mut Links,
        cx: &mut Context,
    ) -> Checked<Option<LinkId>> {
        let Some(id) = self.request_private(session, links, cx) else { return Ok(None) };
        let link = &links[id];
        match link.room(u16::MAX) {
            1.. => Ok(Some(id)),
            0 if link.lanes().ids().into_iter().any(|lane| !links[lane].is_open()) => Ok(None),
            0 => Err(errors::too_many_broker_channels(link.channel_max())),
        }
    }

    /// Returns the client's private link if that is open.
    fn request_private(&mut self, session: &mut Session, links: &mut Links, cx: &mut Context) -> Option<LinkId> {
        let membership = session.membership();
        if membership.private_link().is_none() && !membership.waits_for(Wait::Private) {
            let is_first = self.waiting[Wait::Private as usize].is_empty();
            if !(is_first && self.claim_idle(session, links, cx)) {
                self.enqueue(Wait::Private, session, cx);
            }
        }
        session.membership().private_link().filter(|&id| links[id].is_open() && !links[id].is_draining())
    }

    /// Makes an idle link the client's private one, if there is one that suits.
    pub fn claim_idle(&mut self, session: &mut Session, links: &mut Links, cx: &mut Context) -> bool {
        let Some(id) = self.best_idle(session.link_name().as_deref(), links, cx.now) else { return false };
        self.unlist(id, Role::Idle);
        links[id].set_role(Role::Private(session.id()));
        self.hand_over(id, session, links, cx);
        true
    }

    /// For a client that has come to need a private link for long. One that it took for a moment lacks
    /// its name, so that is shared from now on, and its channels move.
    pub fn share_unnamed_link(&mut self, session: &mut Session, links: &mut Links, cx: &mut Context) {
        let Some(id) = session.membership().private_link() else { return };
        let link = &links[id];
        let is_harmless = |lane: LaneId| {
            !links[lane].pending().may_have_provoked_error() && !matches!(links[lane].owner(), Some(Owner::Replay(_)))
        };
        let is_plain = link.is_open() && !link.is_dedicated() && !link.is_draining() && !link.is_blocked();
        let may_dial = !self.backoff.is_failing(cx.now) && !session.is_held() && !session.is_pinned();
        if is_plain
            && may_dial
            && link.name().is_none()
            && session.link_name().is_some()
            && link.lanes().owned() > 0
            && link.lanes().ids().into_iter().all(is_harmless)
        {
            links.take_from(session, cx);
            links[id].set_role(Role::Shared(LinkClass::Publishers));
            self.shared[LinkClass::Publishers as usize].push(id);
            session.wake(cx);
        }
    }

    /// The client's private link is open.
    pub(super) fn hand_over(&mut self, id: LinkId, session: &mut Session, links: &mut Links, cx: &mut Context) {
        session.membership_mut().take_private_link(id);
        session.secret_mut().into_iter().for_each(Secret::dial_succeeded);
        self.send_secret(session, links, cx);
        session.wake(cx);
    }

    /// Passes on the client's connection.update-secret, once it has a private link.
    pub fn send_secret(&mut self, session: &mut Session, links: &mut Links, cx: &mut Context) {
        if session.is_open()
            && session.secret().is_some_and(Secret::is_due)
            && let Some(id) = self.request_private(session, links, cx)
            && let Some(request) = session.secret_mut().and_then(Secret::take_request)
        {
            links[id].dedicate();
            links[id].send(0, &request, cx);
        }
    }

    pub fn enqueue(&mut self, wait: Wait, session: &mut Session, cx: &mut Context) {
        if !session.membership().waits_for(wait) {
            session.membership_mut().start_waiting(wait, cx.now);
            session.review_at(cx.after(cx.settings.pool.connect_timeout), cx);
            cx.schedule(Task::Pool(self.id));
            self.waiting[wait as usize].push_back(session.id());
        }
    }

    /// Puts the owner of a failed dial back at the head of the queue.
    pub(super) fn requeue(&mut self, session: &mut Session) {
        session.membership_mut().wait_again();
        self.waiting[Wait::Private as usize].push_front(session.id());
    }

    /// Drops those at the head of the queue who wait no longer, and returns the first who does.
    pub fn skip_to_waiter(&mut self, wait: Wait, sessions: &mut dyn Sessions) -> Option<ClientId> {
        let queue = &mut self.waiting[wait as usize];
        while queue.pop_front_if(|&mut client| waiter(client, wait, sessions).is_none()).is_some() {}
        queue.front().copied()
    }

    pub fn dequeue(&mut self, wait: Wait, client: ClientId) {
        self.waiting[wait as usize].pop_front_if(|first| *first == client);
    }

    /// Drops those who wait no longer, and returns the rest, those who want a shared link first.
    pub fn prune_waiters(&mut self, private_too: bool, sessions: &mut dyn Sessions) -> Vec<ClientId> {
        for wait in [Wait::Shared, Wait::Private] {
            self.waiting[wait as usize].retain(|&client| waiter(client, wait, sessions).is_some());
        }
        let [shared, private] = &self.waiting;
        let private = private.iter().filter(|&&id| private_too && waiter(id, Wait::Shared, sessions).is_none());
        shared.iter().chain(private).copied().collect()
    }

    /// One that is neither held nor locked out cannot wait out a backoff.
    pub(super) fn has_urgent_waiter(&self, sessions: &mut dyn Sessions, now: Time) -> bool {
        let mut waiting = self.waiting[Wait::Shared as usize].iter();
        waiting.any(|&client| {
            sessions.find_session(client).is_some_and(|it| !it.is_held() && !it.membership().is_locked_out(now))
        })
    }

    /// Lets those who wait for a shared link try again, ahead of those who want a private one.
    pub(super) fn wake_waiters(&mut self, sessions: &mut dyn Sessions, cx: &mut Context) {
        for client in std::mem::take(&mut self.waiting[Wait::Shared as usize]) {
            let Some(session) = waiter(client, Wait::Shared, sessions) else { continue };
            session.membership_mut().stop_waiting(Wait::Shared);
            let what = if session.phase() == Phase::Handshake { "login" } else { "shared_link" };
            cx.metrics().observe_wait(what, cx.now - session.membership().waiting_since());
            session.wake(cx);
        }
        cx.schedule(Task::Pool(self.id));
    }

    /// After a failed dial, wakes the client if an existing link can serve it after all.
    pub fn fall_back(&self, session: &mut Session, links: &Links, cx: &mut Context) -> bool {
        let membership = session.membership();
        let has_shared = match session.phase() {
            Phase::Handshake => self.admits(cx.now),
            _ => self.best_shared(membership.wanted_class(), links, cx).is_some(),
        };
        let is_served = (!membership.waits_for(Wait::Shared) || has_shared)
            && (!membership.waits_for(Wait::Private) || self.best_idle(None, links, cx.now).is_some());
        if is_served {
            session.membership_mut().stop_waiting(Wait::Shared);
            session.wake(cx);
            cx.schedule(Task::Pool(self.id));
        }
        is_served
    }
}

#[cfg(test)]
impl Pool {
    pub fn is_queued(&self, wait: Wait, client: ClientId) -> bool {
        self.waiting[wait as usize].contains(&client)
    }

    pub(super) fn check(&self, clients: usize, links: &Links) {
        let own: Vec<_> = links.iter().map(|(_, link)| link).filter(|link| link.pool() == Some(self.id)).collect();
        let count = |wanted: &dyn Fn(&Link) -> bool| own.iter().filter(|link| wanted(link)).count();
        let counted = (clients, own.len(), count(&Link::is_open));
        assert_eq!((self.clients, self.links, self.open_links), counted, "a pool's counts are off");
        assert!(!self.is_unused(), "a pool outlives its use");
        let [publishers, consumers] = &self.shared;
        for (list, role) in [
            (&Vec::from(self.idle.clone()), Role::Idle),
            (publishers, Role::Shared(LinkClass::Publishers)),
            (consumers, Role::Shared(LinkClass::Consumers)),
        ] {
            let belongs = |link: &Link| link.role() == role && link.is_open() && !link.is_draining();
            assert!(list.iter().all(|&id| belongs(&links[id])), "a link is listed as {role:?} and is not");
            assert_eq!(list.len(), count(&belongs), "a link that is {role:?} is not listed once");
        }
        let dials = count(&|link| link.role() == Role::Awaited && link.is_dialling());
        assert!(!self.is_dialling || dials > 0, "a pool waits for a dial that has ended");
        assert!(!self.alarm.is_on() || count(&Link::is_blocked) > 0, "an alarm outlives its blocked links");
    }
}

/// None if the client has gone, or waits no longer.
fn waiter(client: ClientId, wait: Wait, sessions: &mut dyn Sessions) -> Option<&mut Session> {
    sessions.find_session(client).filter(|session| session.membership().waits_for(wait))
}
