//! What a client has sent on a channel and the broker has not been given yet, in order.
//!
//! One request is in flight at a time, and nothing overtakes or follows it. That rules out the
//! broker's races between a request and what comes after, and lets a retry keep its place.

use std::collections::{BTreeMap, VecDeque};

use crate::charge::{self, Charge};
use crate::id::Name;

use super::deliveries::Settlement;
use super::request::Request;
use crate::frame::{Method, MethodId, Publish};
use crate::id::Time;
use crate::message::{Content, Message};
use crate::policy::{Deferral, Filtering};
use crate::session::Usage;

pub enum Command {
    Publish {
        message: Box<Message>,
        filtering: Filtering,
    },
    Request(Request),
    /// With the tag on which a plugin has deferred its verdict.
    Settle(Settlement, Option<(u64, Box<Deferral>)>),
    /// Always the last.
    Release,
}

impl Command {
    pub fn weight(&self) -> usize {
        match self {
            Self::Publish { message, .. } => message.weight(),
            Self::Request(request) => size_of::<Self>() + request.weight(),
            Self::Settle(..) | Self::Release => size_of::<Self>(),
        }
    }

    pub fn deferral(&self) -> Option<&Deferral> {
        match self {
            Self::Publish { filtering, .. } => filtering.deferral(),
            Self::Request(request) => request.deferral(),
            Self::Settle(_, deferred) => deferred.as_ref().map(|(_, deferral)| &**deferral),
            Self::Release => None,
        }
    }

    fn is_open_request(&self) -> bool {
        matches!(self, Self::Request(request) if !request.is_answered())
    }

    fn is_publish(&self) -> bool {
        matches!(self, Self::Publish { .. })
    }
}

/// What is asked of a backlog too often to be looked for each time.
#[derive(Default)]
struct Counts {
    /// Those that the proxy has not answered in the broker's place.
    open_requests: u32,
    publishes: u32,
    cancels_to_answer: u32,
    /// By consumer tag.
    cancels: BTreeMap<Name, u32>,
}

impl Counts {
    /// `change` is 1 or -1.
    fn note(&mut self, command: &Command, change: i32, usage: &mut Usage) {
        let note =
            |count: &mut u32, applies: bool| *count = count.wrapping_add_signed(if applies { change } else { 0 });
        note(&mut self.open_requests, command.is_open_request());
        note(&mut self.publishes, command.is_publish());
        if let Command::Request(request) = command
            && request.id() == MethodId::BASIC_CANCEL
            && let Some(Method::BasicCancel { tag, .. }) = request.method()
        {
            note(&mut self.cancels_to_answer, request.wants_answer());
            note(self.cancels.entry(tag.into()).or_default(), true);
            self.cancels.extract_if(Name::from(tag)..=Name::from(tag), |_, count| *count == 0).count();
        }
        if change > 0 { usage.add_backlog(command.weight()) } else { usage.remove_backlog(command.weight()) }
    }
}

#[derive(Default)]
pub struct Backlog {
    commands: VecDeque<Command>,
    /// For the places in `commands`. What they hold has its own.
    charge: Charge,
    counts: Counts,
    in_flight: Option<Box<Request>>,
    /// By a plugin's verdict, or before a retry.
    paused_until: Time,
}

