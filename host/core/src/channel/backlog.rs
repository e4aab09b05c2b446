//! What a client has sent on a channel and the broker has not been given yet, in order.
//!
//! One request is in flight at a time, and nothing overtakes or follows it. That rules out the
//! broker's races between a request and what comes after, and lets a retry keep its place.

use std::collections::VecDeque;

use super::deliveries::Settlement;
use super::request::Request;
use crate::frame::Method;
use crate::id::Time;
use crate::message::Message;
use crate::session::Usage;

pub enum Command {
    /// `is_filtered` if plugins have seen it.
    Publish {
        message: Box<Message>,
        is_filtered: bool,
    },
    Request(Request),
    Settle(Settlement),
    /// Always the last.
    Release,
}

impl Command {
    pub fn weight(&self) -> usize {
        match self {
            Self::Publish { message, .. } => message.weight(),
            Self::Request(request) => size_of::<Self>() + request.payload().len(),
            Self::Settle(_) | Self::Release => size_of::<Self>(),
        }
    }

    fn is_publish(&self) -> bool {
        matches!(self, Self::Publish { .. })
    }
}

#[derive(Default)]
pub struct Backlog {
    commands: VecDeque<Command>,
    in_flight: Option<Box<Request>>,
    /// By a plugin's verdict, or before a retry.
    paused_until: Time,
}

impl Backlog {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.commands.is_empty()
    }

    /// Nothing is queued or in flight.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.is_empty() && self.in_flight.is_none()
    }

    pub fn front(&self) -> Option<&Command> {
        self.commands.front()
    }

    pub fn push_back(&mut self, command: Command, usage: &mut Usage) {
        usage.add_backlog(command.weight(), command.is_publish());
        self.commands.push_back(command);
    }

    pub fn push_front(&mut self, command: Command, usage: &mut Usage) {
        usage.add_backlog(command.weight(), command.is_publish());
        self.commands.push_front(command);
    }

    pub fn pop(&mut self, usage: &mut Usage) -> Option<Command> {
        self.commands.pop_front().inspect(|command| usage.remove_backlog(command.weight(), command.is_publish()))
    }

    /// Returns how many publishes that drops.
    pub fn clear(&mut self, usage: &mut Usage) -> u64 {
        let publishes = std::iter::from_fn(|| self.pop(usage)).filter(Command::is_publish).count();
        self.commands = VecDeque::new();
        publishes as u64
    }

    /// For a client that will take no more messages.
    pub fn drop_consumes_and_gets(&mut self, usage: &mut Usage) {
        self.commands.retain(|command| {
            let takes_messages = matches!(command, Command::Request(request) if request.takes_messages());
            if takes_messages {
                usage.remove_backlog(command.weight(), false);
            }
            !takes_messages
        });
    }

    pub fn has_publishes(&self) -> bool {
        self.commands.iter().any(Command::is_publish)
    }

    /// For a channel that is closing: anything besides its release.
    pub fn has_work_before_release(&self) -> bool {
        self.in_flight.is_some() || self.commands.len() > 1
    }

    fn requests(&self) -> impl Iterator<Item = &Request> {
        self.commands.iter().filter_map(|command| if let Command::Request(it) = command { Some(it) } else { None })
    }

    pub fn cancels(&self, consumer_tag: &[u8]) -> bool {
        self.requests().any(|it| matches!(it.method(), Some(Method::BasicCancel { tag, .. }) if tag == consumer_tag))
    }

    /// Of its waiting consumes and gets.
    pub fn wanted_queues(&self) -> impl Iterator<Item = &[u8]> {
        self.requests().filter(|request| request.takes_messages()).filter_map(|request| request.method()?.queue())
    }

    #[inline]
    pub fn in_flight(&self) -> Option<&Request> {
        self.in_flight.as_deref()
    }

    pub fn in_flight_mut(&mut self) -> Option<&mut Request> {
        self.in_flight.as_deref_mut()
    }

    pub fn start_request(&mut self, request: Request) {
        self.in_flight = Some(Box::new(request));
    }

    pub fn end_request(&mut self) -> Option<Box<Request>> {
        self.in_flight.take()
    }

    /// Zero if it is not paused.
    #[inline]
    pub fn paused_until(&self) -> Time {
        self.paused_until
    }

    pub fn pause_until(&mut self, until: Time) {
        self.paused_until = until;
    }

    /// True if a pause has just run out.
    pub fn expire_pause(&mut self, now: Time) -> bool {
        self.paused_until <= now && std::mem::take(&mut self.paused_until) > Time::ZERO
    }

    #[cfg(test)]
    pub fn weight(&self) -> usize {
        self.commands.iter().map(Command::weight).sum()
    }
}
