//! What a worker knows of a vhost's move from one group to another. The host decides when each step is taken.

mod account;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::id::Time;
pub use crate::rabbitmq::replies::is_queue_away;
pub use account::Account;
pub use watch::{Change, Notes, Use, is_removal, subject};
pub(crate) use watch::{Watch, declares_temporary_queue};

/// A pause ends by itself after this long, whatever has become of the host.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(10);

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

crate::lazy::impl_empty!(Passage);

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
