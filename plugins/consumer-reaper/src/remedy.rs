//! Chooses how to free a dead consumer's messages without destroying any.

use amqplug_sdk::ClientId;
use amqplug_sdk::views::{self, Consumer, ConsumerQuery};

use crate::settings::Action;

/// Keeps the search for bystanders within a call's deadline.
const MAX_PAGES: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Remedy {
    Cancel,
    CloseChannel,
    CloseConnection,
    /// Only log, for this reason.
    Log(&'static str),
}

impl Remedy {
    /// An action that the operator chose is obeyed. Otherwise nothing is done that deletes a queue.
    pub fn choose(consumer: &Consumer, action: Option<Action>, bystanders: &mut Bystanders) -> Self {
        let remedy = match action {
            Some(Action::Log) => return Self::Log("the action is log"),
            Some(Action::CloseConnection) => Self::CloseConnection,
            // A basic.cancel would wait behind all that the client has not read.
            _ if consumer.not_reading => Self::CloseConnection,
            _ if consumer.transactional || !consumer.cancel_notify => Self::CloseChannel,
            _ => Self::Cancel,
        };
        if action.is_some() {
            remedy
        } else if consumer.stream {
            Self::Log("a stream has nothing to requeue")
        } else if consumer.auto_delete || consumer.exclusive {
            Self::Log("its queue is auto-delete or exclusive")
        } else if remedy != Self::Cancel && bystanders.would_suffer(consumer, remedy) {
            Self::Log("closing could delete another queue that its client consumes")
        } else {
            remedy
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

/// The consumers whose queues would go with their channel or connection. Listed at first use.
#[derive(Default)]
pub struct Bystanders {
    /// Each one's client, and its channel if the queue goes with that alone.
    fragile: Vec<(ClientId, Option<u16>)>,
    pages_read: usize,
    cursor: u64,
    complete: bool,
}

impl Bystanders {
    fn would_suffer(&mut self, dead: &Consumer, remedy: Remedy) -> bool {
        while !self.complete && self.pages_read < MAX_PAGES {
            self.read_page();
        }
        let ends = |channel| remedy == Remedy::CloseConnection || channel == Some(dead.handle.channel);
        !self.complete || self.fragile.iter().any(|&(client, channel)| client == dead.handle.client && ends(channel))
    }

    fn read_page(&mut self) {
        let page = views::list_consumers(ConsumerQuery { after: self.cursor, ..ConsumerQuery::default() });
        for consumer in &page {
            self.cursor = consumer.id;
            if consumer.auto_delete || consumer.exclusive {
                self.fragile.push((consumer.handle.client, consumer.auto_delete.then_some(consumer.handle.channel)));
            }
        }
        self.pages_read += 1;
        self.complete = page.len() < views::PAGE as usize;
    }
}