impl Backlog {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.commands.is_empty()
    }

    pub fn is_answered(&self) -> bool {
        self.counts.open_requests == 0 && self.in_flight.is_none()
    }

    pub fn front(&self) -> Option<&Command> {
        self.commands.front()
    }

    pub fn push_back(&mut self, command: Command, usage: &mut Usage) {
        self.counts.note(&command, 1, usage);
        self.commands.push_back(command);
        self.recharge();
    }

    pub fn push_front(&mut self, command: Command, usage: &mut Usage) {
        self.counts.note(&command, 1, usage);
        self.commands.push_front(command);
        self.recharge();
    }

    fn recharge(&mut self) {
        if self.commands.is_empty() {
            self.commands = VecDeque::new();
        }
        charge::shrink(&mut self.commands);
        self.charge.set(self.own_weight());
    }

    fn own_weight(&self) -> usize {
        const CANCEL_BYTES: usize = 256 + charge::tree_entry::<(Name, u32)>();
        self.commands.capacity() * size_of::<Command>() + self.counts.cancels.len() * CANCEL_BYTES
    }

    pub fn pop(&mut self, usage: &mut Usage) -> Option<Command> {
        let command = self.commands.pop_front()?;
        self.counts.note(&command, -1, usage);
        self.recharge();
        Some(command)
    }

    pub fn clear(&mut self, usage: &mut Usage) {
        while self.pop(usage).is_some() {}
    }

    /// For a client that has been told that its requests failed. Only those stay that its publishes may
    /// need: a purge must not follow minutes later.
    pub fn drop_failed_requests(&mut self, usage: &mut Usage) {
        let mut publishes_left = self.counts.publishes;
        self.drop_requests(usage, |command| {
            publishes_left -= u32::from(command.is_publish());
            matches!(command, Command::Request(it) if publishes_left == 0 || it.is_destructive())
        });
    }

    /// For a client that will take no more messages.
    pub fn drop_consumes_and_gets(&mut self, usage: &mut Usage) {
        self.drop_requests(usage, |command| matches!(command, Command::Request(request) if request.takes_messages()));
    }

    fn drop_requests(&mut self, usage: &mut Usage, mut is_meant: impl FnMut(&Command) -> bool) {
        self.commands.retain(|command| {
            let is_dropped = is_meant(command);
            if is_dropped {
                self.counts.note(command, -1, usage);
            }
            !is_dropped
        });
        self.recharge();
    }

    pub fn count_publishes(&self) -> u64 {
        self.counts.publishes.into()
    }

    pub fn has_publishes(&self) -> bool {
        self.counts.publishes > 0
    }

    pub fn publishes(&self) -> impl Iterator<Item = Publish<'_>> {
        self.commands.iter().filter_map(|command| match command {
            Command::Publish { message, .. } => Publish::parse(message.method()).ok(),
            _ => None,
        })
    }

    /// Those at its front that no plugin has seen.
    pub fn unfiltered_publishes(&mut self) -> impl Iterator<Item = Content<'_>> {
        self.commands.iter_mut().map_while(|command| match command {
            Command::Publish { message, filtering: Filtering::Due(None) } => Some(message.content()),
            _ => None,
        })
    }

    /// For a channel that is closing: anything besides its release.
    pub fn has_work_before_release(&self) -> bool {
        self.in_flight.is_some() || self.commands.len() > 1
    }

    fn requests(&self) -> impl Iterator<Item = &Request> {
        self.commands.iter().filter_map(|command| if let Command::Request(it) = command { Some(it) } else { None })
    }

    pub fn cancels(&self, consumer_tag: &[u8]) -> bool {
        self.counts.cancels.contains_key(consumer_tag)
    }

    pub fn awaits_cancel_ok(&self) -> bool {
        self.counts.cancels_to_answer > 0
            || self.in_flight().is_some_and(|it| it.id() == MethodId::BASIC_CANCEL && it.wants_answer())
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
    pub fn recount(&self) -> usize {
        let own = |command: &Command| match command {
            Command::Publish { message, .. } => message.recount(),
            Command::Request(request) => request.weight(),
            Command::Settle(..) | Command::Release => 0,
        };
        self.own_weight() + self.commands.iter().map(own).sum::<usize>() + self.in_flight().map_or(0, Request::weight)
    }

    #[cfg(test)]
    pub fn weight(&self) -> usize {
        self.commands.iter().map(Command::weight).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    use crate::testing::{consume, declare, ms, with_publish};

    fn publish() -> Command {
        Command::Publish { message: with_publish(|content| content.into_owned()), filtering: Filtering::NEW }
    }

    fn request(method: Method) -> Command {
        Command::Request(Request::new(method))
    }

    #[test]
    fn a_command_that_is_put_back_keeps_its_place() {
        let (mut backlog, mut usage) = (Backlog::default(), Usage::default());
        backlog.push_back(publish(), &mut usage);
        backlog.push_back(Command::Release, &mut usage);
        let first = backlog.pop(&mut usage).unwrap();
        backlog.push_front(first, &mut usage);
        assert!(backlog.pop(&mut usage).unwrap().is_publish());
        assert!(matches!(backlog.pop(&mut usage), Some(Command::Release)));
    }

    #[test]
    fn what_waits_is_charged_once_and_given_back() {
        let (mut backlog, mut usage) = (Backlog::default(), Usage::default());
        [publish(), request(declare("q", 0)), publish()].into_iter().for_each(|it| backlog.push_back(it, &mut usage));
        assert!(usage.backlog() > 0);
        assert_eq!((usage.backlog(), crate::charge::held().buffers), (backlog.weight(), backlog.recount()));
        assert_eq!(backlog.publishes().count(), 2);
        backlog.clear(&mut usage);
        assert_eq!((usage.backlog(), crate::charge::held().buffers), (0, 0));
    }

    #[test]
    fn a_client_that_has_left_takes_no_more_messages_but_may_still_need_direct_reply_to() {
        let (mut backlog, mut usage) = (Backlog::default(), Usage::default());
        for command in [request(consume("jobs", "a", 0)), request(consume("amq.rabbitmq.reply-to", "b", 2)), publish()]
        {
            backlog.push_back(command, &mut usage);
        }
        assert!(backlog.wanted_queues().eq([b"jobs"]));
        backlog.drop_consumes_and_gets(&mut usage);
        assert_eq!((backlog.commands.len(), backlog.wanted_queues().count()), (2, 0));
        assert_eq!(usage.backlog(), backlog.weight());
    }

    #[test]
    fn a_request_in_flight_keeps_it_busy() {
        let mut backlog = Backlog::default();
        backlog.start_request(Request::new(declare("q", 0)));
        assert!(backlog.is_empty() && backlog.in_flight().is_some() && backlog.has_work_before_release());
        assert!(backlog.end_request().is_some() && backlog.is_empty() && backlog.in_flight().is_none());
    }

    #[test]
    fn a_pause_runs_out_once() {
        let mut backlog = Backlog::default();
        backlog.pause_until(ms(5));
        assert_eq!([4, 5, 6].map(|now| backlog.expire_pause(ms(now))), [false, true, false]);
    }
}
