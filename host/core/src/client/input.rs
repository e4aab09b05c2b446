//! Checks each frame from a client. Whatever would make a broker close the connection stops here.

use super::{Notice, Phase};
use crate::channel::{Channel, Command, Pin, Request, Settlement};
use crate::frame::{Frame, Kind, Method, MethodId, Parsed, Properties, Publish, code, flag};
use crate::message::{Assembly, Content};
use crate::policy::{CloseOrigin, Direction};
use crate::{ChannelId, ClientId, Core, Policy};

type Checked<T = ()> = Result<T, Box<Notice>>;

impl<P: Policy> Core<P> {
    /// Handles the first frame or message of `bytes` and returns the rest, or None if it is not whole.
    #[inline]
    pub(crate) fn client_input<'a>(&mut self, id: ClientId, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let client = &mut self.census.clients[id];
        if client.garbled || client.phase == Phase::Done {
            return Some(&[]);
        }
        // Like RabbitMQ, allow a payload of frame_max, which some libraries send.
        let (frame, rest) = match Frame::parse(bytes, client.socket.frame_max) {
            Ok(Parsed::Frame(frame, rest)) => (frame, rest),
            Ok(Parsed::Missing(_)) => return None,
            Err(why) => {
                client.garbled = true;
                self.dismiss(id, &Notice::general(code::FRAME_ERROR, why));
                return Some(&[]);
            }
        };
        Some(self.client_frame(id, frame, rest).unwrap_or_else(|notice| {
            self.dismiss(id, &notice);
            rest
        }))
    }

    #[inline]
    fn client_frame<'a>(&mut self, id: ClientId, frame: Frame<'a>, rest: &'a [u8]) -> Checked<&'a [u8]> {
        let client = &self.census.clients[id];
        if frame.channel == 0 {
            return self.connection_frame(id, frame).map(|()| rest);
        }
        if !client.is_present() && client.phase != Phase::Salvaging {
            return Ok(rest);
        }
        let channel = client.channel(frame.channel);
        match (frame.kind, channel) {
            (Kind::Heartbeat, _) => {
                return Err(Notice::general(code::UNEXPECTED_FRAME, "type 8, a heartbeat, belongs on channel 0"));
            }
            (_, Some(channel)) if self.census.channels[channel].assembly.is_some() => self.assemble(channel, frame)?,
            (Kind::Method, Some(channel)) if MethodId::of(frame.payload) == MethodId::BASIC_PUBLISH => {
                check_publish(frame.payload)?;
                if let Some((content, after)) = Content::following(frame, rest, client.socket.frame_max) {
                    if self.check_content(channel, &content)? {
                        self.offer_publish(channel, content);
                    }
                    return Ok(after);
                }
                let assembly = Assembly::start(frame.payload);
                self.census.clients[id].assembling_bytes += assembly.message.weight();
                self.census.channels[channel].assembly = Some(assembly);
            }
            (Kind::Method, _) => self.channel_method(id, channel, frame)?,
            _ => return Err(Notice::general(code::UNEXPECTED_FRAME, "expected method frame, got non method frame")),
        }
        Ok(rest)
    }

    pub(super) fn parse_method<'a>(&self, payload: &'a [u8]) -> Checked<Method<'a>> {
        let about = MethodId::of(payload);
        Method::parse_checked(payload, self.settings.limits.table_depth)
            .map_err(|why| Notice::error(code::FRAME_ERROR, about, format_args!("cannot decode {about}: {why}")))
    }

    fn connection_frame(&mut self, id: ClientId, frame: Frame) -> Checked {
        match frame.kind {
            Kind::Heartbeat => return Ok(()),
            Kind::Method => {}
            _ => return Err(Notice::general(code::UNEXPECTED_FRAME, "content on channel 0")),
        }
        let method = self.parse_method(frame.payload)?;
        self.tap_from_client(id, 0, frame.payload, None);
        match (self.census.clients[id].phase, method) {
            (Phase::Open | Phase::Draining, Method::ConnectionClose { .. }) => self.leave(id, Phase::Leaving),
            (Phase::Dismissed | Phase::Salvaging, Method::ConnectionClose { .. }) => {
                self.send_to_client(id, 0, &Method::ConnectionCloseOk {});
                self.leave(id, Phase::Done);
            }
            (Phase::Dismissed | Phase::Salvaging, Method::ConnectionCloseOk {}) => self.leave(id, Phase::Done),
            (Phase::Open | Phase::Draining, Method::UpdateSecret { secret, reason }) => {
                self.update_secret(id, secret, reason)?
            }
            (Phase::Open | Phase::Draining, _) => {
                let detail = "unexpected method in connection state running";
                return Err(Notice::error(code::CHANNEL_ERROR, method.id(), detail));
            }
            _ => {}
        }
        Ok(())
    }

    fn channel_method(&mut self, id: ClientId, channel: Option<ChannelId>, frame: Frame) -> Checked {
        let method = self.parse_method(frame.payload)?;
        self.tap_from_client(id, frame.channel, frame.payload, None);
        let salvaging = self.census.clients[id].phase == Phase::Salvaging;
        if let (Some(settlement), Some(channel)) = (Settlement::of(method), channel) {
            let settlement = settlement.sent_after(self.census.channels[channel].unacked.last);
            self.offer(channel, Command::Settle(settlement));
            return Ok(());
        }
        match (method, channel) {
            _ if salvaging => {}
            (Method::ChannelOpen { .. }, _) => self.open_channel(id, channel, frame)?,
            (Method::ChannelClose { code, text, class, method }, _) => {
                self.vet_connection_method(id, frame);
                self.client_closes(id, frame.channel, &Notice::received(code, text, class, method).reply)?;
            }
            (_, None) => return Err(Notice::error(code::CHANNEL_ERROR, method.id(), "expected 'channel.open'")),
            (Method::ChannelCloseOk {}, Some(channel)) if self.census.channels[channel].ending.told => {
                self.vet_connection_method(id, frame);
                self.remove_channel(channel);
            }
            (_, Some(channel)) if self.census.channels[channel].ending.sealed => {}
            (_, Some(channel)) => {
                check_request(method)?;
                self.offer(channel, Command::Request(Request::new(method)));
            }
        }
        Ok(())
    }

    fn open_channel(&mut self, id: ClientId, existing: Option<ChannelId>, frame: Frame) -> Checked {
        if let Some(existing) = existing {
            // After crossed closes some libraries take our close-ok as the end, and never send theirs.
            let ending = &self.census.channels[existing].ending;
            if !(ending.told && ending.asked) {
                return Err(Notice::error(code::CHANNEL_ERROR, MethodId::CHANNEL_OPEN, "second 'channel.open' seen"));
            }
            self.remove_channel(existing);
        }
        if let Some(reply) = self.vet_connection_method(id, frame) {
            return Err(Box::new(Notice { reply, about: MethodId::CHANNEL_OPEN }));
        }
        let client = &mut self.census.clients[id];
        if client.channels.len() >= client.channel_max.into() {
            let most = client.channel_max;
            let detail = format!("number of channels opened ({most}) has reached the negotiated channel_max ({most})");
            return Err(Notice::general(code::NOT_ALLOWED, detail));
        }
        let channel = self.census.channels.insert(Channel::new(id, frame.channel));
        client.add_channel(frame.channel, channel);
        if client.is_pinned() {
            self.pin(channel, Pin::Connection);
        }
        self.shared.metrics.channels.inc();
        self.tell(channel, &Method::ChannelOpenOk { reserved: &[] });
        Ok(())
    }

    /// Shows the policy a method that opens or closes a channel, and returns its refusal.
    fn vet_connection_method(&mut self, id: ClientId, frame: Frame) -> Option<crate::policy::Reply> {
        self.refusal_of(id, frame.channel, Direction::ToBroker, frame.payload)
    }

    /// False if the message is not to be passed on.
    #[inline(always)]
    fn check_content(&mut self, channel: ChannelId, content: &Content) -> Checked<bool> {
        let limits = &self.settings.limits;
        if let Err(why) = Properties::check(content.properties, limits.table_depth) {
            // RabbitMQ's channel crashes on these, and so this is its code.
            return Err(Notice::general(code::INTERNAL_ERROR, format_args!("malformed message properties: {why}")));
        }
        let most = limits.message_size.min(limits.buffer_total as u64);
        if content.size > most {
            let limit = if most == limits.message_size { "message_size" } else { "buffer_total" };
            let detail =
                format!("message size {} is larger than configured max size {most} (limits.{limit})", content.size);
            let notice = Notice::error(code::PRECONDITION_FAILED, MethodId::BASIC_PUBLISH, detail);
            if !self.census.channels[channel].ending.sealed {
                self.close_channel(channel, notice, CloseOrigin::Broker);
            }
        }
        Ok(!self.census.channels[channel].ending.sealed)
    }

    fn assemble(&mut self, id: ChannelId, frame: Frame) -> Checked {
        let channel = &mut self.census.channels[id];
        let Some(mut assembly) = channel.assembly.take() else { return Ok(()) };
        let client = channel.client;
        self.census.clients[client].assembling_bytes -= assembly.message.weight();
        // We refuse a message at its header, sooner than a broker, so the answer may come mid-body.
        if assembly.discarded && frame.kind == Kind::Method && MethodId::of(frame.payload) == MethodId::CHANNEL_CLOSE_OK
        {
            return self.channel_method(client, Some(id), frame);
        }
        assembly
            .take(frame)
            .map_err(|expected| Notice::error(code::UNEXPECTED_FRAME, MethodId::BASIC_PUBLISH, expected))?;
        if frame.kind == Kind::Header {
            assembly.discarded = !self.check_content(id, &assembly.message.content())?;
        }
        if assembly.is_whole() {
            if !assembly.discarded {
                self.offer_publish(id, assembly.message.content());
            }
            return Ok(());
        }
        let (client, limits) = (&mut self.census.clients[client], &self.settings.limits);
        // One message may be as large as its own limit allows; those on other channels share the rest.
        if client.assembling_bytes as u64 > limits.message_size.saturating_add(limits.buffer_per_client as u64) {
            let detail = "unfinished messages exceed limits.message_size plus limits.buffer_per_client";
            return Err(Notice::general(code::RESOURCE_ERROR, detail));
        }
        client.assembling_bytes += assembly.message.weight();
        self.census.channels[id].assembly = Some(assembly);
        Ok(())
    }
}

