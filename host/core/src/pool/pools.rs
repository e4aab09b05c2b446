//! A worker's pools, and the life of their links: dialled, opened, idle, drained, closed.

use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use foldhash::HashMap;
use slotmap::SlotMap;

use super::dialer::{Dialer, IDLE_PROBE_GAP, POLL, URGENT_PROBE_GAP};
use super::login::{Login, PoolKey};
use super::login_pool::Pool;
use super::server_properties::ServerProperties;
use crate::close_reason::CloseReason;
use crate::context::Context;
use crate::frame::{Method, code};
use crate::id::{ClientId, Endpoint, LaneId, LinkId, PoolId, Task, Time};
use crate::link::{Link, LinkState, Links, Role};
use crate::policy::Cause;
use crate::rabbitmq::replies;
use crate::session::{Session, Sessions, Wait};
use crate::socket::Action;
use crate::upstream::Upstream;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dial {
    Started,
    /// The pool will be reviewed again.
    Later,
    Impossible(Cause),
}

/// What the end of a link means for those who depend on it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    Harmless,
    Lost(Cause),
    /// No broker answered the dial. That concerns every pool which uses the upstream.
    Unreachable,
    /// The broker is there and did not take the login. That concerns this pool alone.
    Refused,
}

pub struct Pools {
    pools: SlotMap<PoolId, Pool>,
    by_key: HashMap<PoolKey, PoolId>,
    salt: u64,
    links: Links,
    dialer: Dialer,
    server_properties: ServerProperties,
    blocked_links: usize,
}

impl Index<PoolId> for Pools {
    type Output = Pool;

    fn index(&self, id: PoolId) -> &Pool {
        &self.pools[id]
    }
}

impl IndexMut<PoolId> for Pools {
    fn index_mut(&mut self, id: PoolId) -> &mut Pool {
        &mut self.pools[id]
    }
}

impl Pools {
    pub fn new(salt: u64) -> Self {
        Self {
            pools: SlotMap::default(),
            by_key: HashMap::default(),
            salt,
            links: Links::default(),
            dialer: Dialer::default(),
            server_properties: ServerProperties::default(),
            blocked_links: 0,
        }
    }

    pub fn contains(&self, id: PoolId) -> bool {
        self.pools.contains_key(id)
    }

    pub fn ids(&self) -> Vec<PoolId> {
        self.pools.keys().collect()
    }

    #[inline]
    pub fn links(&self) -> &Links {
        &self.links
    }

    #[inline]
    pub fn links_mut(&mut self) -> &mut Links {
        &mut self.links
    }

    #[inline]
    pub fn with_links(&mut self, id: PoolId) -> (&mut Pool, &mut Links) {
        (&mut self.pools[id], &mut self.links)
    }

    pub fn of(&self, session: &Session) -> Option<&Pool> {
        session.membership().pool().map(|id| &self.pools[id])
    }

    pub fn of_link(&self, id: LinkId) -> Option<&Pool> {
        self.links[id].pool().map(|id| &self.pools[id])
    }

    pub fn dialer_mut(&mut self) -> &mut Dialer {
        &mut self.dialer
    }

    pub fn server_properties(&self) -> &ServerProperties {
        &self.server_properties
    }

    pub fn join(&mut self, login: Login, session: &mut Session, cx: &mut Context) {
        if let Some(left) = session.membership_mut().join(self.enter(login)) {
            self.leave(left, cx);
        }
    }

    fn enter(&mut self, login: Login) -> PoolId {
        let key = PoolKey::of(&login, self.salt);
        let id = self.by_key.get(&key).copied().unwrap_or_else(|| {
            let auth_pool = login.vhost.is_some().then(|| self.enter(Login { vhost: None, ..login.clone() }));
            let id = self.pools.insert_with_key(|id| Pool::new(id, key, login, auth_pool));
            self.by_key.insert(key, id);
            id
        });
        self.pools[id].add_client();
        id
    }

