//! The links of one login. It hands them out, and queues the clients for which there is none yet.

use std::collections::BTreeSet;

use super::link_list::LinkList;
use super::waiters::{Queue, Waiters};
use crate::charge::{StateCharge, allocation};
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
    login: Arc<Login>,
    /// The pool that checks this one's password.
    auth_pool: Option<PoolId>,
    /// For an auth pool, also the pools that use its password.
    clients: usize,
    members: BTreeSet<ClientId>,
    /// In any state.
    links: BTreeSet<LinkId>,
    open_links: usize,
    verified_until: Option<Time>,
    /// An auth pool's links, which wait for a vhost to open.
    authenticated: LinkList,
    idle: LinkList,
    /// By class, without those in `full`.
    shared: [LinkList; 2],
    full: BTreeSet<LinkId>,
    waiters: Waiters,
    /// For those who wait for a shared link.
    is_dialling: bool,
    wants_spare_link: bool,
    channel_limited_until: Time,
    backoff: Backoff,
    alarm: Alarm,
    declares: AcceptedDeclares,
    _charge: StateCharge,
}

impl Pool {
    pub(super) fn new(id: PoolId, key: PoolKey, login: Login, auth_pool: Option<PoolId>) -> Self {
        Self {
            _charge: StateCharge::of(Self::weight(&login)),
            id,
            key,
            login: Arc::new(login),
            auth_pool,
            clients: 0,
            members: BTreeSet::new(),
            links: BTreeSet::new(),
            open_links: 0,
            verified_until: None,
            authenticated: LinkList::default(),
            idle: LinkList::default(),
            shared: Default::default(),
            full: BTreeSet::new(),
            waiters: Waiters::new(id),
            is_dialling: false,
            wants_spare_link: false,
            channel_limited_until: Time::ZERO,
            backoff: Backoff::default(),
            alarm: Alarm::default(),
            declares: AcceptedDeclares::default(),
        }
    }

    fn weight(login: &Login) -> usize {
        // With the first nodes of its trees, and its places in tables.
        size_of::<Self>() + 1536 + allocation(login.user.len()) + allocation(login.password.len())
    }

    pub fn members(&self) -> &BTreeSet<ClientId> {
        &self.members
    }

    pub(super) fn members_mut(&mut self) -> &mut BTreeSet<ClientId> {
        &mut self.members
    }

    pub(super) fn links(&self) -> impl Iterator<Item = LinkId> {
        self.links.iter().copied()
    }

    pub fn waiters_mut(&mut self) -> &mut Waiters {
        &mut self.waiters
    }

    pub(super) fn key(&self) -> &PoolKey {
        &self.key
    }

    pub fn login(&self) -> &Arc<Login> {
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
        self.idle.newest_first().next_back()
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
        self.clients == 0 && self.links.is_empty()
    }

    pub fn open_links(&self) -> usize {
        self.open_links
    }

    pub fn is_dialling(&self) -> bool {
        self.is_dialling
    }

    pub(super) fn add_link(&mut self, id: LinkId, role: Role) {
        self.links.insert(id);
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
        self.links.remove(&id);
        self.authenticated.remove(id);
    }

    /// An auth pool's dial has done its job. The link is kept for the login to go on with.
    pub(super) fn keep_authenticated(&mut self, id: LinkId) {
        self.is_dialling = false;
        self.authenticated.push(id, None);
    }

    pub(super) fn take_authenticated(&mut self) -> Option<LinkId> {
        let newest = self.authenticated.newest_first().next();
        newest.inspect(|&id| self.remove_link(id))
    }

    /// So that no newcomer finds the link.
    pub(super) fn unlist(&mut self, id: LinkId, role: Role) {
        match role {
            Role::Idle => _ = self.idle.remove(id),
            Role::Shared(class) => _ = self.shared[class as usize].remove(id) || self.full.remove(&id),
            _ => {}
        }
    }

    pub(super) fn add_idle(&mut self, id: LinkId, name: Option<&[u8]>) {
        self.idle.push(id, name);
    }

    /// A lane of a shared link has closed.
    pub(super) fn note_room(&mut self, id: LinkId, class: LinkClass) {
        if self.full.remove(&id) {
            self.shared[class as usize].push(id, None);
        }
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
        self.shared[class as usize].newest_first().filter(move |&id| has_room(&links[id]))
    }

    fn best_shared(&self, class: LinkClass, links: &Links, cx: &Context) -> Option<LinkId> {
        let healthy = self.with_room(class, links, cx).find(|&id| links[id].is_healthy(cx.now));
        healthy.or_else(|| self.best_idle(None, links, cx.now)).or_else(|| {
            let least_used = self.with_room(class, links, cx).min_by_key(|&id| links[id].lanes().used());
            least_used.filter(|_| !self.may_add_link(class, links, cx))
        })
    }

    fn may_add_link(&self, class: LinkClass, links: &Links, cx: &Context) -> bool {
        !self.backoff.has_just_failed(cx.now) && self.with_room(class, links, cx).nth(MOST_SATURATED - 1).is_none()
    }

