//! Chooses how to free a dead consumer's messages without destroying any.

use amqplug_sdk::ClientId;
use amqplug_sdk::views::{self, Consumer, ConsumerQuery};

use crate::settings::Action;

/// Keeps the search for transient queues within a call's deadline.
const MAX_PAGES: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Remediation {
    Cancel,
    CloseChannel,
    CloseConnection,
    /// Only log, for this reason.
    Log(&'static str),
}

impl Remediation {
    /// An action that the operator chose is obeyed. Otherwise nothing is done that deletes a queue.
    pub fn choose(consumer: &Consumer, action: Option<Action>, transient: &mut TransientQueues) -> Self {
        let remediation = match action {
            Some(Action::Log) => return Self::Log("the action is log"),
            Some(Action::CloseConnection) => Self::CloseConnection,
            // A basic.cancel would wait behind all that the client has not read.
            _ if consumer.not_reading => Self::CloseConnection,
            _ if consumer.transactional || !consumer.cancel_notify => Self::CloseChannel,
            _ => Self::Cancel,
        };
        if action.is_some() {
            remediation
        } else if consumer.stream {
            Self::Log("a stream has nothing to requeue")
        } else if consumer.auto_delete || consumer.exclusive {
            Self::Log("its queue is auto-delete or exclusive")
        } else if remediation != Self::Cancel && transient.would_be_deleted(consumer, remediation) {
            Self::Log("closing could delete another queue that its client consumes")
        } else {
            remediation
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Cancel => "cancel",
            Self::CloseChannel => "close_channel",
            Self::CloseConnection => "close_connection",
            Self::Log(_) => "log",
        }
    }
}

/// The queues that would go with a consumer's channel or connection. Listed at first use.
#[derive(Default)]
pub struct TransientQueues {
    /// Each one's client, and its channel if the queue goes with that alone.
    owners: Vec<(ClientId, Option<u16>)>,
    pages_read: usize,
    cursor: u64,
    complete: bool,
}

impl TransientQueues {
    fn would_be_deleted(&mut self, dead: &Consumer, remediation: Remediation) -> bool {
        while !self.complete && self.pages_read < MAX_PAGES {
            self.read_page();
        }
        let ends = |channel| remediation == Remediation::CloseConnection || channel == Some(dead.handle.channel);
        !self.complete || self.owners.iter().any(|&(client, channel)| client == dead.handle.client && ends(channel))
    }

    fn read_page(&mut self) {
        let page = views::list_consumers(ConsumerQuery { after: self.cursor, ..ConsumerQuery::default() });
        for consumer in &page {
            self.cursor = consumer.id;
            if consumer.auto_delete || consumer.exclusive {
                self.owners.push((consumer.handle.client, consumer.auto_delete.then_some(consumer.handle.channel)));
            }
        }
        self.pages_read += 1;
        self.complete = page.len() < views::PAGE as usize;
    }
}
