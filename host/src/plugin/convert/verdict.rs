//! A guest's answers as the metrics and the shadow log name them.

use crate::plugin::bindings::calls::Disposition;
use crate::plugin::bindings::channels::{CancelVerdict, CloseVerdict};
use crate::plugin::bindings::clients::LoginVerdict;
use crate::plugin::bindings::frames::MethodVerdict;
use crate::plugin::bindings::links::{DialVerdict, Recovery};
use crate::plugin::bindings::messages::MessageVerdict;
use crate::plugin::bindings::outages::{SetbackVerdict, Terms};
use crate::plugin::bindings::types::Reply;
use crate::plugin::stats::Verdict;

pub trait GuestVerdict {
    /// None for a call that returns nothing.
    fn kind(&self) -> Option<Verdict>;

    /// Holds nothing from a message's body or headers.
    fn detail(&self) -> String {
        String::new()
    }
}

fn with(reply: &Reply) -> String {
    format!("with {} {}", reply.code, reply.text)
}

impl GuestVerdict for () {
    fn kind(&self) -> Option<Verdict> {
        None
    }
}

impl GuestVerdict for LoginVerdict {
    fn kind(&self) -> Option<Verdict> {
        Some(match self {
            Self::Allow => Verdict::Allow,
            Self::Delay(_) => Verdict::Delay,
            Self::Refuse(_) => Verdict::Refuse,
            Self::Route(_) => Verdict::Route,
        })
    }

    fn detail(&self) -> String {
        match self {
            Self::Allow => String::new(),
            Self::Delay(millis) => format!("for {millis} ms"),
            Self::Refuse(reply) => with(reply),
            Self::Route(group) => format!("to {group}"),
        }
    }
}

impl GuestVerdict for MethodVerdict {
    fn kind(&self) -> Option<Verdict> {
        Some(match self {
            Self::Forward => Verdict::Forward,
            Self::Replace(_) => Verdict::Replace,
            Self::Refuse(_) => Verdict::Refuse,
        })
    }

    fn detail(&self) -> String {
        if let Self::Refuse(reply) = self { with(reply) } else { String::new() }
    }
}

impl GuestVerdict for Option<Box<MessageVerdict>> {
    #[inline]
    fn kind(&self) -> Option<Verdict> {
        Some(match self.as_deref() {
            None | Some(MessageVerdict::Forward) => Verdict::Forward,
            Some(MessageVerdict::Change(_)) => Verdict::Change,
            Some(MessageVerdict::Reject(_)) => Verdict::Reject,
            Some(MessageVerdict::Hold(_)) => Verdict::Hold,
        })
    }

    fn detail(&self) -> String {
        match self.as_deref() {
            Some(MessageVerdict::Reject(rejection)) => with(&rejection.reply),
            Some(MessageVerdict::Hold(millis)) => format!("for {millis} ms"),
            _ => String::new(),
        }
    }
}

/// What a guest made of a settlement.
pub struct Settled {
    pub asked: Disposition,
    pub given: Disposition,
}

impl GuestVerdict for Settled {
    fn kind(&self) -> Option<Verdict> {
        Some(if self.given == self.asked { Verdict::Forward } else { Verdict::Replace })
    }
}

impl GuestVerdict for CloseVerdict {
    fn kind(&self) -> Option<Verdict> {
        Some(match self {
            Self::Forward => Verdict::Forward,
            Self::Suppress => Verdict::Suppress,
            Self::Answer => Verdict::Answer,
        })
    }
}

impl GuestVerdict for CancelVerdict {
    fn kind(&self) -> Option<Verdict> {
        Some(if *self == Self::Forward { Verdict::Forward } else { Verdict::Hold })
    }
}

impl GuestVerdict for Option<Recovery> {
    fn kind(&self) -> Option<Verdict> {
        Some(if self.is_some() { Verdict::Recover } else { Verdict::Pass })
    }

    fn detail(&self) -> String {
        self.as_ref().map(|plan| format!("{} clients", plan.hold.len())).unwrap_or_default()
    }
}

/// Terms do nothing to a client by themselves.
impl GuestVerdict for Option<Terms> {
    fn kind(&self) -> Option<Verdict> {
        None
    }
}

impl GuestVerdict for SetbackVerdict {
    fn kind(&self) -> Option<Verdict> {
        Some(match self {
            Self::Pass => Verdict::Pass,
            Self::Keep => Verdict::Keep,
            Self::Tell => Verdict::Tell,
            Self::Wait(_) => Verdict::Wait,
        })
    }
}

impl GuestVerdict for DialVerdict {
    fn kind(&self) -> Option<Verdict> {
        Some(match self {
            Self::Pass => Verdict::Pass,
            Self::Retry(_) => Verdict::Retry,
            Self::GiveUp => Verdict::GiveUp,
        })
    }
}
