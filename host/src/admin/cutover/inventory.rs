//! What a vhost's clients have and use, gathered from all workers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use amqplug_core::Time;
use amqplug_core::cutover::{Account, Change, Counts, Query, Survey, Use, is_removal};
use amqplug_core::frame::{Method, flag};

use super::calls::{Calls, LoginId};
use super::topology::{Topology, subjects_of};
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
    pub topology: Topology,
    queues: BTreeMap<Name, LoginId>,
    exchanges: BTreeMap<Name, LoginId>,
    polled: BTreeSet<Name>,
    streams: BTreeSet<Name>,
    temporary: BTreeSet<Name>,
    /// Temporary ones that any client can reach.
    shared: BTreeSet<Name>,
    has_expiring: bool,
    /// The subjects of the last watch's removals. Repeating one may have undone what a client had just made again.
    just_removed: BTreeSet<Vec<u8>>,
    /// When each last had a consumer of this proxy on the old group.
    read_at: BTreeMap<Name, Instant>,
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
        let (topology, queues, exchanges, polled, streams, temporary) = Default::default();
        Self {
            query: Query { vhost, from, to, declared_since: Time::ZERO, after: 0, limit: PAGE },
            surveyed_at: vec![Time::ZERO; workers],
            topology,
            queues,
            exchanges,
            polled,
            streams,
            temporary,
            shared: BTreeSet::new(),
            has_expiring: false,
            just_removed: BTreeSet::new(),
            read_at: BTreeMap::new(),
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
        page.topology.into_iter().for_each(|(request, account)| self.add_request(&request, login(account)));
        for (queue, (count, account)) in page.consumed {
            *clients.consumers.entry(queue.clone()).or_default() += count;
            self.note_read(queue.clone());
            self.queues.insert(queue, login(account));
        }
        page.unread.into_iter().for_each(|(queue, account)| self.add_shared_queue(queue, login(account)));
        self.streams.extend(page.streams.iter().cloned());
        clients.stream_readers.extend(page.streams);
        page.temporary.into_iter().for_each(|queue| self.add_temporary(queue));
    }

    fn add_request(&mut self, request: &[u8], login: LoginId) {
        if self.topology.add(request, login)
            && let Ok(Method::QueueDeclare { queue, arguments, .. }) = Method::parse(request)
        {
            self.add_queue(queue.into(), login);
            self.has_expiring |= arguments.get("x-expires").is_some();
            self.streams.extend((arguments.text("x-queue-type") == Some(b"stream")).then(|| queue.into()));
        }
    }

    /// Takes what the workers have noted, and has them go on or stop.
    pub async fn watch(&mut self, proxy: &Proxy, calls: &mut Calls, goes_on: bool) {
        let Query { vhost, from, .. } = self.query.clone();
        let all = proxy.on_each_worker(move |core| core.watch(&vhost, &from, goes_on)).await;
        let mut changes = Vec::new();
        for (worker, notes) in all.into_iter().enumerate() {
            for (what, account) in notes.uses {
                self.add_use(what, calls.add(worker, account));
            }
            for (subject, change) in notes.changes {
                changes.push((subject, calls.add(worker, change.account.clone()), change));
            }
        }
        changes.sort_by_key(|(.., change)| change.at);
        self.add_changes(changes);
    }

    fn add_use(&mut self, what: Use, login: LoginId) {
        match what {
            Use::Exchange(name) if self.exchanges.len() < MOST => drop(self.exchanges.insert(name, login)),
            Use::Exchange(_) => {}
            Use::Queue(name) => self.add_queue(name, login),
            Use::PolledQueue(name) => {
                self.add_queue(name.clone(), login);
                self.polled.extend(self.queues.contains_key(&name).then_some(name));
            }
            Use::TemporaryQueue(name) => self.add_temporary(name),
        }
    }

    /// In the order in which they were made. Only those on the old group are repeated, but any addition undoes a removal.
    fn add_changes(&mut self, changes: Vec<(Vec<u8>, LoginId, Change)>) {
        let mut removals = BTreeMap::new();
        for (subject, login, Change { request, account, was_removed, .. }) in changes {
            let Ok(mut method) = Method::parse(&request) else { continue };
            method.take_no_wait();
            let was_removed = removals.remove(&subject).is_some() || was_removed;
            let is_temporary = |queue: &[u8]| self.is_temporary(queue) || queue.starts_with(b"amq.gen-");
            let may_be_undone =
                !is_removal(method) && subjects_of(&request).iter().any(|it| self.just_removed.contains(it));
            match method {
                _ if account.group() != self.query.from && !may_be_undone => {}
                Method::QueueDeclare { queue, flags, .. } if is_temporary(queue) => {
                    if !queue.is_empty() && flags & flag::QUEUE_EXCLUSIVE == 0 {
                        self.add_shared_queue(queue.into(), login);
                    }
                }
                _ if method.queue().is_some_and(is_temporary) => {}
                _ if is_removal(method) => _ = removals.insert(subject, login),
                _ => {
                    self.add_request(&method.to_vec(), login);
                    if was_removed {
                        self.topology.note_remade(subject);
                    }
                }
            }
        }
        self.just_removed = removals.keys().cloned().collect();
        self.topology.remove(removals.into_iter().collect());
    }

    pub fn has_just_removed(&self) -> bool {
        !self.just_removed.is_empty()
    }

    /// One that an operator or an earlier report names, so that no login goes with it.
    pub fn add_named_queue(&mut self, name: &str) {
        self.add_queue(name.into(), LoginId::default());
    }

    fn add_queue(&mut self, name: Name, login: LoginId) {
        if self.queues.len() < MOST {
            self.queues.entry(name).or_insert(login);
        }
    }

    fn add_shared_queue(&mut self, name: Name, login: LoginId) {
        self.add_queue(name.clone(), login);
        self.shared.extend(self.queues.contains_key(&name).then_some(name));
    }

    /// The old group does not have it. It is added again if a client uses it.
    pub fn forget_queue(&mut self, name: &[u8]) {
        self.queues.remove(name);
        self.shared.remove(name);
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
        self.topology.clear();
        self.surveyed_at.fill(Time::ZERO);
    }

    fn add_temporary(&mut self, name: Name) {
        if self.temporary.len() < MOST {
            self.temporary.insert(name);
        }
    }

    /// Those that the proxy can count and empty.
    pub fn queues(&self) -> Vec<(Name, LoginId)> {
        let is_open = |name: &Name| !self.temporary.contains(name) || self.shared.contains(name);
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

    /// Some queue cannot collect messages on the new group while its consumers are on the old one.
    pub fn needs_one_move(&self) -> bool {
        !self.temporary.is_empty() || self.has_expiring
    }
}

pub fn text(name: &[u8]) -> String {
    String::from_utf8_lossy(name).into_owned()
}
