//! The links of one login, and the clients that wait for them.

mod allot;
mod dial;
mod failure;
mod greeting;

use std::collections::VecDeque;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use foldhash::HashSet;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::journal::Name;
use super::{ClientId, Core, LinkId, Policy, PoolId, Time, Work};
use crate::frame::{Method, flag};

pub use dial::Health;
pub use greeting::Greeting;

/// When the set is full it starts again, at the price of one private declare for each shape.
const MOST_SHAPES: usize = 1024;
const LONGEST_SHAPE: usize = 2048;

/// Deliberately not `Debug`.
#[derive(Clone)]
pub struct Login {
    pub group: Arc<str>,
    /// None for the pool that only checks a password, before its client has named a vhost.
    pub vhost: Option<Vec<u8>>,
    pub user: Vec<u8>,
    pub password: Vec<u8>,
}

/// A salted digest of a login, compared in constant time.
#[derive(Clone, Copy, Eq)]
pub struct PoolKey([u8; 32]);

impl PoolKey {
    fn of(login: &Login, salt: u64) -> Self {
        let mut digest = Sha256::new_with_prefix(salt.to_le_bytes());
        for part in [login.group.as_bytes(), &login.user, &login.password].into_iter().chain(login.vhost.as_deref()) {
            digest.update((part.len() as u64).to_le_bytes());
            digest.update(part);
        }
        Self(digest.finalize().into())
    }
}

impl PartialEq for PoolKey {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl Hash for PoolKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

/// All of a declare but the name. A broker that has taken one will not close a link over the next.
#[derive(PartialEq, Eq, Hash)]
pub struct Shape(Vec<u8>);

impl Shape {
    pub fn of(mut method: Method) -> Option<Self> {
        match &mut method {
            Method::QueueDeclare { queue: name, flags, .. } | Method::ExchangeDeclare { exchange: name, flags, .. }
                if *flags & flag::PASSIVE == 0 =>
            {
                *name = &[];
                Some(Self(method.to_vec()))
            }
            _ => None,
        }
    }
}

pub struct Pool {
    key: PoolKey,
    pub login: Login,
    /// For a pool that checks a password, also the pools that use that password.
    pub clients: usize,
    /// The pool that checks this one's password.
    pub checker: Option<PoolId>,
    /// A checker's links, which wait for a vhost to open.
    pub authenticated: Vec<LinkId>,
    /// In any state.
    pub links: usize,
    pub open_links: usize,
    pub verified_until: Option<Time>,
    /// The most recently used last.
    pub idle: VecDeque<LinkId>,
    /// By class.
    pub shared: [Vec<LinkId>; 2],
    /// Clients that want a login checked, a shared link, or just a sign of the broker.
    waiting: VecDeque<ClientId>,
    waiting_for_private: VecDeque<ClientId>,
    /// A dial for `waiting` is under way.
    dialling: bool,
    wants_spare: bool,
    /// Refused dials in a row, and when held clients may try again.
    pub refusals: u32,
    pub retry_at: Time,
    /// Upstreams to try first and last.
    pub prefer: Option<String>,
    avoid: Option<String>,
    /// A dial has just failed, so any link with room is good enough.
    crowded_until: Time,
    /// The broker limits this user's channels, so opening one could end a shared link.
    pub cautious_until: Time,
    pub blocked_links: usize,
    pub alarm_reason: Name,
    pub awaiting_all_clear: Vec<ClientId>,
    shapes: HashSet<Shape>,
}

impl Pool {
    pub fn admits(&self, now: Time) -> bool {
        (self.open_links > 0 || self.login.vhost.is_none()) && self.verified_until.is_some_and(|until| now <= until)
    }

    pub fn has_met_channel_limit(&self) -> bool {
        self.cautious_until > Time::ZERO
    }

    pub fn has_tried(&self, shape: &Shape) -> bool {
        self.shapes.contains(shape)
    }

    pub fn note_tried(&mut self, shape: Shape) {
        if self.shapes.len() >= MOST_SHAPES {
            self.forget_shapes();
        }
        if shape.0.len() <= LONGEST_SHAPE {
            self.shapes.insert(shape);
        }
    }

    pub fn forget_shapes(&mut self) {
        self.shapes.clear();
    }
}

impl<P: Policy> Core<P> {
    pub(super) fn join_pool(&mut self, client: ClientId, login: Login) {
        let pool = self.enter_pool(login);
        if let Some(left) = self.census.clients[client].pool.replace(pool) {
            self.leave_pool(left);
        }
    }

    fn enter_pool(&mut self, login: Login) -> PoolId {
        let key = PoolKey::of(&login, self.salt);
        if let Some(&id) = self.pool_index.get(&key) {
            self.pools[id].clients += 1;
            return id;
        }
        let checker = login.vhost.is_some().then(|| self.enter_pool(Login { vhost: None, ..login.clone() }));
        let id = self.pools.insert(Pool {
            key,
            login,
            clients: 1,
            checker,
            authenticated: Vec::new(),
            links: 0,
            open_links: 0,
            verified_until: None,
            idle: VecDeque::new(),
            shared: Default::default(),
            waiting: VecDeque::new(),
            waiting_for_private: VecDeque::new(),
            dialling: false,
            wants_spare: false,
            refusals: 0,
            retry_at: Time::ZERO,
            prefer: None,
            avoid: None,
            crowded_until: Time::ZERO,
            cautious_until: Time::ZERO,
            blocked_links: 0,
            alarm_reason: Name::default(),
            awaiting_all_clear: Vec::new(),
            shapes: HashSet::default(),
        });
        self.pool_index.insert(key, id);
        id
    }

    pub(super) fn leave_pool(&mut self, id: PoolId) {
        self.pools[id].clients -= 1;
        self.work.push_back(Work::Pool(id));
    }

    /// Records what the broker has just said of the pool's login.
    pub(super) fn set_verified(&mut self, id: PoolId, accepted: bool) {
        let until = accepted.then(|| self.after(self.settings.auth.recheck_after));
        for id in [id].into_iter().chain(self.pools[id].checker) {
            self.pools[id].verified_until = until;
        }
    }

    #[inline]
    pub(super) fn pool_of(&self, client: ClientId) -> Option<&Pool> {
        self.census.clients[client].pool.map(|pool| &self.pools[pool])
    }
}
