//! Publishes on their way to the broker, and their confirms and returns on the way back.

use super::hazard::pin_for_publish;
use super::vetting::{Amendment, Ruling};
use super::{Command, Mode};
use crate::buffer;
use crate::client::Notice;
use crate::frame::{Method, MethodId, Properties, Publish, code, flag};
use crate::journal::Journal;
use crate::ledger::Side;
use crate::message::Content;
use crate::policy::{CloseOrigin, Direction, Reply};
use crate::timers::Timer;
use crate::{ChannelId, Core, LaneId, Policy};

/// Open tags are kept as runs, so only a pathological order of settling comes near this.
pub(super) const MOST_RUNS: usize = 1 << 20;

impl<P: Policy> Core<P> {
    /// Returns the message if it has to wait.
    #[inline]
    pub(super) fn publish(&mut self, id: ChannelId, content: Content, vetted: bool) -> Option<Command> {
        let publish = Publish::parse(content.method).ok()?;
        if vetted || (!self.interests.publishes && self.interests.methods.is_empty()) {
            return self.forward_publish(id, publish, content);
        }
        let (amendment, hold) = match self.vet_message(id, &content, (publish.exchange, publish.routing_key), None) {
            Ruling::Pass(amendment, hold) => (amendment, hold),
            Ruling::Void => return None,
            Ruling::Reject { reply, .. } => {
                self.reject_publish(id, reply);
                return None;
            }
        };
        let content = match &amendment {
            Some(amendment) => amendment.apply(content),
            None => content,
        };
        if hold.is_zero() || self.stopping {
            return self.forward_publish(id, Publish::parse(content.method).ok()?, content);
        }
        self.census.channels[id].held_until = self.now + hold;
        self.timers.arm(Timer::Channel(id), self.now + hold);
        Some(Command::Publish { message: content.into_owned(), vetted: true })
    }

    fn reject_publish(&mut self, id: ChannelId, reply: Reply) {
        let channel = &mut self.census.channels[id];
        if channel.mode == Mode::Confirm {
            let delivery_tag = channel.confirms.skip();
            self.tell(id, &Method::BasicNack { delivery_tag, flags: 0 });
        } else {
            self.fail_channel(id, Box::new(Notice { reply, about: MethodId::BASIC_PUBLISH }), CloseOrigin::Plugin);
        }
    }

    #[inline]
    fn forward_publish(&mut self, id: ChannelId, publish: Publish, content: Content) -> Option<Command> {
        let client = self.census.channels[id].client;
        let pin = pin_for_publish(&self.census.clients[client].info, publish, content.properties);
        if let Some(pin) = pin {
            self.pin(id, pin);
        }
        let Some(lane) = self.lane_for_publish(id, content.size) else {
            return Some(Command::Publish { message: content.into_owned(), vetted: true });
        };
        let renames = self.census.clients[client].renames();
        let renamed = renames.and_then(|journal| with_broker_names(journal, &content));
        let content = match &renamed {
            Some(renamed) => renamed.apply(content),
            None => content,
        };
        if !self.fits_link(id, lane, content.header_len(), MethodId::BASIC_PUBLISH) {
            return None;
        }
        let (channel, state) = (&mut self.census.channels[id], &mut self.lanes[lane]);
        match channel.mode {
            Mode::Plain => {}
            Mode::Confirm => {
                state.confirm_number += 1;
                channel.confirms.issue(state.confirm_number, None);
            }
            Mode::Transaction => channel.tx_dirty = true,
        }
        state.risky |= pin.is_some();
        let link = state.link;
        self.census.clients[client].published += 1;
        self.tally.count(Direction::ToBroker, content.size);
        self.send_publish(lane, content);
        // Only those who add to a congestion wait for it, not those who published there earlier.
        if self.links[link].is_congested() {
            self.stall(client, link);
        }
        None
    }

    #[inline(always)]
    fn lane_for_publish(&mut self, id: ChannelId, size: u64) -> Option<LaneId> {
        let channel = &self.census.channels[id];
        let client = channel.client;
        // In an alarm, publishers wait here together instead of blocking one shared link after another.
        if self.blocked_links > 0
            && channel.pin.is_none()
            && self.pool_of(client).is_some_and(|pool| pool.blocked_links > 0)
        {
            self.await_all_clear(client);
            return None;
        }
        let Some(lane) = self.main_lane(id) else {
            self.note_waiting_publish(client);
            return None;
        };
        // Small messages are bounded by not reading their client; see `may_read`.
        let link = self.lanes[lane].link;
        if size > buffer::LARGE as u64 && self.links[link].is_congested() {
            self.stall(client, link);
            return None;
        }
        Some(lane)
    }

    /// The broker's basic.ack or basic.nack, in the client's numbers.
    pub(crate) fn confirmed(&mut self, id: ChannelId, lane: LaneId, tag: u64, flags: u8, ack: bool) {
        let channel = &mut self.census.channels[id];
        let multiple = flags & flag::MULTIPLE != 0;
        let tag = if multiple && tag == 0 { u64::MAX } else { tag };
        let Some(run) = channel.confirms.settle(Side::Broker, tag, multiple, drop) else { return };
        self.lanes[lane].note_confirm(ack, self.now);
        if channel.confirms.is_empty() {
            self.lanes[lane].risky = false;
            if self.lanes[lane].leave_by.is_some() {
                self.work.push_back(crate::Work::Channel(id));
            }
        }
        let scattered = channel.confirms.run_count() > MOST_RUNS;
        let delivery_tag = run.last(Side::Client);
        self.tell(
            id,
            &if ack { Method::BasicAck { delivery_tag, flags } } else { Method::BasicNack { delivery_tag, flags } },
        );
        if scattered {
            let notice = Notice::general(code::PRECONDITION_FAILED, "too many publishes await their confirms");
            self.fail_channel(id, notice, CloseOrigin::Broker);
        }
    }

    /// One nack each, because some libraries mishandle a multiple nack.
    pub(crate) fn nack_unconfirmed(&mut self, id: ChannelId) {
        for run in self.census.channels[id].confirms.take_all() {
            for delivery_tag in run.tags(Side::Client) {
                self.tell(id, &Method::BasicNack { delivery_tag, flags: 0 });
            }
        }
    }

    pub(crate) fn returned(&mut self, id: ChannelId, content: Content) {
        let client = self.census.channels[id].client;
        if self.census.clients[client].listens() && !self.is_refused(id, Direction::ToClient, content.method) {
            self.census.clients[client].unread_replies +=
                content.size as usize + content.header_len() + content.method.len();
            self.send_content_to_client(id, content);
        }
    }
}

#[cold]
fn with_broker_names(journal: &Journal, content: &Content) -> Option<Amendment> {
    Amendment::renaming(content, |name| journal.broker_name(name))
}

impl Amendment {
    /// Translates a queue's name where a message can hold one. None if it holds none.
    pub(super) fn renaming<'a>(content: &'a Content, translate: impl Fn(&[u8]) -> Option<&'a [u8]>) -> Option<Self> {
        let (mut method, mut properties) =
            (Method::parse(content.method).ok()?, Properties::parse(content.properties).ok()?);
        let (exchange, routing_key) = method.route_mut()?;
        let new_key = translate(routing_key).filter(|_| exchange.is_empty());
        let new_reply_to = properties.reply_to.and_then(translate);
        new_key.or(new_reply_to)?;
        *routing_key = new_key.unwrap_or(routing_key);
        properties.reply_to = new_reply_to.or(properties.reply_to);
        Some(Self { method: method.to_vec(), properties: properties.to_vec(), body: None })
    }
}