    pub fn leave(&mut self, id: PoolId, cx: &mut Context) {
        self.pools[id].remove_client();
        cx.schedule(Task::Pool(id));
    }

    /// Dials ahead of need, closes what a shutdown leaves unused, and forgets the pool once nothing uses it.
    pub fn tidy(&mut self, id: PoolId, sessions: &mut dyn Sessions, cx: &mut Context) {
        let pool = &mut self.pools[id];
        if pool.take_spare_link_request()
            && !cx.stopping
            && let Some(upstream) = self.dialer.healthiest(&pool.upstreams(cx), pool.backoff(), cx.now)
            && cx.shared.reserve_link(cx.limits().links)
        {
            let link = self.start_dial(upstream, false, cx);
            self.assign(link, id, Role::Awaited, sessions, cx);
        }
        if cx.stopping && !self.pools[id].has_clients() {
            let is_unused = |link: &Link| link.pool() == Some(id) && (link.role() == Role::Idle || link.is_dialling());
            self.links.select(is_unused).into_iter().for_each(|link| self.close_link(link, sessions, cx));
        }
        if self.pools[id].is_unused()
            && let Some(pool) = self.pools.remove(id)
        {
            self.by_key.remove(pool.key());
            pool.auth_pool().into_iter().for_each(|auth_pool| self.leave(auth_pool, cx));
            cx.timers.cancel(Task::Pool(id));
        }
    }

    /// Records what the broker has just said of the pool's password.
    fn set_verified(&mut self, id: PoolId, accepted: bool, cx: &Context) {
        let until = accepted.then(|| cx.after(cx.settings.auth.recheck_after));
        for id in [id].into_iter().chain(self.pools[id].auth_pool()) {
            self.pools[id].set_verified_until(until);
        }
    }

    /// The client is woken when its pool has an open link.
    pub fn wait_for_broker(&mut self, session: &mut Session, cx: &mut Context) {
        if let Some(pool) = session.membership().pool() {
            self.pools[pool].enqueue(Wait::Shared, session, cx);
        }
    }

    /// The client is woken when they are known, or when it is clear that they will not be.
    pub fn await_server_properties(&mut self, client: ClientId, cx: &mut Context) {
        if self.server_properties.wait(client) {
            let dial = self.dial_for_server_properties(true, cx);
            self.server_properties.wait_for(dial, cx);
        }
    }

    fn dial_for_server_properties(&mut self, even_if_down: bool, cx: &mut Context) -> Option<LinkId> {
        let upstream = self.dialer.most_promising(ServerProperties::sources(&cx.settings))?.clone();
        let may_dial = (even_if_down || !upstream.is_down()) && !cx.stopping;
        (may_dial && cx.shared.reserve_link(cx.limits().links)).then(|| self.start_dial(upstream, false, cx))
    }

    /// Dials for `owner`, or for all who wait for a shared link.
    pub fn dial(&mut self, id: PoolId, owner: Option<ClientId>, sessions: &mut dyn Sessions, cx: &mut Context) -> Dial {
        let pool = &self.pools[id];
        let is_urgent = match owner {
            Some(client) => !sessions.session(client).is_held(),
            None => pool.has_urgent_waiter(sessions),
        };
        if !is_urgent && cx.now < pool.backoff().retry_at() {
            return dial_later(id, pool.backoff().retry_at(), cx);
        }
        let (upstreams, role) = (pool.upstreams(cx), owner.map_or(Role::Awaited, Role::Private));
        if upstreams.is_empty() {
            return Dial::Impossible(Cause::Dropped("every upstream is out of rotation".into()));
        }
        if let Some(link) = self.take_half_open(id, owner.is_none(), &upstreams) {
            self.assign(link, id, role, sessions, cx);
            return Dial::Started;
        }
        let backoff = self.pools[id].backoff();
        let (upstream, is_probe) = match self.dialer.healthiest(&upstreams, backoff, cx.now) {
            Some(upstream) if owner.is_some() && self.dialer.is_busy(&upstream) => {
                return dial_later(id, cx.now + POLL, cx);
            }
            Some(upstream) => (upstream, false),
            None => match self.dialer.claim_probe(&upstreams, backoff, is_urgent, cx.now) {
                Ok(upstream) => (upstream, true),
                Err(due) => return dial_later(id, due, cx),
            },
        };
        if !self.make_room(sessions, cx) {
            if is_probe {
                upstream.end_probe();
            }
            return self.at_link_limit(id, cx);
        }
        let link = self.start_dial(upstream, is_probe, cx);
        self.assign(link, id, role, sessions, cx);
        if !is_probe {
            self.probe_in_background(id, IDLE_PROBE_GAP, sessions, cx);
        }
        Dial::Started
    }

