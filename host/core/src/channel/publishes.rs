//! A channel's publishes: the one that is arriving, and those that await a confirm or a commit.

use super::backlog::Command;
use std::collections::VecDeque;

use super::copies::Copies;
use crate::batch::Batch;
use crate::close_reason::{Checked, CloseReason};
use crate::context::Context;
use crate::frame::{Frame, Kind, Method, MethodId, Properties, code, flag};
use crate::ledger::{Ledger, Side};
use crate::link::{Lane, Pending};
use crate::message::{Assembly, Content};
use crate::policy::{ChannelMode, Filtering, Terms};
use crate::rabbitmq::errors;
use crate::session::Usage;
use crate::settings::Limits;

#[derive(Default)]
pub struct Publishes {
    mode: ChannelMode,
    unconfirmed: Ledger,
    /// By the client's numbers, or without confirms by the lane's count of publishes.
    copies: Copies,
    /// The numbers of the publishes at the head of the backlog, which are being sent again.
    resending: VecDeque<u64>,
    has_uncommitted: bool,
    arriving: Option<Box<Assembly>>,
}

crate::lazy::impl_empty!(Publishes);

impl Publishes {
    #[inline]
    pub fn mode(&self) -> ChannelMode {
        self.mode
    }

    pub fn select(&mut self, mode: ChannelMode) {
        self.mode = mode;
    }

    #[inline]
    pub fn awaits_confirms(&self) -> bool {
        !self.unconfirmed.is_empty()
    }

    pub fn unconfirmed(&self) -> u64 {
        self.unconfirmed.open()
    }

    #[inline]
    pub fn has_uncommitted(&self) -> bool {
        self.has_uncommitted
    }

    pub fn end_transaction(&mut self) {
        self.has_uncommitted = false;
    }

    /// The next publish has been sent before.
    #[inline]
    pub fn is_resending(&self) -> bool {
        !self.resending.is_empty()
    }

    /// Those at the head of the backlog that a broker may have, and whose client knows that they are in doubt.
    pub fn unconfirmed_resends(&self) -> usize {
        if self.mode == ChannelMode::Confirm { self.resending.len() } else { 0 }
    }

    /// Before the publish is written to the lane.
    #[inline]
    pub fn note_sent(&mut self, content: &Content, lane: &mut Lane, terms: Terms, cx: &Context) {
        let earlier = self.resending.pop_front().inspect(|_| crate::charge::shrink(&mut self.resending));
        match self.mode {
            ChannelMode::Plain if terms.resend_unconfirmed => {
                self.copies.keep(lane.pending().published() + 1, content, cx)
            }
            ChannelMode::Plain => {}
            ChannelMode::Confirm => {
                let number = earlier.unwrap_or_else(|| self.unconfirmed.skip());
                self.unconfirmed.reissue(number, lane.take_publish_number(), None);
                if terms.resend_confirmed {
                    self.copies.keep(number, content, cx);
                }
            }
            ChannelMode::Transaction => self.has_uncommitted = true,
        }
    }

    /// As `note_sent` for each, none of which has been sent before.
    pub fn note_batch(&mut self, batch: &Batch, lane: &mut Lane, terms: Terms, cx: &Context) {
        match self.mode {
            ChannelMode::Plain if terms.resend_unconfirmed => {
                self.copies.keep_batch(lane.pending().published() + 1, batch, cx)
            }
            ChannelMode::Plain => {}
            ChannelMode::Confirm => {
                if terms.resend_confirmed {
                    self.copies.keep_batch(self.unconfirmed.next(), batch, cx);
                }
                (0..batch.len()).for_each(|_| _ = self.unconfirmed.issue(lane.take_publish_number(), None));
            }
            ChannelMode::Transaction => self.has_uncommitted = true,
        }
    }

    /// After an answer on the channel's lane, which shows how far the broker has come.
    pub fn note_fenced(&mut self, pending: &Pending) {
        if self.mode == ChannelMode::Plain {
            self.copies.release(pending.published() - pending.unfenced(), true);
        }
    }

    /// How many of those in doubt could not be sent again.
    pub fn uncopied(&self, pending: &Pending) -> u64 {
        match self.mode {
            ChannelMode::Plain => {
                pending.unfenced() - self.copies.count_after(pending.published() - pending.unfenced())
            }
            ChannelMode::Confirm | ChannelMode::Transaction => self.unconfirmed().saturating_sub(self.copies.len()),
        }
    }

    /// The lane is lost. Returns what is to go ahead of the backlog, and leaves the rest for `nack_all`.
    pub fn take_copies(&mut self, pending: &Pending) -> Vec<Command> {
        self.note_fenced(pending);
        let copies = self.copies.take_all();
        copies.iter().rev().for_each(|&(number, _)| self.resending.push_front(number));
        let messages = copies.into_iter().map(|(number, message)| {
            self.unconfirmed.settle(Side::Client, number, false, drop);
            Command::Publish { message, filtering: Filtering::Done(None) }
        });
        messages.collect()
    }

