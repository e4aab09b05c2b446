//! Takes each frame from a broker to whoever owns its lane.

use super::{Core, Policy};
use crate::channel::handlers::deliver::{self, Stage};
use crate::channel::handlers::{consume, publish, redeliver, request};
use crate::client::restore;
use crate::close_reason::CloseReason;
use crate::frame::{Frame, Kind, Method, MethodId, Parsed};
use crate::id::{ChannelId, LaneId, LinkId, Task, Time};
use crate::link::{DelayedFrame, LinkState, Owner, Requester};
use crate::message::Content;
use crate::policy::{Cause, Filtering};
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
        let is_dialling = link.is_dialling();
        let handled = match Frame::parse(bytes, LARGEST_PAYLOAD.max(link.socket().frame_max())) {
            Ok(Parsed::Missing(_)) => return false,
            Ok(Parsed::Frame(frame, _)) if self.deliver_batch(id, frame, bytes).is_some() => Ok(()),
            Ok(Parsed::Frame(frame, rest)) => {
                *bytes = rest;
                self.link_frame(id, frame, bytes)
            }
            Err(_) if is_dialling => Err("it does not speak AMQP 0-9-1; check the port and amqp or amqps".into()),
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
                if let Some(mut assembly) = links.assemble(lane, frame)? {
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
                        None => links.start_message(lane, frame.payload),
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
                    method if !self.must_wait(lane, method.id()) => self.lane_method(lane, method),
                    _ => self.delay(lane, DelayedFrame::Method(frame.payload.to_vec())),
                },
            },
        }
        Ok(())
    }

    /// A method keeps its place behind the deliveries that came before it.
    #[inline]
    fn must_wait(&self, id: LaneId, method: MethodId) -> bool {
        let lane = &self.pools.links()[id];
        let has_surplus = |channel| self.clients.channels()[channel].has_surplus_on(id);
        !lane.delayed().is_empty() || (redeliver::ends_deliveries(method) && lane.channel().is_some_and(has_surplus))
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
                self.with_channel(channel, |channel, env| consume::cancelled_by_broker(channel, id, tag, env));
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
            self.lane_message(id, content, Stage::New, Filtering::NEW);
        } else {
            self.delay(id, DelayedFrame::Message(content.into_owned()));
        }
    }

    #[inline]
    fn lane_message(&mut self, id: LaneId, content: Content, stage: Stage, filtering: Filtering) {
        let (lane, method) = (&mut self.pools.links_mut()[id], MethodId::of(content.method));
        if method == MethodId::BASIC_GET_OK && stage == Stage::New {
            lane.pending_mut().take_answer(method, self.cx.now);
            self.cx.schedule(Task::Lane(id));
        }
        match lane.channel() {
            None => {}
            Some(channel) if method == MethodId::BASIC_RETURN => {
                self.with_channel(channel, |channel, env| publish::pass_return(channel, content, env));
            }
            Some(channel) => _ = self.deliver(channel, id, content, stage, filtering),
        }
    }

    #[inline(always)]
    fn deliver(
        &mut self,
        id: ChannelId,
        lane: LaneId,
        content: Content,
        stage: Stage,
        filtering: Filtering,
    ) -> Option<()> {
        let method = Method::parse(content.method).ok()?;
        let resumed = match filtering.asking(self.cx.interests.deliveries || !self.cx.interests.methods.is_empty()) {
            Ok(resumed) => resumed,
            Err(mark) => {
                return self.with_channel(id, |channel, env| {
                    let (arrival, content) = deliver::accept(channel, lane, method, content, stage, env)?;
                    deliver::forward(channel, lane, arrival, content, mark, env);
                    Some(())
                });
            }
        };
        let (verdict, arrival, content) = self.with_channel(id, |channel, env| {
            let (arrival, content) = deliver::accept(channel, lane, method, content, stage, env)?;
            Some((deliver::filter(channel, arrival, method, &content, resumed, env), arrival, content))
        })?;
        if verdict.is_some() {
            self.apply_plugin_actions();
        }
        self.with_channel(id, |channel, env| deliver::apply_verdict(channel, verdict, lane, arrival, content, env));
        Some(())
    }

    fn delay(&mut self, id: LaneId, frame: DelayedFrame) {
        if let Some(channel) = self.pools.links()[id].channel() {
            self.with_channel(channel, |_, env| deliver::delay(id, frame, env));
        }
    }

    /// Passes on what has waited long enough; on a lane that is closing, everything.
    pub(super) fn run_delayed(&mut self, id: LaneId) {
        while let Some(channel) = self.pools.links()[id].channel() {
            if let Some(mut message) = self.with_channel(channel, |it, env| redeliver::take_surplus(it, id, env)) {
                self.lane_message(id, message.content(), Stage::Surplus, Filtering::NEW);
            } else {
                match self.with_channel(channel, |_, env| deliver::take_delayed(id, env)) {
                    None => return,
                    Some(DelayedFrame::Method(payload)) => {
                        Method::parse(&payload).into_iter().for_each(|it| self.lane_method(id, it))
                    }
                    Some(DelayedFrame::Message(mut it)) => {
                        self.lane_message(id, it.content(), Stage::New, Filtering::NEW)
                    }
                    Some(DelayedFrame::Filtered(mut it, fingerprint, filtering)) => {
                        self.lane_message(id, it.content(), Stage::Filtered(fingerprint), filtering);
                    }
                }
            }
            self.with_channel(channel, |_, env| env.links.resume_reading(env.session, env.cx));
            self.apply_plugin_actions();
        }
    }
}
