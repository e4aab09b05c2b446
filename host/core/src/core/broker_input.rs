//! Takes each frame from a broker to whoever owns its lane.

use super::{Core, Policy};
use crate::channel::handlers::{consume, deliver, publish, request};
use crate::client::restore;
use crate::close_reason::CloseReason;
use crate::frame::{Frame, Kind, Method, MethodId, Parsed};
use crate::id::{ChannelId, LaneId, LinkId, Task, Time};
use crate::link::{DelayedFrame, LinkState, Owner, Requester};
use crate::message::{Content, Message};
use crate::policy::Cause;
use crate::pool::{dial, lifecycle};
use crate::rabbitmq::LARGEST_PAYLOAD;

impl<P: Policy> Core<P> {
    /// Handles the first frame or message of `bytes` and takes it off. False if it is not whole.
    #[inline]
    pub(super) fn link_input(&mut self, id: LinkId, bytes: &mut &[u8]) -> bool {
        let Some(link) = self.pools.links().find(id).filter(|link| link.state() != LinkState::Ended) else {
            *bytes = &[];
            return true;
        };
        let handled = match Frame::parse(bytes, LARGEST_PAYLOAD.max(link.socket().frame_max())) {
            Ok(Parsed::Missing(_)) => return false,
            Ok(Parsed::Frame(frame, rest)) => {
                *bytes = rest;
                self.link_frame(id, frame, bytes)
            }
            Err(_) if link.is_dialling() => {
                Err("it does not speak AMQP 0-9-1; check the port and amqp or amqps".into())
            }
            Err(why) => Err(why.to_string()),
        };
        if let Err(why) = handled {
            self.drop_link(id, &Cause::Dropped(format!("bad data from the broker: {why}")));
        }
        self.apply_plugin_actions();
        true
    }

