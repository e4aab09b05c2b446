//! Takes each frame from a broker to whoever owns its lane, and sees lanes and links to their end.

use std::time::Duration;

use super::{Core, Policy};
use crate::channel::handlers::{consume, deliver, lane_loss, publish, request};
use crate::client::restore;
use crate::close_reason::CloseReason;
use crate::frame::{Frame, Kind, Method, MethodId, Parsed};
use crate::id::{ChannelId, ClientId, Endpoint, LaneId, LinkId, Task, Time};
use crate::link::{Closed, DelayedFrame, LinkState, Owner, Requester, Timeout};
use crate::message::{Content, Message};
use crate::policy::Cause;
use crate::pool::{Ending, Pool};
use crate::rabbitmq::LARGEST_PAYLOAD;
use crate::socket::Action;

/// For a client to read on, while no-ack deliveries are still on their way over a link that is drained.
const READER_TIMEOUT: Duration = Duration::from_secs(60);
const DRAIN_POLL: Duration = Duration::from_millis(10);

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
                if !self.pools.handshake(id, method, &mut self.clients, &mut self.cx) {
                    self.drop_link(id, &Cause::Dropped(format!("unexpected {} from the broker", method.id())));
                }
            }
            Method::ConnectionCloseOk {} if link.state() == LinkState::Closing => self.drop_link(id, &Cause::Drained),
            Method::ConnectionBlocked { reason } => self.link_blocked(id, reason),
            Method::ConnectionUnblocked {} => self.pools.unblock(id, &mut self.clients, &mut self.cx),
            Method::UpdateSecretOk {} if let Some(owner) = link.owner() => {
                self.clients[owner].session_mut().secret_accepted(&mut self.cx);
            }
            _ => {}
        }
    }

    fn link_blocked(&mut self, id: LinkId, reason: &[u8]) {
        if !self.pools.block(id, reason, &mut self.clients, &mut self.cx) {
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
            deliver::accept(channel, lane, method, env).map(|it| (it, deliver::filter(channel, it, &content, env)))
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

    pub(super) fn review_lane(&mut self, id: LaneId) {
        self.run_delayed(id);
        if let Some(channel) = self.pools.links()[id].channel() {
            self.with_channel(channel, |channel, env| lane_loss::leave_if_blocked(channel, id, env));
        }
        let (awaits_confirms, is_scarce) = (self.awaits_confirms(id), self.has_met_channel_limit(id));
        let closed = self.pools.links_mut().advance_close(id, awaits_confirms, is_scarce, &mut self.cx);
        self.lane_closed(id, closed);
    }

    fn awaits_confirms(&self, id: LaneId) -> bool {
        self.pools.links()[id].channel().is_some_and(|it| self.clients.channels()[it].publishes().awaits_confirms())
    }

    pub(super) fn has_publishes_in_flight(&self, id: LaneId) -> bool {
        let links = self.pools.links();
        links[id].channel().is_some_and(|channel| self.clients.channels()[channel].has_publishes_in_flight(id, links))
    }

    fn has_met_channel_limit(&self, id: LaneId) -> bool {
        self.pools.of_link(self.pools.links()[id].link()).is_some_and(Pool::has_met_channel_limit)
    }

    /// For a close that we began.
    fn lane_closed(&mut self, id: LaneId, closed: Closed) {
        match closed {
            Closed::NotYet => {}
            Closed::ForOwner => self.detach_lane(id),
            Closed::Fully => {
                let (lane, allows_spare) = (&self.pools.links()[id], !self.has_met_channel_limit(id));
                let (link, was_owned) = (lane.link(), lane.owner().is_some());
                self.pools.links_mut()[id].end();
                self.run_delayed(id);
                self.free_lane(id);
                if was_owned {
                    self.pools.links_mut().keep_spare(link, allows_spare, &mut self.cx);
                }
            }
        }
    }

    fn broker_closes_lane(&mut self, id: LaneId, reason: Box<CloseReason>) {
        let lane = &mut self.pools.links_mut()[id];
        if lane.is_crossed() {
            return;
        }
        let crossed_ours = lane.awaits_close_ok();
        lane.end();
        self.run_delayed(id);
        let lane = &self.pools.links()[id];
        match (lane.owner(), lane.pending().attaching().filter(|_| reason.about == MethodId::BASIC_CONSUME)) {
            (Some(Owner::Channel(channel)), Some(consumer))
                if !self.clients.channels()[channel].closing().is_released() =>
            {
                self.with_client(self.clients.channels()[channel].client(), |client, env| {
                    restore::attach_refused(client, (channel, consumer), id, &reason.reply, env);
                });
            }
            (Some(Owner::Channel(channel)), _) => {
                self.with_channel(channel, |channel, env| lane_loss::closed_by_broker(channel, id, reason, env));
            }
            (Some(Owner::Replay(client)), _) => {
                self.with_client(client, |it, env| restore::refused(it, &reason.reply, env))
            }
            (None, _) => {}
        }
        self.detach_lane(id);
        if self.pools.links_mut().answer_close(id, crossed_ours, &mut self.cx) == Closed::Fully {
            self.free_lane(id);
        }
    }

    pub(super) fn client_of(&self, id: LaneId) -> Option<ClientId> {
        self.clients.owner_of(&self.pools.links()[id])
    }

    pub(super) fn detach_lane(&mut self, id: LaneId) {
        if let Some(client) = self.client_of(id) {
            self.with_client(client, |client, env| client.detach_lane(id, env));
        }
    }

    fn free_lane(&mut self, id: LaneId) {
        self.detach_lane(id);
        self.pools.free_lane(id, &mut self.clients, &mut self.cx);
    }

    pub(super) fn link_timer(&mut self, id: LinkId) {
        match self.pools.links_mut()[id].run_timer(&mut self.cx) {
            None => {}
            Some(Timeout::NoAnswer) => self.drop_link(id, &Cause::timed_out()),
            Some(Timeout::Silent) => self.drop_link(id, &Cause::Silent),
            Some(Timeout::Idle) => self.pools.idle_timed_out(id, &mut self.clients, &mut self.cx),
            Some(Timeout::Draining) => self.advance_drain(id),
        }
    }

    /// Closes a link that is out of rotation once it has fallen quiet.
    fn advance_drain(&mut self, id: LinkId) {
        let (lanes, now) = (self.pools.links()[id].lanes().ids(), self.cx.now);
        lanes.iter().for_each(|&lane| self.pools.links_mut().fence(lane, &mut self.cx));
        let is_quiet = lanes.iter().all(|&lane| {
            self.pools.links()[lane].is_quiet(self.awaits_confirms(lane), now) && !self.has_publishes_in_flight(lane)
        });
        let link = &mut self.pools.links_mut()[id];
        // The broker needs its time after an alarm, when it reads what has piled up.
        if link.is_blocked() {
            link.restart_drain_timeout(now);
        }
        let (is_due, is_read) = (is_quiet || now >= link.deadline(), now < link.heard_at() + READER_TIMEOUT);
        let mut is_delivering = false;
        for lane in lanes.into_iter().filter(|_| is_due) {
            if let Some(channel) = self.pools.links()[lane].channel().filter(|_| self.pools.links()[lane].is_open()) {
                is_delivering |= self.with_channel(channel, |channel, env| consume::suspend(channel, lane, env));
            }
        }
        if is_due && !(is_delivering && is_read) {
            self.pools.close_link(id, &mut self.clients, &mut self.cx);
        } else {
            self.cx.timers.arm(Task::Link(id), now + DRAIN_POLL);
        }
    }

    /// Ends the link and closes its socket.
    pub(super) fn drop_link(&mut self, id: LinkId, cause: &Cause) {
        self.cx.actions.push_back(Action::Close(Endpoint::Link(id)));
        self.link_disconnected(id, cause);
    }

    pub(super) fn link_disconnected(&mut self, id: LinkId, cause: &Cause) {
        self.end_link(id, cause, MethodId::default());
        self.pools.links_mut().remove(id, &mut self.cx);
    }

    /// Deals with whoever depended on the link.
    fn end_link(&mut self, id: LinkId, cause: &Cause, about: MethodId) {
        match self.pools.end_link(id, cause, &mut self.clients, &mut self.cx) {
            None => return,
            Some(Ending::Harmless) => {}
            Some(Ending::Lost(cause)) => self.link_lost(id, &cause, about),
            Some(Ending::Unreachable) => self.upstream_unreachable(id, cause),
            Some(Ending::Refused) => self.login_refused(id, cause),
        }
        self.pools.links()[id].lanes().ids().into_iter().for_each(|lane| self.free_lane(lane));
        self.pools.release_link(id, &mut self.clients, &mut self.cx);
    }
}
