//! Messages on their way to a consumer, or in answer to basic.get.

use super::publish::MOST_RUNS;
use super::vetting::{Amendment, Ruling};
use super::{ConsumerState, Mode};
use crate::client::Notice;
use crate::frame::{Method, MethodId, code, flag};
use crate::link::{Class, Role};
use crate::message::{Content, Message};
use crate::policy::{CloseOrigin, Delivery, Direction, Reply};
use crate::{ChannelId, ConsumerId, Core, LaneId, Policy, Time};

/// What the core needs of a basic.deliver or basic.get-ok.
#[derive(Clone, Copy)]
struct Arrival {
    broker_tag: u64,
    consumer: Option<ConsumerId>,
    is_get: bool,
    no_ack: bool,
}

impl<P: Policy> Core<P> {
    /// Returns the message, and until when, if a plugin holds it.
    #[inline]
    pub(crate) fn deliver(
        &mut self,
        id: ChannelId,
        lane: LaneId,
        content: Content,
        vetted: bool,
    ) -> Option<(Box<Message>, Time)> {
        let method = Method::parse(content.method).ok()?;
        let arrival = self.arrival(id, method)?;
        if !self.wants_delivery(id, arrival) {
            self.withhold(id, lane, arrival);
            return None;
        }
        if vetted || (!self.interests.deliveries && self.interests.methods.is_empty()) {
            self.hand_over(id, lane, arrival, content);
            return None;
        }
        let (amendment, hold) = match self.vet_delivery(id, arrival, method, &content) {
            Ruling::Pass(amendment, hold) => (amendment, hold),
            // The queue no longer has it, so holding it back would destroy it.
            _ if arrival.no_ack => (None, Time::ZERO),
            Ruling::Void => {
                self.withhold(id, lane, arrival);
                return None;
            }
            Ruling::Reject { reply, requeue } => {
                if let Some(consumer) = arrival.consumer.and_then(|id| self.census.consumers.get_mut(id)) {
                    consumer.note_delivery(content.properties);
                }
                self.reject_delivery(id, lane, arrival, reply, requeue);
                return None;
            }
        };
        let content = match &amendment {
            Some(amendment) => amendment.apply(content),
            None => content,
        };
        if !hold.is_zero() {
            return Some((content.into_owned(), self.now + hold));
        }
        self.hand_over(id, lane, arrival, content);
        None
    }

    #[inline(always)]
    fn arrival(&self, id: ChannelId, method: Method) -> Option<Arrival> {
        let channel = &self.census.channels[id];
        match method {
            Method::BasicDeliver { tag, delivery_tag: broker_tag, .. } => {
                let consumer = channel.consumers.get(tag).copied();
                let no_ack = consumer.is_some_and(|consumer| self.census.consumers[consumer].no_ack());
                Some(Arrival { broker_tag, consumer, is_get: false, no_ack })
            }
            Method::BasicGetOk { delivery_tag: broker_tag, .. } => {
                let Method::BasicGet { flags, .. } = channel.request.as_ref()?.method()? else { return None };
                Some(Arrival { broker_tag, consumer: None, is_get: true, no_ack: flags & flag::GET_NO_ACK != 0 })
            }
            _ => None,
        }
    }

    /// Whether the client could still use it. A no-ack delivery is sent while there is any chance.
    #[inline]
    fn wants_delivery(&self, id: ChannelId, arrival: Arrival) -> bool {
        let channel = &self.census.channels[id];
        let client = &self.census.clients[channel.client];
        match arrival {
            Arrival { is_get: true, no_ack, .. } => client.listens() && (no_ack || !channel.ending.releasing),
            Arrival { no_ack: true, .. } => client.is_present() && !channel.ending.asked,
            _ => client.is_present() && !channel.ending.sealed,
        }
    }

    /// The broker requeues it when the lane closes.
    fn withhold(&mut self, id: ChannelId, lane: LaneId, arrival: Arrival) {
        self.lanes[lane].holds_deliveries |= !arrival.no_ack;
        if arrival.is_get && self.take_request(id).is_some() && self.census.channels[id].ending.notice.is_some() {
            self.mute(id);
        }
    }

    fn vet_delivery(&mut self, id: ChannelId, arrival: Arrival, mut method: Method, content: &Content) -> Ruling {
        let (consumer_tag, flags) = match method {
            Method::BasicDeliver { tag, flags, .. } => (Some(tag), flags),
            Method::BasicGetOk { flags, .. } => (None, flags),
            _ => (None, 0),
        };
        let queue = match arrival.consumer {
            Some(consumer) => self.census.consumers[consumer].queue.clone(),
            None => {
                let request = self.census.channels[id].request.as_ref().filter(|_| arrival.is_get);
                request.and_then(|request| request.method()?.queue()).unwrap_or_default().into()
            }
        };
        let route = method.route_mut().map_or((&[][..], &[][..]), |(exchange, key)| (*exchange, *key));
        let (delivery_tag, redelivered) = (self.census.channels[id].unacked.next(), flags & flag::REDELIVERED != 0);
        self.vet_message(
            id,
            content,
            route,
            Some(Delivery { queue: &queue, consumer_tag, delivery_tag, redelivered, no_ack: arrival.no_ack }),
        )
    }