    pub fn state_weight(&self) -> usize {
        self.unconfirmed.weight()
    }

    #[cfg(test)]
    pub fn recount(&self) -> usize {
        self.copies.recount() + self.arriving().map_or(0, Assembly::recount)
    }

    pub fn drop_copies(&mut self) {
        self.copies.clear();
    }

    /// The client's number for the latest publish that it awaits a confirm for.
    pub fn last_number(&self) -> Option<u64> {
        (self.mode == ChannelMode::Confirm).then(|| self.unconfirmed.last())
    }

    /// For a publish that a plugin has taken over. Returns its confirm, if it gets one.
    pub fn absorb(&mut self) -> Option<Method<'static>> {
        (self.mode == ChannelMode::Confirm)
            .then(|| Method::BasicAck { delivery_tag: self.unconfirmed.skip(), flags: 0 })
    }

    /// For a publish that goes no further. Returns its nack, or None if only a close can tell the client.
    pub fn reject(&mut self) -> Option<Method<'static>> {
        (self.mode == ChannelMode::Confirm)
            .then(|| Method::BasicNack { delivery_tag: self.unconfirmed.skip(), flags: 0 })
    }

    /// The broker's basic.ack or basic.nack, in the client's numbers. None if it settles nothing.
    #[inline]
    pub fn confirm(&mut self, tag: u64, flags: u8, ack: bool) -> Option<Method<'static>> {
        let multiple = flags & flag::MULTIPLE != 0;
        let tag = if multiple && tag == 0 { u64::MAX } else { tag };
        let delivery_tag = self.unconfirmed.settle(Side::Broker, tag, multiple, drop)?.last(Side::Client);
        self.copies.release(delivery_tag, multiple);
        Some(if ack { Method::BasicAck { delivery_tag, flags } } else { Method::BasicNack { delivery_tag, flags } })
    }

    #[inline]
    pub fn check_size(&self) -> Checked {
        match self.unconfirmed.is_fragmented() {
            true => Err(CloseReason::general(code::PRECONDITION_FAILED, "too many publishes await their confirms")),
            false => Ok(()),
        }
    }

    /// One nack each, because some libraries mishandle a multiple nack.
    pub fn nack_all(&mut self) -> impl Iterator<Item = Method<'static>> + use<> {
        self.copies.release(u64::MAX, true);
        let tags = self.unconfirmed.take_all().into_iter().flat_map(|run| run.tags(Side::Client));
        tags.map(|delivery_tag| Method::BasicNack { delivery_tag, flags: 0 })
    }

    #[inline]
    pub fn arriving(&self) -> Option<&Assembly> {
        self.arriving.as_deref()
    }

    pub fn start_arriving(&mut self, method: &[u8], usage: &mut Usage) {
        usage.add_unfinished(self.arriving.insert(Assembly::start(method)).unfinished());
    }

    pub fn take_arriving(&mut self, usage: &mut Usage) -> Option<Box<Assembly>> {
        self.arriving.take().inspect(|assembly| usage.remove_unfinished(assembly.unfinished()))
    }

    /// Puts back a message that is not whole yet.
    pub fn keep_arriving(&mut self, assembly: Box<Assembly>, usage: &mut Usage, limits: &Limits) -> Checked {
        if usage.unfinished().held > limits.most_unfinished() {
            let detail = "unfinished messages exceed limits.buffer_per_client plus the lesser of limits.message_size and limits.buffer_total";
            return Err(CloseReason::general(code::RESOURCE_ERROR, detail));
        }
        usage.add_unfinished(self.arriving.insert(assembly).unfinished());
        Ok(())
    }

    /// We refuse a message at its header, sooner than a broker, so the client's answer may come mid-body.
    pub fn is_interrupted_by(&self, frame: Frame) -> bool {
        self.arriving().is_some_and(Assembly::is_discarded)
            && frame.kind == Kind::Method
            && MethodId::of(frame.payload) == MethodId::CHANNEL_CLOSE_OK
    }
}

/// A failure closes the connection.
#[inline(always)]
pub fn check_properties(properties: &[u8], limits: &Limits) -> Checked {
    Properties::check(properties, limits.table_depth).map(drop).map_err(errors::malformed_properties)
}

#[inline(always)]
pub fn largest_body(limits: &Limits) -> u64 {
    limits.message_size.min(limits.buffer_total as u64)
}

