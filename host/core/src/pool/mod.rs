//! Which links each login has, who waits for one, and when and where to dial.

mod alarm;
mod backoff;
mod declares;
pub mod dial;
mod dialer;
pub mod lifecycle;
mod link_list;
mod login;
mod login_pool;
mod server_properties;
mod waiters;

use std::ops::{Index, IndexMut};
use std::sync::Arc;

pub use declares::Signature;
use dialer::Dialer;
use foldhash::HashMap;
pub use login::{Login, PoolKey};
pub use login_pool::Pool;
use server_properties::ServerProperties;
use slotmap::SlotMap;

use crate::context::Context;
use crate::id::{ClientId, LinkId, PoolId, Task};
use crate::link::Links;
use crate::session::Session;
use crate::upstream::Upstream;

/// A worker's pools and their links. `dial` and `lifecycle` handle what happens to a link.
pub struct Pools {
    /// Boxed, because a slot map never shrinks.
    all: SlotMap<PoolId, Box<Pool>>,
    by_key: HashMap<PoolKey, PoolId>,
    salt: u64,
    links: Links,
    dialer: Dialer,
    server_properties: ServerProperties,
}

impl Index<PoolId> for Pools {
    type Output = Pool;

    fn index(&self, id: PoolId) -> &Pool {
        &self.all[id]
    }
}

impl IndexMut<PoolId> for Pools {
    fn index_mut(&mut self, id: PoolId) -> &mut Pool {
        &mut self.all[id]
    }
}

impl Pools {
    pub fn new(salt: u64) -> Self {
        Self {
            all: SlotMap::default(),
            by_key: HashMap::default(),
            salt,
            links: Links::default(),
            dialer: Dialer::default(),
            server_properties: ServerProperties::default(),
        }
    }

    pub fn contains(&self, id: PoolId) -> bool {
        self.all.contains_key(id)
    }

    pub fn ids(&self) -> Vec<PoolId> {
        self.all.keys().collect()
    }

    #[inline]
    pub fn links(&self) -> &Links {
        &self.links
    }

    #[inline]
    pub fn links_mut(&mut self) -> &mut Links {
        &mut self.links
    }

    #[inline(always)]
    pub fn with_links(&mut self, id: PoolId) -> (&mut Pool, &mut Links) {
        (&mut self.all[id], &mut self.links)
    }

    pub fn of(&self, session: &Session) -> Option<&Pool> {
        session.membership().pool().map(|id| &self[id])
    }

    pub fn of_link(&self, id: LinkId) -> Option<&Pool> {
        self.links[id].pool().map(|id| &self[id])
    }

    pub fn dialer_mut(&mut self) -> &mut Dialer {
        &mut self.dialer
    }

    pub fn server_properties(&self) -> &ServerProperties {
        &self.server_properties
    }

    pub fn join(&mut self, login: Login, session: &mut Session, cx: &mut Context) -> PoolId {
        let id = self.enter(login);
        self.part(session, cx);
        session.membership_mut().join(id);
        session.set_login(Some(self.all[id].login().clone()).filter(|login| login.vhost.is_some()));
        self.all[id].members_mut().insert(session.id());
        id
    }

    pub fn part(&mut self, session: &Session, cx: &mut Context) {
        if let Some(id) = session.membership().pool() {
            self.all[id].members_mut().remove(&session.id());
            self.leave(id, cx);
        }
    }

    fn enter(&mut self, login: Login) -> PoolId {
        let key = PoolKey::of(&login, self.salt);
        let id = self.by_key.get(&key).copied().unwrap_or_else(|| {
            let auth_pool = login.vhost.is_some().then(|| self.enter(Login { vhost: None, ..login.clone() }));
            let id = self.all.insert_with_key(|id| Box::new(Pool::new(id, key, login, auth_pool)));
            self.by_key.insert(key, id);
            id
        });
        self.all[id].add_client();
        id
    }

    fn leave(&mut self, id: PoolId, cx: &mut Context) {
        self.all[id].remove_client();
        cx.schedule(Task::Pool(id));
    }

    /// Records what the broker has just said of the pool's password, and of its access to the vhost.
    fn set_verified(&mut self, id: PoolId, accepted: bool, cx: &Context) {
        for id in [id].into_iter().chain(self.all[id].auth_pool()) {
            self.all[id].set_verified(accepted, cx);
        }
    }

    /// By `auth.admit_in_outage`: a dial has failed at every upstream, and one of them accepted the login lately.
    pub fn admits_in_outage(&self, session: &Session, cx: &Context) -> bool {
        let Some(pool) = self.of(session).filter(|_| !cx.settings.auth.admit_in_outage.is_zero()) else { return false };
        pool.upstreams(cx).iter().all(|upstream| upstream.is_down() && self.dialer.has_failed(upstream))
            && pool.was_accepted_lately(cx)
            && pool.auth_pool().is_none_or(|auth_pool| self.all[auth_pool].was_accepted_lately(cx))
    }

    /// The client is woken when its pool has an open link.
    pub fn wait_for_broker(&mut self, session: &mut Session, cx: &mut Context) {
        if let Some(pool) = session.membership().pool() {
            self.all[pool].enqueue(waiters::Queue::Broker, session, cx);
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

    /// The caller has reserved the link, and claimed the probe if it is one.
    fn start_dial(&mut self, upstream: Arc<Upstream>, is_probe: bool, cx: &mut Context) -> LinkId {
        self.dialer.note_dial(&upstream);
        self.links.dial(upstream, is_probe, cx)
    }

    /// Runs once for each dial, however it ends.
    fn dial_ended(&mut self, id: LinkId, outcome: &str, cx: &mut Context) {
        let link = &mut self.links[id];
        link.end_probe();
        self.dialer.note_dial_ended(link.upstream());
        cx.metrics().dials.with_label_values(&[outcome]).inc();
        if let Some(pool) = link.pool() {
            self.all[pool].dial_ended(link.role());
            cx.schedule(Task::Pool(pool));
        }
    }
}

#[cfg(test)]
impl Pools {
    /// `clients_of` counts the sessions that name a pool.
    pub fn check(&self, has_deferred_tasks: bool, clients_of: impl Fn(PoolId) -> usize) {
        for (id, pool) in &self.all {
            assert!(has_deferred_tasks || !pool.is_unused(), "a pool outlives its use");
            assert_eq!(self.by_key.get(pool.key()), Some(&id), "a pool cannot be found by its login");
            let dependants = self.all.values().filter(|other| other.auth_pool() == Some(id)).count();
            pool.check(clients_of(id) + dependants, &self.links);
        }
    }

    pub fn recount(&self) -> usize {
        self.all.values().map(|pool| pool.recount()).sum()
    }

    pub fn leftovers(&self) -> usize {
        self.by_key.len()
    }
}
