//! Chooses how to free a dead consumer's messages without destroying any.

use amqplug_sdk::ClientId;
use amqplug_sdk::views::{self, Consumer, ConsumerQuery, Holder};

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
    pub fn choose(
        holder: &Holder,
        action: Option<Action>,
        prefers_cancel: bool,
        transient: &mut TransientQueues,
    ) -> Self {
        let consumer = &holder.consumer;
        let wanted = action.or(prefers_cancel.then_some(Action::Cancel));
        let remediation = match wanted {
            Some(Action::Log) => return Self::Log("the action is log"),
            Some(Action::CloseConnection) => Self::CloseConnection,
            // Anything else would wait behind all that the client has not read.
            _ if consumer.not_reading => Self::CloseConnection,
            Some(Action::Cancel) if holder.consuming && consumer.cancel_notify && !consumer.transactional => {
                Self::Cancel
            }
            // At a close libraries drop their copies, which many do not at basic.cancel.
            _ => Self::CloseChannel,
        };
        if action.is_some() {
            remediation
        } else if consumer.stream {
            Self::Log("a stream has nothing to requeue")
        } else if consumer.auto_delete || consumer.exclusive || holder.expires {
            Self::Log("its queue is auto-delete or exclusive, or expires")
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
        let page = views::list_holders(ConsumerQuery { after: self.cursor, ..ConsumerQuery::default() });
        for Holder { consumer, expires, .. } in &page {
            self.cursor = consumer.id;
            let goes_with_channel = consumer.auto_delete || *expires;
            if goes_with_channel || consumer.exclusive {
                self.owners.push((consumer.handle.client, goes_with_channel.then_some(consumer.handle.channel)));
            }
        }
        self.pages_read += 1;
        self.complete = page.len() < views::PAGE as usize;
    }
}