    /// For those who still wait after a dial was impossible.
    pub fn retry_later(&self, id: PoolId, cx: &mut Context) {
        dial_later(id, self.pools[id].backoff().retry_at().max(cx.now + POLL), cx);
    }

    /// A link that was dialled to check the password or to learn the server's properties, if it suits.
    fn take_half_open(&mut self, id: PoolId, is_shared: bool, upstreams: &[Arc<Upstream>]) -> Option<LinkId> {
        let auth_pool = self.pools[id].auth_pool().filter(|_| is_shared);
        auth_pool.and_then(|auth_pool| self.pools[auth_pool].take_authenticated()).or_else(|| {
            self.server_properties.link().filter(|&link| {
                let link = &self.links[link];
                link.pool().is_none() && link.is_dialling() && is_among(link, upstreams)
            })
        })
    }

    /// Reserves a link, closing an unused one if that is what it takes.
    fn make_room(&mut self, sessions: &mut dyn Sessions, cx: &mut Context) -> bool {
        if cx.shared.reserve_link(cx.limits().links) {
            return true;
        }
        let is_unused = |link: &Link| (link.role() == Role::Idle && link.is_open()) || link.is_half_open();
        let Some((id, _)) = self.links.iter().find(|(_, link)| is_unused(link)) else { return false };
        self.close_link(id, sessions, cx);
        cx.shared.reserve_link(cx.limits().links)
    }

    fn at_link_limit(&self, id: PoolId, cx: &mut Context) -> Dial {
        if self.links.iter().any(|(_, link)| link.role() == Role::Retiring && link.is_open() && !link.is_blocked()) {
            return dial_later(id, cx.now + POLL, cx);
        }
        let most = cx.limits().links;
        let detail = format_args!("the proxy has {most} broker connections, the most that limits.links allows");
        Dial::Impossible(Cause::Closed(CloseReason::general(code::RESOURCE_ERROR, detail).reply))
    }

    /// Brings a failed upstream back into use without making anyone wait for it.
    fn probe_in_background(&mut self, id: PoolId, gap: Duration, sessions: &mut dyn Sessions, cx: &mut Context) {
        for upstream in self.pools[id].upstreams(cx) {
            if !(self.dialer.is_probe_due(&upstream, gap, cx.now) && upstream.try_start_probe()) {
                continue;
            }
            if cx.shared.reserve_link(cx.limits().links) {
                let link = self.start_dial(upstream, true, cx);
                self.assign(link, id, Role::Spare, sessions, cx);
            } else {
                upstream.end_probe();
            }
        }
    }

    /// The dial that clients wait for may hang on a silent upstream while another has come back.
    pub fn probe_other_upstreams(&mut self, id: PoolId, sessions: &mut dyn Sessions, cx: &mut Context) {
        if self.pools[id].upstreams(cx).len() > 1 && self.pools[id].is_all_down(cx) {
            self.probe_in_background(id, URGENT_PROBE_GAP, sessions, cx);
            dial_later(id, cx.now + POLL, cx);
        }
    }

