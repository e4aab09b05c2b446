//! What the broker sent on a lane while a plugin delays a delivery, kept in order.

use std::collections::VecDeque;

use crate::charge::{self, Charge};
use crate::fingerprint::Fingerprint;
use crate::frame::MethodId;
use crate::id::Time;
use crate::message::Message;
use crate::policy::Filtering;
use crate::session::Usage;

pub enum DelayedFrame {
    Method(Vec<u8>),
    /// Plugins have not seen it yet.
    Message(Box<Message>),
    /// Plugins have seen it, and delayed or deferred it.
    Filtered(Box<Message>, Option<Fingerprint>, Filtering),
}

impl DelayedFrame {
    fn weight(&self) -> usize {
        match self {
            Self::Method(_) => self.own_weight(),
            Self::Message(message) | Self::Filtered(message, ..) => message.weight(),
        }
    }

    fn own_weight(&self) -> usize {
        2 * size_of::<Self>() + if let Self::Method(payload) = self { charge::allocation(payload.len()) } else { 0 }
    }
}

#[derive(Default)]
pub struct Delayed {
    frames: VecDeque<DelayedFrame>,
    until: Time,
    /// A deferred delivery was dropped because the lane is ending, so none may follow it.
    is_cut: bool,
    /// For its methods and places. Messages have their own.
    charge: Charge,
}

impl Delayed {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// The next frame, if that is a method.
    pub fn next_method(&self) -> Option<MethodId> {
        if let DelayedFrame::Method(payload) = self.frames.front()? { Some(MethodId::of(payload)) } else { None }
    }

    /// A delivery that plugins have seen is at the head, and nothing may pass it.
    pub fn has_filtered(&self) -> bool {
        matches!(self.frames.front(), Some(DelayedFrame::Filtered(..)))
    }

    /// When the next frame is due.
    pub fn until(&self, now: Time) -> Time {
        match self.frames.front() {
            Some(DelayedFrame::Filtered(.., Filtering::Due(Some(deferral)))) => {
                deferral.waits_until(now).unwrap_or_default()
            }
            _ => self.until,
        }
    }

    pub fn is_cut(&self) -> bool {
        self.is_cut
    }

    pub fn cut(&mut self) {
        self.is_cut = true;
    }

    pub fn delay_until(&mut self, until: Time) {
        self.until = until;
    }

    /// A message that plugins have seen was at the head, and so goes back there.
    pub fn push(&mut self, frame: DelayedFrame, usage: &mut Usage) {
        usage.add_delayed(frame.weight());
        self.charge.add(frame.own_weight());
        match frame {
            DelayedFrame::Filtered(..) => self.frames.push_front(frame),
            _ => self.frames.push_back(frame),
        }
    }

    pub fn pop(&mut self, usage: &mut Usage) -> Option<DelayedFrame> {
        let frame = self.frames.pop_front()?;
        usage.remove_delayed(frame.weight());
        self.charge.remove(frame.own_weight());
        charge::shrink(&mut self.frames);
        Some(frame)
    }

    pub fn clear(&mut self, usage: &mut Usage) {
        while self.pop(usage).is_some() {}
    }

    #[cfg(test)]
    pub fn recount(&self) -> usize {
        let message = |frame: &DelayedFrame| match frame {
            DelayedFrame::Method(_) => 0,
            DelayedFrame::Message(message) | DelayedFrame::Filtered(message, ..) => message.recount(),
        };
        self.frames.iter().map(|frame| frame.own_weight() + message(frame)).sum()
    }

    #[cfg(test)]
    pub fn weight(&self) -> usize {
        self.frames.iter().map(DelayedFrame::weight).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::with_publish;

    #[test]
    fn a_message_that_is_delayed_again_stays_ahead_of_what_came_after_it() {
        let (mut delayed, mut usage) = (Delayed::default(), Usage::default());
        delayed.push(DelayedFrame::Method(vec![0; 4]), &mut usage);
        delayed.push(
            DelayedFrame::Filtered(with_publish(|content| content.into_owned()), None, Filtering::Done(None)),
            &mut usage,
        );
        assert!(matches!(delayed.pop(&mut usage), Some(DelayedFrame::Filtered(..))));
        assert!(usage.delayed() > 0);
        delayed.clear(&mut usage);
        assert_eq!((usage.delayed(), delayed.is_empty()), (0, true));
    }
}
