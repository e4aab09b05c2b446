//! What a policy leaves with the core: tickets for verdicts that it puts off, and marks on messages.
//!
//! The core only keeps them with their event and drops them with it, so the policy hears of every end.

use std::any::Any;
use std::time::Duration;

use crate::id::Time;

/// The policy's own record of a deferred event.
pub trait Bookmark: Any + Send {
    /// Whoever makes this true also asks for `ActionKind::Wake`.
    fn is_resumed(&self) -> bool;
}

/// The event is offered again, with the bookmark, once that is resumed or the wait is over.
pub struct Ticket {
    pub wait: Duration,
    pub bookmark: Box<dyn Bookmark>,
}

/// The bookmark of an event that has been offered before.
pub type Resumed = Option<Box<dyn Bookmark>>;

/// Follows one message. It is lost if the watcher is dropped without an outcome.
pub trait Watcher: Any + Send {
    fn end(self: Box<Self>, outcome: Outcome);
}

pub type Mark = Box<dyn Watcher>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Confirmed,
    Nacked,
    Returned,
    /// It was passed on, and nobody will confirm or settle it.
    Sent,
    Settled(Disposition),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    Ack,
    Requeue,
    Discard,
}

pub enum SettlementVerdict {
    Settle(Disposition),
    Defer(Ticket),
}

/// A ticket in the core's hands.
pub struct Deferral {
    bookmark: Box<dyn Bookmark>,
    until: Time,
}

impl Deferral {
    pub fn new(ticket: Ticket, now: Time, longest: Duration) -> Box<Self> {
        Box::new(Self { until: now.saturating_add(ticket.wait.min(longest)), bookmark: ticket.bookmark })
    }

    /// None once the event is to be offered again.
    pub fn waits_until(&self, now: Time) -> Option<Time> {
        (now < self.until && !self.bookmark.is_resumed()).then_some(self.until)
    }

    pub fn resume(deferral: Option<Box<Self>>) -> Resumed {
        deferral.map(|deferral| deferral.bookmark)
    }
}

/// How far the plugins have come with a message.
pub enum Filtering {
    Due(Option<Box<Deferral>>),
    Done(Option<Mark>),
}

impl Filtering {
    pub const NEW: Self = Self::Due(None);

    /// What the plugins are to be asked with, or else the message's mark.
    #[inline]
    pub fn asking(self, is_wanted: bool) -> Result<Resumed, Option<Mark>> {
        match self {
            Self::Due(None) if !is_wanted => Err(None),
            Self::Due(deferral) => Ok(Deferral::resume(deferral)),
            Self::Done(mark) => Err(mark),
        }
    }

    pub fn deferral(&self) -> Option<&Deferral> {
        if let Self::Due(deferral) = self { deferral.as_deref() } else { None }
    }
}