    /// The caller has reserved the link, and claimed the probe if it is one.
    fn start_dial(&mut self, upstream: Arc<Upstream>, is_probe: bool, cx: &mut Context) -> LinkId {
        self.dialer.note_dial(&upstream);
        self.links.dial(upstream, is_probe, cx)
    }

    fn assign(&mut self, id: LinkId, pool: PoolId, role: Role, sessions: &mut dyn Sessions, cx: &mut Context) {
        self.pools[pool].add_link(role);
        let mut name = None;
        if let Role::Private(client) = role {
            name = sessions.session(client).link_name();
            sessions.session(client).membership_mut().take_private_link(id);
        }
        self.links[id].assign(pool, role, name, cx);
        self.resume_handshake(id, sessions, cx);
    }

    /// Takes a half-open link further, if it has a pool and the pool has what it waits for.
    fn resume_handshake(&mut self, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) {
        let link = &mut self.links[id];
        let Some(pool) = link.pool() else { return };
        let login = self.pools[pool].login();
        match (link.state(), &login.vhost) {
            (LinkState::AwaitingLogin, _) => {
                let secret = link.owner().and_then(|client| sessions.session(client).secret()?.password());
                link.send_login(&login.user, &login.password, secret, cx);
            }
            (LinkState::AwaitingVhost, Some(vhost)) => link.send_open(vhost, cx),
            (LinkState::AwaitingVhost, None) => {
                link.set_role(Role::Spare);
                self.pools[pool].keep_authenticated(id);
                self.set_verified(pool, true, cx);
                self.pools[pool].wake_waiters(sessions, cx);
            }
            _ => {}
        }
    }

    /// A method from the broker on a link that is dialling. False if it is out of place.
    pub fn handshake(&mut self, id: LinkId, method: Method, sessions: &mut dyn Sessions, cx: &mut Context) -> bool {
        let link = &mut self.links[id];
        match (link.state(), method) {
            (LinkState::AwaitingStart, Method::ConnectionStart { properties, mechanisms, .. }) => {
                link.started(mechanisms);
                self.dialer.note_answer(link.upstream());
                link.end_probe();
                self.server_properties.learn(properties, link.upstream(), cx);
            }
            (LinkState::AwaitingTune, Method::ConnectionTune { channel_max, frame_max, heartbeat }) => {
                link.tune(channel_max, frame_max, heartbeat, cx);
            }
            (LinkState::AwaitingOpenOk, Method::ConnectionOpenOk { .. }) => self.link_opened(id, sessions, cx),
            _ => return false,
        }
        self.resume_handshake(id, sessions, cx);
        true
    }

    /// Runs once for each dial, however it ends.
    fn dial_ended(&mut self, id: LinkId, outcome: &str, cx: &mut Context) {
        let link = &mut self.links[id];
        link.end_probe();
        self.dialer.note_dial_ended(link.upstream());
        cx.metrics().dials.with_label_values(&[outcome]).inc();
        if let Some(pool) = link.pool() {
            self.pools[pool].dial_ended(link.role());
            cx.schedule(Task::Pool(pool));
        }
    }

    fn link_opened(&mut self, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) {
        self.dial_ended(id, "opened", cx);
        let Some(pool) = self.links[id].pool() else { return };
        self.links[id].opened(cx);
        self.pools[pool].link_opened();
        if !self.links[id].uses_secret() {
            self.set_verified(pool, true, cx);
        }
        match self.links[id].owner() {
            Some(client) => {
                let session = sessions.session(client);
                cx.metrics().observe_wait("private_link", cx.now - session.membership().waiting_since());
                self.pools[pool].hand_over(id, session, &mut self.links, cx);
            }
            None => self.make_idle(id, sessions, cx),
        }
        self.pools[pool].wake_waiters(sessions, cx);
        self.drain_if_out_of_rotation(id, sessions, cx);
    }

