//! Shows frames and messages to the policy, and checks what it returns.

use std::time::Duration;

use super::delivery::retag;
use crate::client::Notice;
use crate::frame::{ContentHeader, Method, MethodId, Properties, code};
use crate::message::Content;
use crate::policy::{
    CloseOrigin, Delivery, Direction, MessageEvent, MessageVerdict, MethodEvent, MethodVerdict, Reply, Rewrite,
};
use crate::{ChannelId, ClientId, Core, Policy};

pub enum Ruling {
    /// Possibly with other contents, and possibly later.
    Pass(Option<Box<Amendment>>, Duration),
    Reject {
        reply: Reply,
        requeue: bool,
    },
    /// A plugin has closed the channel.
    Void,
}

pub struct Amendment {
    pub method: Vec<u8>,
    pub properties: Vec<u8>,
    pub body: Option<Vec<u8>>,
}

impl Amendment {
    pub fn apply<'a, 'b: 'a>(&'a self, content: Content<'b>) -> Content<'a> {
        content.amended(&self.method, &self.properties, self.body.as_deref())
    }
}

const PASS: Ruling = Ruling::Pass(None, Duration::ZERO);

impl<P: Policy> Core<P> {
    pub(super) fn verdict_on(
        &mut self,
        client: ClientId,
        number: u16,
        direction: Direction,
        payload: &[u8],
    ) -> MethodVerdict {
        if !self.interests.wants(direction, MethodId::of(payload)) {
            return MethodVerdict::Forward;
        }
        let client = &self.census.clients[client];
        let prefetch = client.channel(number).map_or(0, |id| self.census.channels[id].qos.per_consumer);
        self.policy.method(&MethodEvent { client: &client.info, channel: number, direction, prefetch, payload })
    }

    /// For the methods that cannot be replaced.
    pub(crate) fn refusal_of(
        &mut self,
        client: ClientId,
        number: u16,
        direction: Direction,
        payload: &[u8],
    ) -> Option<Reply> {
        match self.verdict_on(client, number, direction, payload) {
            MethodVerdict::Refuse(reply) => Some(reply),
            MethodVerdict::Forward | MethodVerdict::Replace(_) => None,
        }
    }

    /// Closes the channel, and says so, if a plugin refuses the method.
    pub(super) fn is_refused(&mut self, id: ChannelId, direction: Direction, payload: &[u8]) -> bool {
        let channel = &self.census.channels[id];
        let Some(reply) = self.refusal_of(channel.client, channel.number, direction, payload) else { return false };
        let notice = Box::new(Notice { reply, about: MethodId::of(payload) });
        match direction {
            Direction::ToBroker => self.fail_channel(id, notice, CloseOrigin::Plugin),
            Direction::ToClient => self.close_channel(id, notice, CloseOrigin::Plugin),
        }
        true
    }

    /// Like `is_refused`, for a message's method. A delivery is shown with the tag that its client will get.
    fn is_head_refused(&mut self, id: ChannelId, direction: Direction, payload: &[u8]) -> bool {
        if direction == Direction::ToBroker || !self.interests.wants(direction, MethodId::of(payload)) {
            return self.is_refused(id, direction, payload);
        }
        let mut shown = Vec::new();
        retag(payload, self.census.channels[id].unacked.next(), &mut shown);
        self.is_refused(id, direction, &shown)
    }

    /// Sends the client a method on one of its channels.
    pub(crate) fn tell(&mut self, id: ChannelId, method: &Method) {
        let channel = &self.census.channels[id];
        let (client, number) = (channel.client, channel.number);
        let closes = matches!(method, Method::ChannelClose { .. } | Method::ChannelCloseOk {});
        let over = channel.ending.told && method.id() != MethodId::CHANNEL_CLOSE_OK;
        if !self.census.clients[client].listens() || over || (channel.ending.muted && !closes) {
            return;
        }
        if self.interests.wants(Direction::ToClient, method.id()) {
            if closes {
                self.verdict_on(client, number, Direction::ToClient, &method.to_vec());
            } else if self.is_refused(id, Direction::ToClient, &method.to_vec())
                && method.id() != MethodId::CHANNEL_OPEN_OK
            {
                return self.mute(id);
            }
        }
        self.send_to_client(client, number, method);
    }

    /// `delivery` is None for a publish.
    pub(super) fn vet_message(
        &mut self,
        id: ChannelId,
        content: &Content,
        route: (&[u8], &[u8]),
        delivery: Option<Delivery>,
    ) -> Ruling {
        let (direction, wanted) = match delivery {
            None => (Direction::ToBroker, self.interests.publishes),
            Some(_) => (Direction::ToClient, self.interests.deliveries),
        };
        // It reaches the client even if its channel is closed over it, so it must pass every filter.
        let is_unstoppable = delivery.is_some_and(|delivery| delivery.no_ack);
        if !self.interests.methods.is_empty() && self.is_head_refused(id, direction, content.method) && !is_unstoppable
        {
            return Ruling::Void;
        }
        let channel = &self.census.channels[id];
        let event = MessageEvent {
            client: &self.census.clients[channel.client].info,
            channel: channel.number,
            exchange: route.0,
            routing_key: route.1,
            properties: content.properties,
            size: content.size,
            body: content.body(),
            delivery,
        };
        let ruling = match if wanted { self.policy.message(&event) } else { MessageVerdict::Forward } {
            MessageVerdict::Forward => PASS,
            MessageVerdict::Reject { reply, requeue } => Ruling::Reject { reply, requeue },
            MessageVerdict::Amend { rewrite, hold } => {
                match rewrite.map(|rewrite| self.check_rewrite(content.method, *rewrite)).transpose() {
                    Ok(amendment) => Ruling::Pass(amendment, hold.min(self.settings.limits.max_hold)),
                    Err(why) => {
                        let detail = format_args!("a plugin's change to the message is not valid: {why}");
                        Ruling::Reject {
                            reply: Notice::general(code::PRECONDITION_FAILED, detail).reply,
                            requeue: true,
                        }
                    }
                }
            }
        };
        self.obey_orders();
        if self.census.channels[id].ending.releasing && !is_unstoppable { Ruling::Void } else { ruling }
    }

    fn check_rewrite(&self, method: &[u8], rewrite: Rewrite) -> Result<Box<Amendment>, String> {
        let limits = &self.settings.limits;
        Properties::check(&rewrite.properties, limits.table_depth).map_err(|why| why.to_string())?;
        if rewrite.exchange.len() > 255 || rewrite.routing_key.len() > 255 {
            return Err("the exchange or routing key is longer than 255 bytes".into());
        }
        if ContentHeader::FIXED_LEN + rewrite.properties.len() > limits.frame_size as usize {
            return Err("the properties do not fit in a frame".into());
        }
        if rewrite.body.as_ref().is_some_and(|body| body.len() as u64 > limits.message_size) {
            return Err("the body is larger than limits.message_size".into());
        }
        let mut method = Method::parse(method).map_err(|why| why.to_string())?;
        if let Some((exchange, routing_key)) = method.route_mut() {
            (*exchange, *routing_key) = (&rewrite.exchange, &rewrite.routing_key);
        }
        Ok(Box::new(Amendment { method: method.to_vec(), properties: rewrite.properties, body: rewrite.body }))
    }
}
