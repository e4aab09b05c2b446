//! A channel's publishes: the one that is arriving, and those that await a confirm or a commit.

use crate::close_reason::{Checked, CloseReason};
use crate::frame::{Frame, Kind, Method, MethodId, Properties, code, flag};
use crate::ledger::{Ledger, Side};
use crate::link::Mode;
use crate::message::{Assembly, Content};
use crate::rabbitmq::errors;
use crate::session::Usage;
use crate::settings::Limits;

#[derive(Default)]
pub struct Publishes {
    mode: Mode,
    unconfirmed: Ledger,
    has_uncommitted: bool,
    arriving: Option<Box<Assembly>>,
}

impl Publishes {
    #[inline]
    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn select(&mut self, mode: Mode) {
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

    /// `broker_number` gives the number under which the broker will confirm it.
    #[inline]
    pub fn note_sent(&mut self, broker_number: impl FnOnce() -> u64) {
        match self.mode {
            Mode::Plain => {}
            Mode::Confirm => drop(self.unconfirmed.issue(broker_number(), None)),
            Mode::Transaction => self.has_uncommitted = true,
        }
    }

    /// For a publish that goes no further. Returns its nack, or None if only a close can tell the client.
    pub fn reject(&mut self) -> Option<Method<'static>> {
        (self.mode == Mode::Confirm).then(|| Method::BasicNack { delivery_tag: self.unconfirmed.skip(), flags: 0 })
    }

    /// The broker's basic.ack or basic.nack, in the client's numbers. None if it settles nothing.
    #[inline]
    pub fn confirm(&mut self, tag: u64, flags: u8, ack: bool) -> Option<Method<'static>> {
        let multiple = flags & flag::MULTIPLE != 0;
        let tag = if multiple && tag == 0 { u64::MAX } else { tag };
        let delivery_tag = self.unconfirmed.settle(Side::Broker, tag, multiple, drop)?.last(Side::Client);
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
        let tags = self.unconfirmed.take_all().into_iter().flat_map(|run| run.tags(Side::Client));
        tags.map(|delivery_tag| Method::BasicNack { delivery_tag, flags: 0 })
    }

    #[inline]
    pub fn arriving(&self) -> Option<&Assembly> {
        self.arriving.as_deref()
    }

    pub fn start_arriving(&mut self, method: &[u8], usage: &mut Usage) {
        usage.add_unfinished(self.arriving.insert(Assembly::start(method)).weight());
    }

    pub fn take_arriving(&mut self, usage: &mut Usage) -> Option<Box<Assembly>> {
        self.arriving.take().inspect(|assembly| usage.remove_unfinished(assembly.weight()))
    }

    /// Puts back a message that is not whole yet.
    pub fn keep_arriving(&mut self, assembly: Box<Assembly>, usage: &mut Usage, limits: &Limits) -> Checked {
        // One message may be as large as its own limit allows; those on other channels share the rest.
        if usage.unfinished() as u64 > limits.message_size.saturating_add(limits.buffer_per_client as u64) {
            let detail = "unfinished messages exceed limits.message_size plus limits.buffer_per_client";
            return Err(CloseReason::general(code::RESOURCE_ERROR, detail));
        }
        usage.add_unfinished(self.arriving.insert(assembly).weight());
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
pub fn check_properties(content: &Content, limits: &Limits) -> Checked {
    Properties::check(content.properties, limits.table_depth).map(drop).map_err(errors::malformed_properties)
}

/// A failure closes the channel.
#[inline(always)]
pub fn check_body_size(size: u64, limits: &Limits) -> Checked {
    let most = limits.message_size.min(limits.buffer_total as u64);
    if size <= most {
        return Ok(());
    }
    let setting = if most == limits.message_size { "limits.message_size" } else { "limits.buffer_total" };
    Err(errors::message_too_large(size, most, setting))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::PUBLISH;

    fn confirming() -> Publishes {
        Publishes { mode: Mode::Confirm, ..Publishes::default() }
    }

    fn nack(delivery_tag: u64) -> Method<'static> {
        Method::BasicNack { delivery_tag, flags: 0 }
    }

    #[test]
    fn the_clients_numbers_go_on_past_a_rejection_and_a_new_lane() {
        let mut publishes = confirming();
        publishes.note_sent(|| 1);
        assert_eq!(publishes.reject(), Some(nack(2)));
        publishes.note_sent(|| 2);
        assert!(publishes.nack_all().eq([nack(1), nack(3)]));
        publishes.note_sent(|| 1);
        assert_eq!(publishes.confirm(1, 0, true), Some(Method::BasicAck { delivery_tag: 4, flags: 0 }));
        assert_eq!(publishes.confirm(1, 0, true), None);
    }

    #[test]
    fn a_multiple_confirm_of_tag_zero_settles_all() {
        let mut publishes = confirming();
        (1..=3).for_each(|number| publishes.note_sent(|| number));
        let flags = flag::MULTIPLE;
        assert_eq!(publishes.confirm(0, flags, false), Some(Method::BasicNack { delivery_tag: 3, flags }));
        assert!(!publishes.awaits_confirms());
    }

    #[test]
    fn without_confirms_nothing_is_numbered() {
        for (mode, is_uncommitted) in [(Mode::Plain, false), (Mode::Transaction, true)] {
            let mut publishes = Publishes { mode, ..Publishes::default() };
            publishes.note_sent(|| panic!("a number was taken"));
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
        assert_eq!(usage.unfinished(), 0);
    }

    #[test]
    fn a_message_that_is_too_large_names_the_lower_limit() {
        let limits = Limits { message_size: 100, buffer_total: 50, ..Limits::default() };
        assert_eq!(check_body_size(50, &limits), Ok(()));
        assert!(check_body_size(51, &limits).unwrap_err().reply.text.ends_with("50 (limits.buffer_total)"));
    }
}
