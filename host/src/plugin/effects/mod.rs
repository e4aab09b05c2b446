//! What a worker's plugins have set in motion: actions, calls, tickets and marks.

mod inbox;
mod marks;
mod quota;
mod requests;
mod tickets;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use amqplug_core::Time;
use amqplug_core::names::Names;
use amqplug_core::policy::{Call, CallRequest, PluginAction};

use super::bindings::calls::{self, CallResult};
use super::callout::Callout;
use super::hashing::Verification;
pub use inbox::{Inbox, News, Notice, Recipient};
pub use marks::{Mark, Marks};
pub use quota::Quotas;
pub use requests::{Author, GuestCall, Request, Requests, Wish};
pub use tickets::{Progress, State, Ticket, Tickets, Verdicts};

#[derive(Default)]
pub struct Effects {
    /// These two wait for the core to take them.
    pub actions: VecDeque<PluginAction>,
    pub calls: VecDeque<Call>,
    /// Outside a proxy, all calls wait here for their scripted results.
    pub unsent: VecDeque<(Unsent, Reply)>,
    pub inbox: Arc<Inbox>,
    pub tickets: Tickets,
    /// These two are from the latest call, for the chain to take.
    pub mark: Option<Mark>,
    pub names: Option<Box<Names>>,
    timers: BTreeMap<(Time, u64), Reply>,
    last_timer: u64,
}

/// A call that has been checked.
pub enum Unsent {
    Wait(Duration),
    Http(Box<Callout>),
    Verify(Verification),
    Broker(CallRequest),
}

/// The way back for a call's result.
pub struct Reply {
    to: Recipient,
    context: calls::Context,
    inbox: Arc<Inbox>,
}

impl Reply {
    pub fn send(self, result: CallResult, message: Option<amqplug_core::policy::OwnedMessage>) {
        self.inbox.post(Notice { to: self.to, news: News::Result(self.context, Box::new(result)), message });
    }

    pub fn fail(self, failure: calls::Failure) {
        self.send(CallResult::Failed(failure), None);
    }
}

impl Effects {
    pub fn start_timer(&mut self, due: Time, reply: Reply) {
        self.last_timer += 1;
        self.timers.insert((due, self.last_timer), reply);
    }

    /// When there is something to tell a plugin.
    #[inline]
    pub fn next_due(&self) -> Option<Time> {
        if self.inbox.is_filled() { Some(Time::ZERO) } else { self.timers.keys().next().map(|&(due, _)| due) }
    }

    pub fn run_timers(&mut self, now: Time) {
        self.timers
            .extract_if(..=(now, u64::MAX), |_, _| true)
            .for_each(|(_, reply)| reply.send(CallResult::Done, None));
    }
}
