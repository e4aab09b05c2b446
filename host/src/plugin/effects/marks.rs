//! The plugins' marks on one message. Each is reported once, when it is dropped.

use std::sync::Arc;

use amqplug_core::Time;
use amqplug_core::policy::{self, Disposition, OwnedMessage, Watcher};

use super::inbox::{Inbox, News, Notice, Recipient};
use crate::plugin::bindings::outcomes::{Outcome, Report};

pub struct Mark {
    pub to: Recipient,
    pub note: Vec<u8>,
    pub message: Option<OwnedMessage>,
    pub since: Time,
}

impl Mark {
    pub fn report(self, outcome: Outcome, inbox: &Inbox) {
        let Self { to, note, message, since } = self;
        let elapsed_micros = to.plugin.clock.now().saturating_sub(since).as_micros() as u64;
        let report = Report { client: to.client.as_ref().map_or(0, |client| client.id), note, outcome, elapsed_micros };
        inbox.post(Notice { to, news: News::Outcome(report), message });
    }
}

pub struct Marks {
    /// In the order of the chain.
    pub all: Vec<Mark>,
    outcome: Outcome,
    inbox: Arc<Inbox>,
}

impl Marks {
    pub fn new(inbox: Arc<Inbox>) -> Box<Self> {
        Box::new(Self { all: Vec::new(), outcome: Outcome::Lost, inbox })
    }

    pub fn end_with(mut self, outcome: Outcome) {
        self.outcome = outcome;
    }
}

impl Watcher for Marks {
    fn end(self: Box<Self>, outcome: policy::Outcome) {
        self.end_with(match outcome {
            policy::Outcome::Confirmed => Outcome::Confirmed,
            policy::Outcome::Nacked => Outcome::Nacked,
            policy::Outcome::Returned => Outcome::Returned,
            policy::Outcome::Sent => Outcome::Sent,
            policy::Outcome::Settled(Disposition::Ack) => Outcome::Acked,
            policy::Outcome::Settled(Disposition::Requeue) => Outcome::Requeued,
            policy::Outcome::Settled(Disposition::Discard) => Outcome::Discarded,
        });
    }
}

impl Drop for Marks {
    fn drop(&mut self) {
        self.all.drain(..).for_each(|mark| mark.report(self.outcome, &self.inbox));
    }
}