    /// Puts the owner of a failed dial back at the head of the queue, and returns it.
    pub fn requeue_owner(&mut self, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) -> Option<ClientId> {
        let client = self.links.take_owner(id, sessions, cx)?;
        self.pools[self.links[id].pool()?].requeue(sessions.session(client));
        Some(client)
    }

    /// Learns what a refused login says of the pool's password.
    pub fn note_refusal(&mut self, id: LinkId, cause: &Cause, cx: &Context) {
        let link = &self.links[id];
        let Some(pool) = link.pool() else { return };
        self.pools[pool].backoff_mut().avoid(link.upstream());
        match cause {
            _ if link.uses_secret() => {}
            Cause::Closed(reply) if replies::is_connection_limit(reply) => self.set_verified(pool, true, cx),
            Cause::Closed(reply) if reply.code == code::ACCESS_REFUSED => self.set_verified(pool, false, cx),
            Cause::Closed(_) => self.pools[pool].set_verified_until(None),
            _ => {}
        }
    }

    /// For a link with no lanes and no owner.
    fn make_idle(&mut self, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) {
        let link = &mut self.links[id];
        let Some(pool) = link.pool().map(|pool| &mut self.pools[pool]) else { return };
        pool.unlist(id, link.role());
        link.set_role(Role::Idle);
        if link.is_dedicated() || link.is_draining() {
            return self.close_link(id, sessions, cx);
        }
        link.idle_for(cx.settings.pool.idle_timeout, cx);
        pool.add_idle(id);
        pool.wake_waiters(sessions, cx);
    }

    pub fn idle_timed_out(&mut self, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) {
        // The last link shows us a deleted user or a lost broker, and outlives a changed password.
        if self.of_link(id).is_some_and(|pool| pool.open_links() == 1 && pool.has_clients()) {
            self.links[id].idle_for(cx.settings.pool.idle_timeout.max(Duration::from_secs(1)), cx);
        } else {
            self.close_link(id, sessions, cx);
        }
    }

    /// Forgets a detached lane whose close handshake is complete, or whose link is gone.
    pub fn free_lane(&mut self, lane: LaneId, sessions: &mut dyn Sessions, cx: &mut Context) {
        let id = self.links[lane].link();
        let was_full = self.links.remove_lane(lane, cx);
        let link = &self.links[id];
        match (link.role(), link.pool()) {
            _ if !link.is_open() => {}
            (Role::Private(client), _) if was_full => sessions.session(client).wake(cx),
            (Role::Private(client), _) => cx.schedule(Task::Client(client)),
            (Role::Shared(_) | Role::Retiring, _) if link.lanes().used() == 0 => self.make_idle(id, sessions, cx),
            (Role::Shared(_), Some(pool)) if was_full => self.pools[pool].wake_waiters(sessions, cx),
            _ => {}
        }
    }

    /// Gives back a private link that its client no longer needs.
    pub fn review_private_link(
        &mut self,
        client: ClientId,
        is_replaying: bool,
        sessions: &mut dyn Sessions,
        cx: &mut Context,
    ) {
        let session = sessions.session(client);
        let (Some(id), Some(pool)) = (session.membership().private_link(), session.membership().pool()) else { return };
        let (link, has_left) = (&self.links[id], session.channels().is_empty() && !session.is_open());
        if link.is_dialling() && has_left {
            self.links.take_from(session, cx);
        } else if link.is_open() && link.is_dedicated() && has_left && link.lanes().used() == 0 {
            // The client's close-ok waits for this close, which is what deletes its exclusive queues.
            self.pools[pool].want_spare_link(link.name().is_none());
            self.close_link(id, sessions, cx);
            cx.schedule(Task::Pool(pool));
        } else if link.is_open() && !link.is_dedicated() && link.lanes().owned() == 0 && !is_replaying {
            let (is_empty, kept_channels_waiting) =
                (link.lanes().used() == 0, link.room(u16::MAX) == 0 || link.is_draining());
            self.links.take_from(session, cx);
            if is_empty {
                self.make_idle(id, sessions, cx);
            }
            if kept_channels_waiting {
                sessions.session(client).wake(cx);
            }
        }
    }