#[inline(always)]
fn check_publish(payload: &[u8]) -> Checked {
    let about = MethodId::BASIC_PUBLISH;
    match Publish::parse(payload) {
        Ok(publish) if publish.flags & flag::PUBLISH_IMMEDIATE == 0 => Ok(()),
        Ok(_) => Err(Notice::error(code::NOT_IMPLEMENTED, about, "immediate=true")),
        Err(why) => Err(Notice::error(code::FRAME_ERROR, about, format_args!("cannot decode {about}: {why}"))),
    }
}

/// Lets through the requests that a broker answers.
pub(crate) fn check_request(method: Method) -> Checked {
    let unsupported = |detail| Err(Notice::error(code::NOT_IMPLEMENTED, method.id(), detail));
    match method {
        Method::BasicQos { prefetch_size: 1.., .. } => unsupported("prefetch_size!=0"),
        Method::ChannelFlow { flags } if flags & flag::FLOW_ACTIVE == 0 => unsupported("active=false"),
        Method::BasicRecover { flags } | Method::BasicRecoverAsync { flags } if flags & flag::REQUEUE == 0 => {
            unsupported("requeue=false")
        }
        Method::BasicRecoverAsync { .. } => Ok(()),
        _ if method.id().answer().is_some() => Ok(()),
        _ => Err(Notice::error(code::COMMAND_INVALID, method.id(), "unimplemented method")),
    }
}
