//! Routes each frame from a broker to whoever owns its lane.

use super::lane::Parked;
use super::{Awaited, LaneState, LinkState, Owner, Role};
use crate::client::Notice;
use crate::frame::{Frame, Kind, Method, MethodId, Parsed};
use crate::message::{Assembly, Content};
use crate::policy::Cause;
use crate::timers::Timer;
use crate::{Core, LaneId, LinkId, Policy, Time, Work};

/// RabbitMQ sends a content header whole, however small frame_max is.
const LARGEST_PAYLOAD: u32 = 16 * 1024 * 1024;

impl<P: Policy> Core<P> {
    /// Handles the first frame or message of `bytes` and returns the rest, or None if it is not whole.
    #[inline]
    pub(crate) fn link_input<'a>(&mut self, id: LinkId, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let Some(link) = self.links.get(id).filter(|link| link.state != LinkState::Ended) else { return Some(&[]) };
        let handled = match Frame::parse(bytes, LARGEST_PAYLOAD.max(link.socket.frame_max)) {
            Ok(Parsed::Missing(_)) => return None,
            Ok(Parsed::Frame(frame, rest)) => self.link_frame(id, frame, rest),
            Err(_) if link.is_dialling() => {
                Err("it does not speak AMQP 0-9-1; check the port and amqp or amqps".into())
            }
            Err(why) => Err(why.to_string()),
        };
        Some(handled.unwrap_or_else(|why| {
            self.drop_link(id, &Cause::Dropped(format!("bad data from the broker: {why}")));
            &[]
        }))
    }

    #[inline]
    fn link_frame<'a>(&mut self, id: LinkId, frame: Frame<'a>, rest: &'a [u8]) -> Result<&'a [u8], String> {
        if frame.kind == Kind::Heartbeat {
            return Ok(rest);
        }
        if frame.channel == 0 {
            self.connection_method(id, Method::parse(frame.payload).map_err(|why| why.to_string())?);
            return Ok(rest);
        }
        let Some(lane) = self.links[id].lane(frame.channel) else { return Ok(rest) };
        if let Some(mut assembly) = self.lanes[lane].assembly.take() {
            assembly.take(frame)?;
            if assembly.is_whole() {
                self.message_arrives(lane, assembly.message.content());
            } else {
                self.lanes[lane].assembly = Some(assembly);
            }
            return Ok(rest);
        }
        if frame.kind != Kind::Method {
            return Err("content without a method".into());
        }
        if let MethodId::BASIC_DELIVER | MethodId::BASIC_RETURN | MethodId::BASIC_GET_OK = MethodId::of(frame.payload) {
            if let Some((content, after)) = Content::following(frame, rest, LARGEST_PAYLOAD) {
                self.message_arrives(lane, content);
                return Ok(after);
            }
            self.lanes[lane].assembly = Some(Assembly::start(frame.payload));
            return Ok(rest);
        }
        match Method::parse(frame.payload).map_err(|why| why.to_string())? {
            Method::ChannelClose { code, text, class, method } => {
                self.broker_closes_lane(lane, Notice::received(code, text, class, method));
            }
            Method::ChannelCloseOk {} => self.lane_closed(lane),
            _ if !self.lanes[lane].parked.is_empty() => self.park(lane, Parked::Method(frame.payload.to_vec()), false),
            method => self.lane_method(lane, method),
        }
        Ok(rest)
    }

    fn connection_method(&mut self, id: LinkId, method: Method) {
        let link = &self.links[id];
        match method {
            Method::ConnectionClose { code, text, class, method } => {
                self.broker_closes_link(id, &Notice::received(code, text, class, method));
            }
            _ if link.is_dialling() => self.link_handshake(id, method),
            Method::ConnectionCloseOk {} if link.state == LinkState::Closing => self.drop_link(id, &Cause::Drained),
            Method::ConnectionBlocked { reason } if link.state == LinkState::Open => self.link_blocked(id, reason),
            Method::ConnectionUnblocked {} => self.link_unblocked(id),
            Method::UpdateSecretOk {} => {
                if let Role::Private(client) = link.role {
                    self.secret_accepted(client);
                }
            }
            _ => {}
        }
    }

    fn lane_method(&mut self, id: LaneId, method: Method) {
        let lane = &mut self.lanes[id];
        match (method, lane.channel()) {
            (Method::BasicAck { delivery_tag, flags }, Some(channel)) => {
                self.confirmed(channel, id, delivery_tag, flags, true)
            }
            (Method::BasicNack { delivery_tag, flags }, Some(channel)) => {
                self.confirmed(channel, id, delivery_tag, flags, false)
            }
            (Method::BasicCancel { tag, .. }, Some(channel)) => self.broker_cancels(channel, tag),
            _ => {
                let Some(awaited) = lane.take_pending(method.id(), self.now) else { return };
                if lane.state != LaneState::Open {
                    self.work.push_back(Work::Lane(id));
                }
                match (lane.owner, awaited) {
                    (Some(Owner::Channel(channel)), Awaited::Client) => self.answered(channel, id, method),
                    (Some(Owner::Channel(channel)), Awaited::Routine) => self.work.push_back(Work::Channel(channel)),
                    (Some(Owner::Channel(_)), Awaited::Suspend(consumer)) => self.consumer_suspended(consumer),
                    (Some(Owner::Channel(channel)), chore) => self.chore_done(channel, chore),
                    (Some(Owner::Errand(client)), Awaited::Errand) => self.errand_answered(client, method),
                    _ => {}
                }
            }
        }
    }

    #[inline(always)]
    fn message_arrives(&mut self, id: LaneId, content: Content) {
        let lane = &self.lanes[id];
        if lane.parked.is_empty() && self.hold_on(id, content.method) <= self.now {
            if let Some(parked) = self.lane_message(id, content, false) {
                self.park(id, parked, true);
            }
        } else {
            self.park(id, Parked::Message { message: content.into_owned(), vetted: false }, false);
        }
    }

    /// Until when a delivery has to wait because its client is being slowed.
    #[inline]
    fn hold_on(&self, id: LaneId, method: &[u8]) -> Time {
        let channel = self.lanes[id].channel().filter(|_| MethodId::of(method) != MethodId::BASIC_RETURN);
        channel.map_or(Time::ZERO, |channel| self.census.clients[self.census.channels[channel].client].slowed_until)
    }

    /// Returns the message if a plugin holds it.
    #[inline]
    fn lane_message(&mut self, id: LaneId, content: Content, vetted: bool) -> Option<Parked> {
        let (lane, method) = (&mut self.lanes[id], MethodId::of(content.method));
        if method == MethodId::BASIC_GET_OK && !vetted {
            lane.take_pending(method, self.now);
            self.work.push_back(Work::Lane(id));
        }
        let channel = lane.channel()?;
        if method == MethodId::BASIC_RETURN {
            self.returned(channel, content);
            return None;
        }
        let (message, until) = self.deliver(channel, id, content, vetted)?;
        self.lanes[id].parked_until = until;
        Some(Parked::Message { message, vetted: true })
    }

    fn park(&mut self, id: LaneId, parked: Parked, first: bool) {
        let lane = &mut self.lanes[id];
        let Some(channel) = lane.channel() else { return };
        let client = &mut self.census.clients[self.census.channels[channel].client];
        let overrun = client.parked_bytes > self.settings.limits.buffer_per_client;
        client.parked_bytes += parked.weight();
        if lane.parked.is_empty() {
            self.work.push_back(Work::Lane(id));
        }
        if first {
            lane.parked.push_front(parked)
        } else {
            lane.parked.push_back(parked)
        }
        if overrun {
            self.drop_if_overrun(channel, id);
        }
    }

    /// Passes on what has waited long enough; on a lane that is closing, everything.
    pub(super) fn run_parked(&mut self, id: LaneId) {
        while let Some(channel) = self.lanes[id].channel().filter(|_| !self.lanes[id].parked.is_empty()) {
            let client = self.census.channels[channel].client;
            let lane = &mut self.lanes[id];
            let until = lane.parked_until.max(self.census.clients[client].slowed_until);
            if lane.state == LaneState::Open && until > self.now {
                return self.timers.arm(Timer::Lane(id), until);
            }
            let Some(parked) = lane.parked.pop_front() else { return };
            self.census.clients[client].parked_bytes -= parked.weight();
            match parked {
                Parked::Method(payload) => {
                    Method::parse(&payload).into_iter().for_each(|method| self.lane_method(id, method))
                }
                Parked::Message { mut message, vetted } => {
                    if let Some(again) = self.lane_message(id, message.content(), vetted) {
                        self.park(id, again, true);
                    }
                }
            }
            self.resume_reading(client);
        }
    }
}