    /// The broker's connection.blocked. True if that holds up the pool's publishers.
    pub fn block(&mut self, id: LinkId, reason: &[u8], sessions: &mut dyn Sessions, cx: &mut Context) -> bool {
        let link = &mut self.links[id];
        let Some(pool) = link.pool().filter(|_| link.is_open() && !link.is_blocked()) else { return false };
        link.block();
        if self.blocked_links == 0 {
            let reason = String::from_utf8_lossy(reason);
            tracing::warn!(upstream = link.upstream().name, %reason, "the broker blocks publishers");
        }
        self.blocked_links += 1;
        cx.metrics().blocked_links.inc();
        match link.owner() {
            // Its client can keep us from reading the unblocked, so nobody else may wait for that.
            Some(client) => sessions.session(client).block(reason, cx),
            None => self.pools[pool].alarm_mut().link_blocked(reason),
        }
        link.owner().is_none()
    }

    pub fn unblock(&mut self, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) {
        let Some((pool, role)) = self.links[id].pool().zip(self.links[id].unblock()) else { return };
        self.blocked_links -= 1;
        cx.metrics().blocked_links.dec();
        let (clients, ends_alarm) = match role {
            Role::Private(client) => (Some(vec![client]), false),
            _ => (self.pools[pool].alarm_mut().link_unblocked(), true),
        };
        let Some(clients) = clients else { return };
        for client in clients {
            let Some(session) = sessions.find_session(client) else { continue };
            if ends_alarm {
                session.flow_mut().alarm_ended();
            }
            session.flow_mut().note_resumed(cx.now);
            self.links.unblock(session, cx);
            session.wake(cx);
        }
        self.pools[pool].wake_waiters(sessions, cx);
    }

    /// Channels leave a shared link by themselves. Any other falls quiet, closes and is recovered.
    pub fn drain_if_out_of_rotation(&mut self, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) {
        let link = &mut self.links[id];
        let Some(pool) = link.pool().map(|pool| &mut self.pools[pool]) else { return };
        if is_among(link, &pool.upstreams(cx)) || !link.start_drain() {
            return;
        }
        if link.role() == Role::Idle {
            return self.close_link(id, sessions, cx);
        }
        link.restart_drain_timeout(cx.now);
        cx.timers.arm(Task::Link(id), cx.now);
        pool.unlist(id, link.role());
        let channels = link.lanes().ids().into_iter().filter_map(|lane| self.links[lane].channel());
        channels.for_each(|channel| cx.schedule(Task::Channel(channel)));
    }

    /// Closes a link in good order. Closing it again does nothing.
    pub fn close_link(&mut self, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) {
        let link = &mut self.links[id];
        if link.is_dialling() {
            self.dial_ended(id, "abandoned", cx);
            self.withdraw(id, LinkState::Ended, sessions, cx);
            cx.actions.push_back(Action::Close(Endpoint::Link(id)));
            self.release_link(id, sessions, cx);
            self.links.remove(id, cx);
        } else if link.is_open() {
            link.send(0, &Method::ConnectionClose { code: code::SUCCESS, text: b"OK", class: 0, method: 0 }, cx);
            self.withdraw(id, LinkState::Closing, sessions, cx);
        }
    }

    fn withdraw(&mut self, id: LinkId, next: LinkState, sessions: &mut dyn Sessions, cx: &mut Context) {
        let link = &self.links[id];
        if let Some(pool) = link.pool().filter(|_| link.is_open()) {
            self.pools[pool].link_closed(id, link.role());
            self.unblock(id, sessions, cx);
        }
        self.links[id].withdraw(next, cx);
        self.links.release_stalled(id, sessions, cx);
    }