    #[inline(always)]
    fn link_frame<'a>(&mut self, id: LinkId, frame: Frame<'a>, rest: &mut &'a [u8]) -> Result<(), String> {
        let parse = || Method::parse(frame.payload).map_err(|why| why.to_string());
        let links = self.pools.links_mut();
        match (frame.kind, links[id].lanes().get(frame.channel)) {
            (Kind::Heartbeat, _) => {}
            _ if frame.channel == 0 => self.connection_method(id, parse()?),
            (_, None) => {}
            (_, Some(lane)) if links[lane].is_assembling() => {
                if let Some(mut assembly) = links[lane].assemble(frame)? {
                    self.message_arrives(lane, assembly.content());
                }
            }
            (Kind::Header | Kind::Body, _) => return Err("content without a method".into()),
            (Kind::Method, Some(lane)) => match MethodId::of(frame.payload) {
                MethodId::BASIC_DELIVER | MethodId::BASIC_RETURN | MethodId::BASIC_GET_OK => {
                    match Content::following(frame, rest, LARGEST_PAYLOAD) {
                        Some((content, after)) => {
                            *rest = after;
                            self.message_arrives(lane, content);
                        }
                        None => links[lane].start_message(frame.payload),
                    }
                }
                _ => match parse()? {
                    Method::ChannelClose { code, text, class, method } => {
                        self.broker_closes_lane(lane, CloseReason::received(code, text, class, method));
                    }
                    Method::ChannelCloseOk {} => {
                        let closed = links.take_close_ok(lane, &mut self.cx);
                        self.lane_closed(lane, closed);
                    }
                    method if links[lane].delayed().is_empty() => self.lane_method(lane, method),
                    _ => self.delay(lane, DelayedFrame::Method(frame.payload.to_vec())),
                },
            },
        }
        Ok(())
    }

    fn connection_method(&mut self, id: LinkId, method: Method) {
        let link = &mut self.pools.links_mut()[id];
        match method {
            Method::ConnectionClose { code, text, class, method } => {
                link.socket_mut().send(&mut self.cx.actions, 0, &Method::ConnectionCloseOk {});
                let CloseReason { reply, about } = *CloseReason::received(code, text, class, method);
                self.end_link(id, &Cause::Closed(reply), about);
                if self.pools.links()[id].socket().unsent() == 0 {
                    self.drop_link(id, &Cause::Drained);
                }
            }
            _ if link.is_dialling() => {
                dial::handshake(&mut self.pools, id, method, &mut self.clients, &mut self.cx)
                    .unwrap_or_else(|cause| self.drop_link(id, &cause));
            }
            Method::ConnectionCloseOk {} if link.state() == LinkState::Closing => self.drop_link(id, &Cause::Drained),
            Method::ConnectionBlocked { reason } => self.link_blocked(id, reason),
            Method::ConnectionUnblocked {} => lifecycle::unblock(&mut self.pools, id, &mut self.clients, &mut self.cx),
            Method::UpdateSecretOk {} if let Some(owner) = link.owner() => {
                self.clients[owner].session_mut().secret_accepted(&mut self.cx);
            }
            _ => {}
        }
    }

    fn link_blocked(&mut self, id: LinkId, reason: &[u8]) {
        if !lifecycle::block(&mut self.pools, id, reason, &mut self.clients, &mut self.cx) {
            return;
        }
        for lane in self.pools.links()[id].lanes().ids() {
            match self.pools.links()[lane].channel().filter(|_| self.has_publishes_in_flight(lane)) {
                Some(channel) => self.with_channel(channel, |_, env| env.pool.alarm_mut().wait(env.session, env.cx)),
                None => self.cx.schedule(Task::Lane(lane)),
            }
        }
    }

    #[inline]
    fn lane_method(&mut self, id: LaneId, method: Method) {
        let lane = &mut self.pools.links_mut()[id];
        match (method, lane.channel()) {
            (Method::BasicAck { delivery_tag, flags } | Method::BasicNack { delivery_tag, flags }, Some(channel)) => {
                let ack = method.id() == MethodId::BASIC_ACK;
                self.with_channel(channel, |it, env| publish::confirm(it, id, delivery_tag, flags, ack, env));
            }
            (Method::BasicCancel { tag, .. }, Some(channel)) => {
                self.with_channel(channel, |channel, env| consume::cancelled_by_broker(channel, tag, env));
            }
            _ => {
                let Some(requester) = lane.pending_mut().take_answer(method.id(), self.cx.now) else { return };
                if !lane.is_open() {
                    self.cx.schedule(Task::Lane(id));
                }
                match lane.owner() {
                    Some(Owner::Channel(channel)) => {
                        self.with_channel(channel, |channel, env| request::answer(channel, requester, id, method, env));
                    }
                    Some(Owner::Replay(client)) if requester == Requester::Replay => {
                        self.with_client(client, |client, env| restore::answered(client, method, env));
                    }
                    _ => {}
                }
            }
        }
    }

    #[inline]
    fn throttled_until(&self, channel: ChannelId) -> Time {
        self.clients[self.clients.channels()[channel].client()].session().flow().throttled_until()
    }

    #[inline(always)]
    fn message_arrives(&mut self, id: LaneId, content: Content) {
        let lane = &self.pools.links()[id];
        let is_throttled = MethodId::of(content.method) != MethodId::BASIC_RETURN
            && lane.channel().is_some_and(|channel| self.throttled_until(channel) > self.cx.now);
        if lane.delayed().is_empty() && !is_throttled {
            self.lane_message(id, content, false);
        } else {
            self.delay(id, DelayedFrame::Message(content.into_owned()));
        }
    }

    #[inline]
    fn lane_message(&mut self, id: LaneId, content: Content, is_filtered: bool) {
        let (lane, method) = (&mut self.pools.links_mut()[id], MethodId::of(content.method));
        if method == MethodId::BASIC_GET_OK && !is_filtered {
            lane.pending_mut().take_answer(method, self.cx.now);
            self.cx.schedule(Task::Lane(id));
        }
        let Some(channel) = lane.channel() else { return };
        if method == MethodId::BASIC_RETURN {
            self.with_channel(channel, |channel, env| publish::pass_return(channel, content, env));
        } else if let Some((message, until)) = self.deliver(channel, id, content, is_filtered) {
            self.pools.links_mut()[id].delayed_mut().delay_until(until);
            self.delay(id, DelayedFrame::Filtered(message));
        }
    }

    /// Returns the message, and until when, if a plugin delays it.
    #[inline(always)]
    fn deliver(
        &mut self,
        id: ChannelId,
        lane: LaneId,
        content: Content,
        is_filtered: bool,
    ) -> Option<(Box<Message>, Time)> {
        let method = Method::parse(content.method).ok()?;
        if is_filtered || (!self.cx.interests.deliveries && self.cx.interests.methods.is_empty()) {
            return self.with_channel(id, |channel, env| {
                let arrival = deliver::accept(channel, lane, method, env)?;
                deliver::forward(channel, lane, arrival, content, env);
                None
            });
        }
        let (arrival, verdict) = self.with_channel(id, |channel, env| {
            deliver::accept(channel, lane, method, env)
                .map(|it| (it, deliver::filter(channel, it, method, &content, env)))
        })?;
        if verdict.is_some() {
            self.apply_plugin_actions();
        }
        self.with_channel(id, |channel, env| deliver::apply_verdict(channel, verdict, lane, arrival, content, env))
    }

    fn delay(&mut self, id: LaneId, frame: DelayedFrame) {
        if let Some(channel) = self.pools.links()[id].channel() {
            self.with_channel(channel, |_, env| deliver::delay(id, frame, env));
        }
    }

    /// Passes on what has waited long enough; on a lane that is closing, everything.
    pub(super) fn run_delayed(&mut self, id: LaneId) {
        while let Some(channel) = self.pools.links()[id].channel()
            && let Some(frame) = self.with_channel(channel, |_, env| deliver::take_delayed(id, env))
        {
            match frame {
                DelayedFrame::Method(payload) => {
                    Method::parse(&payload).into_iter().for_each(|it| self.lane_method(id, it))
                }
                DelayedFrame::Message(mut message) => self.lane_message(id, message.content(), false),
                DelayedFrame::Filtered(mut message) => self.lane_message(id, message.content(), true),
            }
            self.with_channel(channel, |_, env| env.links.resume_reading(env.session, env.cx));
            self.apply_plugin_actions();
        }
    }
}
