//! What a worker knows of a vhost's move from one group to another. The host decides when each step is taken.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::frame::{Method, Publish, flag};
use crate::id::Time;
use crate::policy::{ClientInfo, Login};
use crate::rabbitmq::hazards::REPLY_TO;
pub use crate::rabbitmq::replies::is_queue_away;

/// A pause ends by itself after this long, whatever has become of the host.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const MOST_WATCHED: usize = 4096;

/// Where the clients of one vhost belong. It concerns only those whose login leads to one of `groups`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Steering {
    pub vhost: String,
    pub groups: [String; 2],
    /// For clients that have neither consumed nor declared a temporary queue, which includes all new ones.
    pub publishers: String,
    pub consumers: String,
    /// It applies to the clients that belong where the consumers do.
    pub pause: Pause,
    /// Open transactions and sole consumers get only a drain's time to finish.
    pub hurry: bool,
}

/// What a cutover has found of one client.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Passage {
    /// The channel that it stays for. The others go on meanwhile, since that one's work may need them.
    pub held_up_by: Option<u16>,
    /// Now and then no other may begin a transaction, or ones that overlap would keep the client for ever.
    pub bars_transactions: bool,
    /// Messages in the queues that would go with its link, at the last count.
    pub unread: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pause {
    #[default]
    Nothing,
    /// Publishes with a `reply_to`, so that the replies to earlier ones can arrive.
    Requests,
    Publishes,
}

/// A `Steering` as it holds on one worker.
pub(crate) struct Rule {
    steering: Steering,
    since: Time,
}

impl Rule {
    pub fn new(steering: Steering, now: Time) -> Self {
        Self { steering, since: now }
    }

    pub fn concerns(&self, vhost: &str, group: &str) -> bool {
        self.steering.vhost == vhost && self.steering.groups.iter().any(|it| it == group)
    }

    pub fn is_hurried(&self) -> bool {
        self.steering.hurry
    }

    pub fn age(&self, now: Time) -> Duration {
        now - self.since
    }

    pub fn group_for(&self, is_consumer: bool) -> &str {
        if is_consumer { &self.steering.consumers } else { &self.steering.publishers }
    }

    /// Until when a publish has to wait, if it does.
    pub fn pauses(&self, is_consumer: bool, is_request: impl FnOnce() -> bool, now: Time) -> Option<Time> {
        let is_paused = match self.steering.pause {
            Pause::Nothing => false,
            Pause::Requests => is_request(),
            Pause::Publishes => true,
        };
        let until = self.since + LONGEST_PAUSE;
        (is_paused && now < until && self.group_for(is_consumer) == self.steering.consumers).then_some(until)
    }
}

/// A login that the proxy can make calls under. It shows no password.
#[derive(Clone)]
pub struct Account {
    /// A client that has it, whose token may be newer. 0 if there is none now.
    pub(crate) client: u64,
    pub(crate) login: Arc<Login>,
}

impl Account {
    pub(crate) fn of(client: &ClientInfo) -> Option<Self> {
        Some(Self { client: client.id, login: client.login.clone()? })
    }

    pub fn user(&self) -> String {
        String::from_utf8_lossy(&self.login.user).into_owned()
    }

    pub fn group(&self) -> &str {
        &self.login.group
    }

    pub fn is_same(&self, other: &Self) -> bool {
        (&self.login.user, &self.login.password) == (&other.login.user, &other.login.password)
    }
}

/// What a client has done, which may be over before a survey sees it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    Exchange(Vec<u8>),
    /// Published to through the default exchange.
    Queue(Vec<u8>),
    /// With basic.get.
    PolledQueue(Vec<u8>),
    /// Empty if the broker names it.
    TemporaryQueue(Vec<u8>),
}

pub(crate) fn declares_temporary_queue(method: Method) -> bool {
    matches!(method, Method::QueueDeclare { queue, flags, .. } if flags & flag::PASSIVE == 0
        && (queue.is_empty() || flags & (flag::QUEUE_EXCLUSIVE | flag::QUEUE_AUTO_DELETE) != 0))
}

/// The latest declare, bind, delete or unbind of one thing.
pub struct Change {
    pub at: Time,
    pub request: Vec<u8>,
    pub account: Account,
    /// By this request or by one before it.
    pub was_removed: bool,
}