    /// Takes an ended link out of use. None for a second report of the same end.
    pub fn end_link(
        &mut self,
        id: LinkId,
        cause: &Cause,
        sessions: &mut dyn Sessions,
        cx: &mut Context,
    ) -> Option<Ending> {
        let before = self.links[id].state();
        if self.links[id].is_dialling() {
            let outcome = match cause {
                _ if self.links[id].is_half_open() => "abandoned",
                Cause::Closed(_) => "refused",
                _ => "failed",
            };
            self.dial_ended(id, outcome, cx);
        }
        self.withdraw(id, LinkState::Ended, sessions, cx);
        let link = &self.links[id];
        let in_use = link.lanes().owned() > 0 || link.owner().is_some_and(|client| sessions.session(client).is_open());
        Some(match before {
            LinkState::Ended => return None,
            LinkState::Open => Ending::Lost(cause.clone()),
            LinkState::Closing if link.is_draining() && in_use => Ending::Lost(Cause::Drained),
            LinkState::Closing | LinkState::AwaitingLogin | LinkState::AwaitingVhost => Ending::Harmless,
            LinkState::Connecting | LinkState::AwaitingStart => Ending::Unreachable,
            LinkState::AwaitingTune | LinkState::AwaitingOpenOk => Ending::Refused,
        })
    }

    /// Learns what the loss of a link says of its pool and its upstream.
    pub fn note_loss(&mut self, id: LinkId, cause: &Cause, was_private: bool, cx: &Context) {
        let link = &self.links[id];
        let Some(pool) = link.pool().map(|pool| &mut self.pools[pool]) else { return };
        let label = match cause {
            Cause::Closed(_) if cause.protocol_error().is_some() => "mistake",
            Cause::Closed(_) => "closed",
            Cause::Dropped(_) => "dropped",
            Cause::Silent => "silent",
            Cause::Drained => "drained",
        };
        cx.metrics().links_lost.with_label_values(&[label]).inc();
        let mut is_news = false;
        if let Some(reply) = cause.protocol_error() {
            if replies::is_channel_limit(reply) {
                pool.note_channel_limit(cx.now);
            }
            if !was_private {
                pool.declares_mut().clear();
                is_news = true;
            }
        } else if cause.may_be_restart() {
            pool.set_verified_until(None);
            // One outage ends many links, and is logged for the first.
            is_news = !link.upstream().down.swap(true, Relaxed);
        }
        if is_news && !cx.stopping {
            tracing::warn!(upstream = link.upstream().name, reason = %cause, "lost a link to the broker");
        }
    }

    /// After a silent restart, new links are open by the time that the last dead one is found. Returns
    /// when the oldest of the pool's links to that broker opened, if none has been with it since the lost
    /// one last heard from it.
    pub fn possible_restart_before(&self, lost: LinkId) -> Option<Time> {
        let (lost, mut oldest) = (&self.links[lost], Time::MAX);
        for (_, link) in self.links.iter().filter(|(_, link)| link.is_open() && link.pool() == lost.pool()) {
            if Arc::ptr_eq(link.upstream(), lost.upstream()) {
                oldest = oldest.min(link.dialled_at());
            }
            if oldest <= lost.heard_at() {
                return None;
            }
        }
        Some(oldest)
    }

    /// Parts an ended link that has no lanes from its owner and its pool.
    pub fn release_link(&mut self, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) {
        if let Some(client) = self.links.take_owner(id, sessions, cx) {
            sessions.session(client).wake(cx);
        }
        if let Some(is_wanted) = self.server_properties.link_ended(id) {
            let dial = if is_wanted { self.dial_for_server_properties(false, cx) } else { None };
            self.server_properties.wait_for(dial, cx);
        }
        if let Some(pool) = self.links[id].leave_pool() {
            self.pools[pool].remove_link(id);
            cx.schedule(Task::Pool(pool));
        }
    }
}

