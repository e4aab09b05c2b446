//! What a vhost's clients have and use, gathered from all workers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use amqplug_core::Time;
use amqplug_core::cutover::{Account, Counts, Query, Survey, Use};
use amqplug_core::frame::Method;

use super::calls::{Calls, LoginId};
use crate::admin::proxy::Proxy;

/// Clients looked at in one visit to a worker, which serves no traffic meanwhile.
const PAGE: usize = 1000;
/// Of each kind of thing.
const MOST: usize = 100_000;

/// A worker that restarts is waited for, so that the new messages do not overtake its backlog.
const CONSUMER_GRACE: Duration = Duration::from_secs(10);

pub type Name = Vec<u8>;

/// What has been seen since the cutover began.
pub struct Inventory {
    query: Query,
    /// By worker.
    surveyed_at: Vec<Time>,
    declared: BTreeSet<Vec<u8>>,
    /// Declares and binds that the new group has yet to be sent.
    pending: Vec<(Vec<u8>, LoginId)>,
    queues: BTreeMap<Name, LoginId>,
    exchanges: BTreeMap<Name, LoginId>,
    polled: BTreeSet<Name>,
    streams: BTreeSet<Name>,
    temporary: BTreeSet<Name>,
    /// Some client declares them, and any client can reach them.
    seen_declared: BTreeSet<Name>,
    has_expiring: bool,
    /// When each last had a consumer of this proxy on the old group.
    read_at: BTreeMap<Name, Instant>,
    removals: Vec<(Vec<u8>, LoginId)>,
}

/// How things stand at one moment.
#[derive(Default)]
pub struct Clients {
    pub counts: Counts,
    /// On the old group, by queue.
    pub consumers: BTreeMap<Name, u64>,
    pub stream_readers: BTreeSet<Name>,
}

impl Inventory {
    pub fn new(vhost: &str, from: &str, to: &str, workers: usize) -> Self {
        let (vhost, from, to) = (vhost.into(), from.into(), to.into());
        let (declared, pending, queues, exchanges, polled, streams, temporary) = Default::default();
        Self {
            query: Query { vhost, from, to, declared_since: Time::ZERO, after: 0, limit: PAGE },
            surveyed_at: vec![Time::ZERO; workers],
            declared,
            pending,
            queues,
            exchanges,
            polled,
            streams,
            temporary,
            seen_declared: BTreeSet::new(),
            has_expiring: false,
            read_at: BTreeMap::new(),
            removals: Vec::new(),
        }
    }

    pub async fn survey(&mut self, proxy: &Proxy, calls: &mut Calls) -> Clients {
        let mut clients = Clients::default();
        for (index, worker) in proxy.workers.iter().enumerate() {
            let (mut after, declared_since) = (Some(0), self.surveyed_at[index]);
            while let Some(query) = after.map(|after| Query { after, declared_since, ..self.query.clone() }) {
                let is_first = query.after == 0;
                let Some(page) = worker.run(move |core| core.survey(&query)).await else { break };
                if is_first {
                    self.surveyed_at[index] = page.at;
                }
                after = page.resume_after;
                self.add(page, &mut clients, |account| calls.add(index, account));
            }
        }
        clients
    }

    fn add(&mut self, page: Survey, clients: &mut Clients, mut login: impl FnMut(Account) -> LoginId) {
        clients.counts.add(page.counts);
        page.accounts.into_iter().for_each(|account| _ = login(account));
        for (request, account) in page.topology {
            if self.declared.len() < MOST && self.declared.insert(request.clone()) {
                let login = login(account);
                if let Ok(Method::QueueDeclare { queue, arguments, .. }) = Method::parse(&request) {
                    self.add_queue(queue.into(), login);
                    self.has_expiring |= arguments.get("x-expires").is_some();
                    self.streams.extend((arguments.text("x-queue-type") == Some(b"stream")).then(|| queue.into()));
                }
                self.pending.push((request, login));
            }
        }
        for (queue, (count, account)) in page.consumed {
            *clients.consumers.entry(queue.clone()).or_default() += count;
            self.note_read(queue.clone());
            self.queues.insert(queue, login(account));
        }
        page.unread.into_iter().for_each(|(queue, account)| self.add_declared_queue(queue, login(account)));
        self.streams.extend(page.streams.iter().cloned());
        clients.stream_readers.extend(page.streams);
        page.temporary.into_iter().for_each(|queue| self.add_temporary(queue));
    }