#[derive(Default)]
pub struct Notes {
    pub uses: BTreeMap<Use, Account>,
    /// By their `subject`.
    pub changes: BTreeMap<Vec<u8>, Change>,
}

pub fn is_removal(request: Method) -> bool {
    use Method::{ExchangeDelete, ExchangeUnbind, QueueDelete, QueueUnbind};
    matches!(request, QueueDelete { .. } | ExchangeDelete { .. } | QueueUnbind { .. } | ExchangeUnbind { .. })
}

/// The same for a request that makes something and for one that removes it.
pub fn subject(request: Method) -> Option<Vec<u8>> {
    let (ticket, flags) = (0, 0);
    let removal = match request {
        Method::QueueDeclare { queue, .. } | Method::QueueDelete { queue, .. } => {
            Method::QueueDelete { ticket, queue, flags }
        }
        Method::ExchangeDeclare { exchange, .. } | Method::ExchangeDelete { exchange, .. } => {
            Method::ExchangeDelete { ticket, exchange, flags }
        }
        Method::QueueBind { queue, exchange, routing_key, arguments, .. }
        | Method::QueueUnbind { queue, exchange, routing_key, arguments, .. } => {
            Method::QueueUnbind { ticket, queue, exchange, routing_key, arguments }
        }
        Method::ExchangeBind { destination, source, routing_key, arguments, .. }
        | Method::ExchangeUnbind { destination, source, routing_key, arguments, .. } => {
            Method::ExchangeUnbind { ticket, destination, source, routing_key, flags, arguments }
        }
        _ => return None,
    };
    Some(removal.to_vec())
}

/// Notes what one vhost's clients use and change.
pub(crate) struct Watch {
    vhost: String,
    /// The group that its cutover leaves. A plan to undo one has a watch of its own.
    from: String,
    notes: Notes,
}

impl Watch {
    pub fn new(vhost: &str, from: &str) -> Self {
        Self { vhost: vhost.into(), from: from.into(), notes: Notes::default() }
    }

    pub fn is_for(&self, vhost: &str, from: &str) -> bool {
        self.vhost == vhost && self.from == from
    }

    #[cold]
    pub fn note_publish(&mut self, client: &ClientInfo, Publish { exchange, routing_key, .. }: Publish) {
        if client.broker_vhost() != self.vhost {
        } else if !exchange.is_empty() {
            self.note(client, Use::Exchange(exchange.into()));
        } else if !routing_key.is_empty() && !routing_key.starts_with(REPLY_TO) && !routing_key.starts_with(b"amq.gen-")
        {
            self.note(client, Use::Queue(routing_key.into()));
        }
    }

    #[cold]
    pub fn note_request(&mut self, client: &ClientInfo, method: Method) {
        match method {
            Method::BasicConsume { queue, .. } if queue == REPLY_TO => {
                self.note(client, Use::TemporaryQueue(queue.into()))
            }
            Method::BasicGet { queue, .. } => self.note(client, Use::PolledQueue(queue.into())),
            Method::QueueDeclare { queue, .. } if declares_temporary_queue(method) => {
                self.note(client, Use::TemporaryQueue(queue.into()));
            }
            _ => {}
        }
    }

    /// For a request that the broker has granted.
    #[cold]
    pub fn note_change(&mut self, client: &ClientInfo, request: Method, at: Time) {
        let is_watched = client.broker_vhost() == self.vhost && !client.is_caller;
        let Some((account, subject)) = Account::of(client).filter(|_| is_watched).zip(subject(request)) else { return };
        let changes = &mut self.notes.changes;
        if changes.len() < MOST_WATCHED || changes.contains_key(&subject) {
            let was_removed = changes.get(&subject).is_some_and(|it| it.was_removed) || is_removal(request);
            changes.insert(subject, Change { at, request: request.to_vec(), account, was_removed });
        }
    }

    fn note(&mut self, client: &ClientInfo, what: Use) {
        if client.broker_vhost() == self.vhost
            && !client.is_caller
            && (self.notes.uses.len() < MOST_WATCHED
                || matches!(&what, Use::TemporaryQueue(_) if self.notes.uses.len() == MOST_WATCHED))
            && let Some(account) = Account::of(client)
        {
            self.notes.uses.entry(what).or_insert(account);
        }
    }