#[cfg(test)]
impl Pools {
    /// `clients` is how many sessions name the pool.
    pub fn check(&self, id: PoolId, clients: usize) {
        let pool = &self.pools[id];
        assert_eq!(self.by_key.get(pool.key()), Some(&id), "a pool cannot be found by its login");
        let dependants = self.pools.values().filter(|other| other.auth_pool() == Some(id)).count();
        pool.check(clients + dependants, &self.links);
        assert_eq!(self.blocked_links, self.links.select(Link::is_blocked).len(), "the count of blocked links is off");
    }

    pub fn leftovers(&self) -> usize {
        self.by_key.len() + self.blocked_links
    }
}

fn dial_later(pool: PoolId, at: Time, cx: &mut Context) -> Dial {
    cx.timers.arm(Task::Pool(pool), at);
    Dial::Later
}

fn is_among(link: &Link, upstreams: &[Arc<Upstream>]) -> bool {
    upstreams.iter().any(|upstream| Arc::ptr_eq(upstream, link.upstream()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::LinkClass;
    use crate::testing::{Fixture, ms, settings};

    #[test]
    fn the_end_of_a_link_is_reported_once_and_by_how_far_it_had_come() {
        let mut fixture = Fixture::with_links(0, settings());
        let (open, dialling, cause) = (fixture.open_link(), fixture.dial(), Cause::Silent);
        let Fixture { pools, session, cx, .. } = &mut fixture;
        let endings = [open, open, dialling].map(|link| pools.end_link(link, &cause, session, cx));
        assert_eq!(endings, [Some(Ending::Lost(Cause::Silent)), None, Some(Ending::Unreachable)]);
        assert_eq!((cx.shared.links.load(Relaxed), cx.metrics().links.get()), (0, 0));
    }

    #[test]
    fn at_the_limit_an_idle_link_makes_way_and_one_in_use_does_not() {
        let mut settings = settings();
        settings.limits.links = 1;
        let mut fixture = Fixture::with_links(0, settings);
        let (idle, used, id) = (fixture.open_link(), fixture.open_link(), fixture.pool());
        assert_eq!(fixture.links()[idle].state(), LinkState::Closing);
        let env = fixture.env();
        assert_eq!(env.pool.acquire_shared(LinkClass::Publishers, env.session, env.links, env.cx), Some(used));
        let dial = fixture.pools.dial(id, None, &mut fixture.session, &mut fixture.cx);
        assert!(matches!(dial, Dial::Impossible(Cause::Closed(reply)) if reply.text.contains("limits.links")));
    }

    #[test]
    fn the_last_idle_link_stays_while_the_pool_has_clients() {
        let mut fixture = Fixture::with_links(0, settings());
        let links = [fixture.open_link(), fixture.open_link()];
        links.into_iter().for_each(|link| fixture.pools.idle_timed_out(link, &mut fixture.session, &mut fixture.cx));
        assert_eq!(links.map(|link| fixture.links()[link].state()), [LinkState::Closing, LinkState::Open]);
        assert_eq!([60_000, 60_001].map(|now| fixture.pools[fixture.pool()].admits(ms(now))), [true, false]);
    }

    #[test]
    fn an_alarm_lasts_until_the_last_link_is_unblocked() {
        let mut fixture = Fixture::with_links(0, settings());
        let (links, id) = ([fixture.open_link(), fixture.open_link()], fixture.pool());
        let Fixture { pools, session, cx, .. } = &mut fixture;
        assert!(links.into_iter().all(|link| pools.block(link, b"memory", session, cx)));
        pools[id].alarm_mut().wait(session, cx);
        let still_blocked = links.map(|link| {
            pools.unblock(link, session, cx);
            session.flow().is_blocked()
        });
        assert_eq!(still_blocked, [true, false]);
    }
}