    /// Takes what the workers have noted, and has them go on or stop.
    pub async fn watch(&mut self, proxy: &Proxy, calls: &mut Calls, goes_on: bool) {
        for (index, worker) in proxy.workers.iter().enumerate() {
            let vhost = self.query.vhost.clone();
            for (what, account) in worker.run(move |core| core.watch(&vhost, goes_on)).await.unwrap_or_default() {
                let is_old = account.group() == self.query.from;
                let login = calls.add(index, account);
                match what {
                    Use::Exchange(name) if self.exchanges.len() < MOST => drop(self.exchanges.insert(name, login)),
                    Use::Removal(request) if is_old => self.removals.push((request, login)),
                    Use::Exchange(_) | Use::Removal(_) => {}
                    Use::DeclaredQueue(name) => self.add_declared_queue(name, login),
                    Use::Queue(name) => self.add_queue(name, login),
                    Use::PolledQueue(name) => {
                        self.add_queue(name.clone(), login);
                        self.polled.extend(self.queues.contains_key(&name).then_some(name));
                    }
                    Use::TemporaryQueue(name) => self.add_temporary(name),
                }
            }
        }
    }

    pub fn add_queue(&mut self, name: Name, login: LoginId) {
        if self.queues.len() < MOST {
            self.queues.entry(name).or_insert(login);
        }
    }

    fn add_declared_queue(&mut self, name: Name, login: LoginId) {
        self.add_queue(name.clone(), login);
        self.seen_declared.extend(self.queues.contains_key(&name).then_some(name));
    }

    /// The old group does not have it. It is added again if a client uses it.
    pub fn forget_queue(&mut self, name: &[u8]) {
        self.queues.remove(name);
        self.seen_declared.remove(name);
        self.polled.remove(name);
        self.read_at.remove(name);
    }

    pub fn note_read(&mut self, name: Name) {
        if self.read_at.len() < MOST || self.read_at.contains_key(&name) {
            self.read_at.insert(name, Instant::now());
        }
    }

    /// The next survey finds all that the clients have declared, as if for the first time.
    pub fn declare_again(&mut self) {
        self.declared.clear();
        self.pending.clear();
        self.surveyed_at.fill(Time::ZERO);
    }

    /// What was removed may have been made again since, so everything is then declared once more.
    pub fn take_removals(&mut self) -> Vec<(Vec<u8>, LoginId)> {
        let mut removals = std::mem::take(&mut self.removals);
        let is_own = |queue: &[u8]| self.temporary.contains(queue) || queue.starts_with(b"amq.gen-");
        removals.retain(|(request, _)| Method::parse(request).is_ok_and(|it| !it.queue().is_some_and(is_own)));
        if !removals.is_empty() {
            self.declare_again();
        }
        removals
    }

    fn add_temporary(&mut self, name: Name) {
        if self.temporary.len() < MOST {
            self.temporary.insert(name);
        }
    }

    /// In an order in which they can be made: exchanges, queues, and then bindings.
    pub fn take_pending(&mut self) -> Vec<(Vec<u8>, LoginId)> {
        let is_bind = |request: &[u8]| {
            !matches!(Method::parse(request), Ok(Method::QueueDeclare { .. } | Method::ExchangeDeclare { .. }))
        };
        self.pending.sort_by_key(|(request, _)| is_bind(request));
        std::mem::take(&mut self.pending)
    }

    pub fn put_back(&mut self, requests: impl Iterator<Item = (Vec<u8>, LoginId)>) {
        self.pending.extend(requests);
    }

    pub fn declared(&self) -> impl Iterator<Item = Method<'_>> {
        self.declared.iter().filter_map(|request| Method::parse(request).ok())
    }

    /// Those that the proxy can count and empty.
    pub fn queues(&self) -> Vec<(Name, LoginId)> {
        let is_open = |name: &Name| !self.temporary.contains(name) || self.seen_declared.contains(name);
        let reachable = self.queues.iter().filter(|(name, _)| is_open(name) && !self.streams.contains(*name));
        reachable.map(|(name, login)| (name.clone(), *login)).collect()
    }

    pub fn exchanges(&self) -> &BTreeMap<Name, LoginId> {
        &self.exchanges
    }

    pub fn streams(&self) -> &BTreeSet<Name> {
        &self.streams
    }

    pub fn is_polled(&self, queue: &[u8]) -> bool {
        self.polled.contains(queue)
    }

    pub fn is_temporary(&self, queue: &[u8]) -> bool {
        self.temporary.contains(queue)
    }

    pub fn was_read_lately(&self, queue: &[u8]) -> bool {
        self.read_at.get(queue).is_some_and(|at| at.elapsed() < CONSUMER_GRACE)
    }

    pub fn was_seen_declared(&self, queue: &[u8]) -> bool {
        self.seen_declared.contains(queue)
    }

    /// Some queue cannot collect messages on the new group while its consumers are on the old one.
    pub fn needs_one_move(&self) -> bool {
        !self.temporary.is_empty() || self.has_expiring
    }
}

pub fn text(name: &[u8]) -> String {
    String::from_utf8_lossy(name).into_owned()
}