    fn reject_delivery(&mut self, id: ChannelId, lane: LaneId, arrival: Arrival, reply: Reply, requeue: bool) {
        let channel = &self.census.channels[id];
        let consumer = arrival.consumer.and_then(|id| self.census.consumers.get(id));
        // Any publisher can make a queue look like a stream, and its message must still be got rid of.
        let (from_stream, may_be_stream) =
            consumer.map_or((false, false), |it| (it.traits.stream && !it.guesses_stream, it.guesses_stream));
        let asked = channel.request.as_ref().map(|request| request.id());
        let transactional = channel.mode == Mode::Transaction || asked == Some(MethodId::TX_SELECT);
        if transactional || from_stream || channel.ending.sealed {
            self.close_channel(id, Notice::of(reply), CloseOrigin::Plugin);
            return self.withhold(id, lane, arrival);
        }
        if may_be_stream && channel.side_lane == Some(lane) {
            self.withhold(id, lane, arrival);
            return self.unshare_stream(id);
        }
        // The recover requeues it, and a reject would then name an unknown tag.
        if asked == Some(MethodId::BASIC_RECOVER) {
            return;
        }
        self.send_settlement(lane, &Method::BasicReject { delivery_tag: arrival.broker_tag, flags: requeue.into() });
        if arrival.is_get && self.take_request(id).is_some() {
            self.tell(id, &Method::BasicGetEmpty { reserved: &[] });
        }
    }

    #[inline]
    fn hand_over(&mut self, id: ChannelId, lane: LaneId, arrival: Arrival, content: Content) {
        let channel = &mut self.census.channels[id];
        let client = channel.client;
        let tag = match arrival.no_ack {
            true => channel.unacked.skip(),
            false => channel.unacked.issue(arrival.broker_tag, arrival.consumer),
        };
        let scattered = channel.unacked.run_count() > MOST_RUNS;
        if let Some(consumer) = arrival.consumer.and_then(|consumer| self.census.consumers.get_mut(consumer)) {
            if consumer.unacked == 0 {
                consumer.progress_at = self.now;
            }
            consumer.unacked += u64::from(!arrival.no_ack);
            consumer.note_delivery(content.properties);
            debug_assert!(consumer.state != ConsumerState::Detached);
        }
        if arrival.is_get {
            self.take_request(id);
        }
        let state = &mut self.census.clients[client];
        state.delivered += 1;
        self.tally.count(Direction::ToClient, content.size);
        let overrun = state.socket.outbox.len() + state.parked_bytes > self.settings.limits.buffer_per_client;
        if tag == arrival.broker_tag {
            self.send_content_to_client(id, content);
        } else {
            let mut method = std::mem::take(&mut self.scratch);
            retag(content.method, tag, &mut method);
            let properties = content.properties;
            self.send_content_to_client(id, content.amended(&method, properties, None));
            self.scratch = method;
        }
        if overrun {
            self.drop_if_overrun(id, lane);
        }
        if scattered {
            let notice = Notice::general(code::PRECONDITION_FAILED, "too many deliveries await their acks");
            self.close_channel(id, notice, CloseOrigin::Broker);
        }
    }

    /// A link shared by consumers cannot be paused for one of them.
    pub(crate) fn drop_if_overrun(&mut self, id: ChannelId, lane: LaneId) {
        if self.links[self.lanes[lane].link].role == Role::Shared(Class::Consumers) {
            let notice = Notice::general(code::RESOURCE_ERROR, "unread deliveries exceed limits.buffer_per_client");
            self.dismiss(self.census.channels[id].client, &notice);
        }
    }

    #[inline(always)]
    pub(super) fn send_content_to_client(&mut self, id: ChannelId, content: Content) {
        let (client, number) = (self.census.channels[id].client, self.census.channels[id].number);
        let renames = self.census.clients[client].renames();
        let renamed = renames.and_then(|journal| Amendment::renaming(&content, |name| journal.client_name(name)));
        let content = match &renamed {
            Some(renamed) => renamed.apply(content),
            None => content,
        };
        self.tap(client, number, Direction::ToClient, content.method, Some(content.size));
        let client = &mut self.census.clients[client];
        if client.socket.outbox.is_empty() {
            client.wrote_at = self.now;
        }
        let frame_max = client.socket.frame_max;
        client.socket.write(&mut self.actions, |outbox| content.write_to(outbox, number, frame_max));
    }
}

pub(super) fn retag(payload: &[u8], tag: u64, out: &mut Vec<u8>) {
    out.clear();
    if let Ok(mut method) = Method::parse(payload) {
        if let Method::BasicDeliver { delivery_tag, .. } | Method::BasicGetOk { delivery_tag, .. } = &mut method {
            *delivery_tag = tag;
        }
        method.encode(out);
    }
}