    pub fn finish(self) -> Notes {
        self.notes
    }
}

/// Which of a vhost's clients to look at.
#[derive(Clone)]
pub struct Query {
    pub vhost: String,
    pub from: String,
    pub to: String,
    /// The topology of a client that has declared nothing since then is left out.
    pub declared_since: Time,
    /// By their numbers.
    pub after: u64,
    pub limit: usize,
}

/// The field names are part of `--json` output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sides {
    pub old: u64,
    pub new: u64,
}

/// What a look at a vhost's clients has found.
#[derive(Default)]
pub struct Survey {
    pub at: Time,
    /// The last client looked at, if there are more.
    pub resume_after: Option<u64>,
    pub accounts: Vec<Account>,
    /// The declares and binds of what outlasts a connection, each with a login that has made it.
    pub topology: BTreeMap<Vec<u8>, Account>,
    /// The lasting queues that have consumers on the old group, and how many.
    pub consumed: BTreeMap<Vec<u8>, (u64, Account)>,
    pub streams: BTreeSet<Vec<u8>>,
    /// Exclusive and auto-delete queues, and direct reply-to.
    pub temporary: BTreeSet<Vec<u8>>,
    /// Those of them whose messages can be carried over, since they have a name, no owner and no consumer.
    pub unread: BTreeMap<Vec<u8>, Account>,
    pub counts: Counts,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub publishers: Sides,
    pub consumers: Sides,
    /// Clients that are on their way, or whose queues are not there yet.
    pub moving: u64,
    /// Those whose declares were too many to keep.
    pub unrecorded: u64,
    /// On the old group: clients whose publishes the broker may not have yet, clients that await a reply, and
    /// deliveries from temporary queues that await their acks.
    pub publishing: u64,
    pub awaiting_replies: u64,
    pub unacked_temporary: u64,
    /// Channels there with an open transaction, or with a job that no other consumer may overtake.
    pub held_up: u64,
    /// Messages in the queues that would go with their clients' links, and the clients for which they are still being counted.
    pub unread: u64,
    pub counting: u64,
    /// Deliveries from the old group that await their acks.
    pub unacked: u64,
}

impl Counts {
    pub fn add(&mut self, other: Self) {
        for (sides, more) in [(&mut self.publishers, other.publishers), (&mut self.consumers, other.consumers)] {
            *sides = Sides { old: sides.old + more.old, new: sides.new + more.new };
        }
        self.moving += other.moving;
        self.unrecorded += other.unrecorded;
        self.publishing += other.publishing;
        self.awaiting_replies += other.awaiting_replies;
        self.unacked_temporary += other.unacked_temporary;
        self.held_up += other.held_up;
        self.unread += other.unread;
        self.counting += other.counting;
        self.unacked += other.unacked;
    }
}

impl Survey {
    pub fn add_account(&mut self, account: &Account) {
        match self.accounts.iter_mut().find(|known| known.is_same(account)) {
            Some(known) if known.client == 0 => *known = account.clone(),
            Some(_) => {}
            None => self.accounts.push(account.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rule(publishers: &str, pause: Pause) -> Rule {
        let (vhost, groups) = ("shop".into(), ["blue".into(), "green".into()]);
        Rule::new(
            Steering { vhost, groups, publishers: publishers.into(), consumers: "blue".into(), pause, hurry: false },
            Time::ZERO,
        )
    }

    #[test]
    fn it_leaves_other_vhosts_and_groups_alone() {
        let rule = rule("green", Pause::Nothing);
        assert!(rule.concerns("shop", "green") && !rule.concerns("shop", "red") && !rule.concerns("mail", "blue"));
    }

    #[test]
    fn a_pause_spares_publishers_that_have_moved_and_ends_by_itself() {
        let waits = |rule: Rule, is_consumer, is_request, now| rule.pauses(is_consumer, || is_request, now).is_some();
        assert!(waits(rule("green", Pause::Publishes), true, false, Time::ZERO));
        assert!(!waits(rule("green", Pause::Publishes), false, false, Time::ZERO));
        assert!(waits(rule("blue", Pause::Requests), false, true, Time::ZERO));
        assert!(!waits(rule("blue", Pause::Requests), false, false, Time::ZERO));
        assert!(!waits(rule("blue", Pause::Publishes), true, true, LONGEST_PAUSE));
    }
}