    /// Whether a publisher on a saturated link could do better.
    pub fn offers_healthy_link(&self, links: &Links, cx: &Context) -> bool {
        self.may_add_link(LinkClass::Publishers, links, cx)
            || self.with_room(LinkClass::Publishers, links, cx).any(|id| links[id].is_healthy(cx.now))
    }

    /// A link keeps the name that it was dialled with, so it is reused under that name if possible.
    fn best_idle(&self, name: Option<&[u8]>, links: &Links, now: Time) -> Option<LinkId> {
        let is_usable = |&id: &LinkId| self.is_usable(&links[id], now);
        if self.backoff.is_failing(now) {
            self.idle.newest_first().find(is_usable)
        } else {
            self.idle.named(name).find(is_usable)
        }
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
            self.enqueue(Queue::Room(class), session, cx);
            return None;
        };
        if links[id].role() == Role::Idle {
            self.unlist(id, Role::Idle);
            links[id].set_role(Role::Shared(class));
            self.shared[class as usize].push(id, None);
        }
        if links[id].room(cx.settings.pool.max_channels) == 1 {
            self.shared[class as usize].remove(id);
            self.full.insert(id);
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

            0 if link.lanes().iter().any(|lane| !links[lane].is_open()) => Ok(None),
            0 => Err(errors::too_many_broker_channels(link.channel_max())),
        }
    }

    /// Returns the client's private link if that is open.
    fn request_private(&mut self, session: &mut Session, links: &mut Links, cx: &mut Context) -> Option<LinkId> {
        let membership = session.membership();
        if membership.private_link().is_none() && !membership.waits_for(Wait::Private) {
            let is_first = self.waiters.is_empty(Queue::Private);
            if !(is_first && self.claim_idle(session, links, cx)) {
                self.enqueue(Queue::Private, session, cx);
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
            self.shared[LinkClass::Publishers as usize].push(id, None);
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

    pub(super) fn enqueue(&mut self, queue: Queue, session: &mut Session, cx: &mut Context) {
        if !session.membership().waits_for(queue.wait()) {
            session.membership_mut().start_waiting(queue.wait(), cx.now);
            session.review_at(cx.after(cx.settings.pool.connect_timeout), cx);
            cx.schedule(Task::Pool(self.id));
            self.waiters.push(queue, session);
        }
    }

    /// Lets those who wait for a sign of the broker try again. The pool's review wakes those who want room on a link.
    pub(super) fn wake_waiters(&mut self, sessions: &mut dyn Sessions, cx: &mut Context) {
        while self.waiters.wake_first(Queue::Broker, sessions, cx) {}
        cx.schedule(Task::Pool(self.id));
    }

    /// One at a time, since waking all for each new link would cost the square of their number. False if none can be served.
    pub fn wake_one_for_room(&mut self, links: &Links, sessions: &mut dyn Sessions, cx: &mut Context) -> bool {
        [LinkClass::Publishers, LinkClass::Consumers].into_iter().any(|class| {
            !self.waiters.is_empty(Queue::Room(class))
                && self.best_shared(class, links, cx).is_some()
                && self.waiters.wake_first(Queue::Room(class), sessions, cx)
        })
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
        self.waiters.contains(wait, client)
    }

    pub(super) fn recount(&self) -> usize {
        Self::weight(&self.login) + self.declares.recount()
    }

    pub(super) fn check(&self, clients: usize, links: &Links) {
        let own: Vec<_> = links.iter().map(|(_, link)| link).filter(|link| link.pool() == Some(self.id)).collect();
        let count = |wanted: &dyn Fn(&Link) -> bool| own.iter().filter(|link| wanted(link)).count();
        let counted = (clients, own.len(), count(&Link::is_open));
        assert_eq!((self.clients, self.links.len(), self.open_links), counted, "a pool's counts are off");
        let [publishers, consumers] = &self.shared;
        for (list, role) in [
            (&self.idle, Role::Idle),
            (publishers, Role::Shared(LinkClass::Publishers)),
            (consumers, Role::Shared(LinkClass::Consumers)),
        ] {
            let full = self.full.iter().copied().filter(|&id| links[id].role() == role);
            let list: Vec<_> = list.newest_first().chain(full).collect();
            let belongs = |link: &Link| link.role() == role && link.is_open() && !link.is_draining();
            assert!(list.iter().all(|&id| belongs(&links[id])), "a link is listed as {role:?} and is not");
            assert_eq!(list.len(), count(&belongs), "a link that is {role:?} is not listed once");
        }
        assert!(self.full.iter().all(|&id| matches!(links[id].role(), Role::Shared(_))), "a full link is not shared");
        let dials = count(&|link| link.role() == Role::Awaited && link.is_dialling());
        assert!(!self.is_dialling || dials > 0, "a pool waits for a dial that has ended");
        assert!(!self.alarm.is_on() || count(&Link::is_blocked) > 0, "an alarm outlives its blocked links");
    }
}
