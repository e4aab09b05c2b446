//! What a vhost's clients have and use, gathered from all workers.

use std::collections::{BTreeMap, BTreeSet};

use amqplug_core::Time;
use amqplug_core::cutover::{Account, Counts, Query, Survey, Use};
use amqplug_core::frame::Method;

use super::calls::{Calls, LoginId};
use crate::admin::proxy::Proxy;

/// Clients looked at in one visit to a worker, which serves no traffic meanwhile.
const PAGE: usize = 1000;
/// Of each kind of thing.
const MOST: usize = 100_000;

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
                    self.streams.extend((arguments.text("x-queue-type") == Some(b"stream")).then(|| queue.into()));
                }
                self.pending.push((request, login));
            }
        }
        for (queue, (count, account)) in page.consumed {
            *clients.consumers.entry(queue.clone()).or_default() += count;
            self.queues.insert(queue, login(account));
        }
        self.streams.extend(page.streams.iter().cloned());
        clients.stream_readers.extend(page.streams);
        page.temporary.into_iter().for_each(|queue| self.add_temporary(queue));
    }

    /// Takes what the workers have noted, and has them go on or stop.
    pub async fn watch(&mut self, proxy: &Proxy, calls: &mut Calls, goes_on: bool) {
        for (index, worker) in proxy.workers.iter().enumerate() {
            let vhost = self.query.vhost.clone();
            for (what, account) in worker.run(move |core| core.watch(&vhost, goes_on)).await.unwrap_or_default() {
                let login = calls.add(index, account);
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
        }
    }

    pub fn add_queue(&mut self, name: Name, login: LoginId) {
        if self.queues.len() < MOST {
            self.queues.entry(name).or_insert(login);
        }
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

    /// Those that outlast their clients and can be emptied.
    pub fn queues(&self) -> Vec<(Name, LoginId)> {
        let lasting =
            self.queues.iter().filter(|(name, _)| !self.temporary.contains(*name) && !self.streams.contains(*name));
        lasting.map(|(name, login)| (name.clone(), *login)).collect()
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

    pub fn has_temporary(&self) -> bool {
        !self.temporary.is_empty()
    }
}

pub fn text(name: &[u8]) -> String {
    String::from_utf8_lossy(name).into_owned()
}