/// A failure closes the channel.
#[inline(always)]
pub fn check_body_size(size: u64, limits: &Limits) -> Checked {
    let most = largest_body(limits);
    if size <= most {
        return Ok(());
    }
    let setting = if most == limits.message_size { "limits.message_size" } else { "limits.buffer_total" };
    Err(errors::message_too_large(size, most, setting))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Fixture, PUBLISH, id, settings, with_publish};

    const RESENDING: Terms =
        Terms { resend_confirmed: true, resend_unconfirmed: true, reattach: false, redeclare_durable: false };

    fn send(publishes: &mut Publishes, lane: &mut Lane, terms: Terms) {
        with_publish(|content| publishes.note_sent(&content, lane, terms, &Fixture::connected(settings()).cx));
        lane.pending_mut().note_publishes(1, 0, false, Default::default());
    }

    fn new_lane() -> Lane {
        Lane::new(id(1), 1)
    }

    #[test]
    fn publishes_sent_again_keep_their_numbers_and_one_without_a_copy_is_nacked() {
        let (mut publishes, mut lane) = (confirming(), new_lane());
        [RESENDING, RESENDING, Terms::default(), RESENDING]
            .into_iter()
            .for_each(|it| send(&mut publishes, &mut lane, it));
        publishes.confirm(2, 0, true);
        assert_eq!((publishes.uncopied(lane.pending()), publishes.take_copies(lane.pending()).len()), (1, 2));
        assert!(publishes.nack_all().eq([nack(3)]));
        let mut lane = new_lane();
        (0..3).for_each(|_| send(&mut publishes, &mut lane, RESENDING));
        let acks = [1, 2, 3].map(|number| publishes.confirm(number, 0, true));
        assert_eq!(acks, [1, 4, 5].map(|delivery_tag| Some(Method::BasicAck { delivery_tag, flags: 0 })));
    }

    #[test]
    fn without_confirms_only_what_follows_the_last_fence_is_sent_again() {
        let (mut publishes, mut lane) = (Publishes::default(), new_lane());
        send(&mut publishes, &mut lane, RESENDING);
        lane.pending_mut().expect(MethodId::CHANNEL_FLOW_OK, crate::link::Requester::Lane);
        send(&mut publishes, &mut lane, RESENDING);
        lane.pending_mut().take_answer(MethodId::CHANNEL_FLOW_OK, Default::default());
        assert_eq!(publishes.take_copies(lane.pending()).len(), 1);
    }

    fn confirming() -> Publishes {
        Publishes { mode: ChannelMode::Confirm, ..Publishes::default() }
    }

    fn nack(delivery_tag: u64) -> Method<'static> {
        Method::BasicNack { delivery_tag, flags: 0 }
    }

    #[test]
    fn the_clients_numbers_go_on_past_a_rejection_and_a_new_lane() {
        let (mut publishes, mut lane) = (confirming(), new_lane());
        send(&mut publishes, &mut lane, Terms::default());
        assert_eq!(publishes.reject(), Some(nack(2)));
        send(&mut publishes, &mut lane, Terms::default());
        assert!(publishes.nack_all().eq([nack(1), nack(3)]));
        send(&mut publishes, &mut new_lane(), Terms::default());
        assert_eq!(publishes.confirm(1, 0, true), Some(Method::BasicAck { delivery_tag: 4, flags: 0 }));
        assert_eq!(publishes.confirm(1, 0, true), None);
    }

    #[test]
    fn a_multiple_confirm_of_tag_zero_settles_all() {
        let (mut publishes, mut lane) = (confirming(), new_lane());
        (1..=3).for_each(|_| send(&mut publishes, &mut lane, Terms::default()));
        let flags = flag::MULTIPLE;
        assert_eq!(publishes.confirm(0, flags, false), Some(Method::BasicNack { delivery_tag: 3, flags }));
        assert!(!publishes.awaits_confirms());
    }

    #[test]
    fn without_confirms_nothing_is_numbered() {
        for (mode, is_uncommitted) in [(ChannelMode::Plain, false), (ChannelMode::Transaction, true)] {
            let mut publishes = Publishes { mode, ..Publishes::default() };
            let mut lane = new_lane();
            send(&mut publishes, &mut lane, Terms::default());
            assert_eq!(lane.take_publish_number(), 1);
            assert_eq!((publishes.reject(), publishes.has_uncommitted()), (None, is_uncommitted));
        }
    }

    #[test]
    fn unfinished_messages_of_all_channels_share_one_bound() {
        let (mut first, mut second, mut usage) = (Publishes::default(), Publishes::default(), Usage::default());
        let limits = Limits { message_size: 10, buffer_per_client: 10, ..Limits::default() };
        first.start_arriving(&PUBLISH.to_vec(), &mut usage);
        let assembly = first.take_arriving(&mut usage).unwrap();
        assert_eq!(first.keep_arriving(assembly, &mut usage, &limits), Ok(()));
        let refused = second.keep_arriving(Assembly::start(&PUBLISH.to_vec()), &mut usage, &limits);
        assert_eq!(refused.unwrap_err().reply.code, code::RESOURCE_ERROR);
        first.take_arriving(&mut usage);
        assert_eq!(usage.unfinished(), Default::default());
    }

    #[test]
    fn a_message_that_is_too_large_names_the_lower_limit() {
        let limits = Limits { message_size: 100, buffer_total: 50, ..Limits::default() };
        assert_eq!(check_body_size(50, &limits), Ok(()));
        assert!(check_body_size(51, &limits).unwrap_err().reply.text.ends_with("50 (limits.buffer_total)"));
    }
}
