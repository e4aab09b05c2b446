//! Messages on their way to a consumer or in answer to basic.get.

use std::time::Duration;

use super::{lane_loss, measure, redeliver};
use crate::channel::consumer::{Consumer, ConsumerState, Stream};
use crate::channel::deliveries::{self, Arrival};
use crate::channel::env::{Env, Escalation};
use crate::channel::filter::Verdict;
use crate::channel::pin::Pin;
use crate::channel::request::Request;
use crate::channel::{Channel, Command};
use crate::close_reason::CloseReason;
use crate::fingerprint::Fingerprint;
use crate::frame::{Method, MethodId, code, flag};
use crate::id::{ConsumerId, LaneId, Task};
use crate::link::{DelayedFrame, Role};
use crate::memory::Growth;
use crate::message::Content;
use crate::policy::{CloseOrigin, Delivery, Direction, Filtering, Mark, Outcome, Reply, Resumed};
use crate::session::LinkClass;

/// How far a delivery has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    New,
    /// It has waited for room in its consumer's prefetch.
    Surplus,
    /// Plugins have seen it, and may have changed it since it had this fingerprint.
    Filtered(Option<Fingerprint>),
}

/// None if the client is not to be given it now.
#[inline(always)]
pub fn accept<'a>(
    channel: &mut Channel,
    lane: LaneId,
    method: Method,
    content: Content<'a>,
    stage: Stage,
    env: &mut Env,
) -> Option<(Arrival, Content<'a>)> {
    let mut arrival = identify(channel, lane, method, env)?;
    if !arrival.no_ack && env.links[lane].delayed().is_cut() {
        env.links[lane].note_held_delivery();
        return None;
    }
    arrival.fingerprint = match stage {
        Stage::Filtered(fingerprint) => fingerprint,
        Stage::New | Stage::Surplus => redeliver::fingerprint(channel, arrival, method, &content, env),
    };
    if stage == Stage::New {
        if channel.deliveries.carryover().is_some() && redeliver::reattach(channel, lane, arrival, method, env) {
            return None;
        }
        if let Some(consumer) = redeliver::must_wait_for(channel, lane, arrival, env) {
            redeliver::set_aside(channel, lane, consumer, content, env);
            return None;
        }
    }
    Some((arrival, content))
}

/// None if the client can no longer use it. A no-ack delivery is sent while there is any chance.
#[inline(always)]
fn identify(channel: &mut Channel, lane: LaneId, method: Method, env: &mut Env) -> Option<Arrival> {
    let (arrival, is_wanted) = match method {
        Method::BasicDeliver { tag, delivery_tag: broker_tag, .. } => {
            let consumer = channel.consumers.find(tag);
            let no_ack = consumer.and_then(|id| channel.consumers.get(id)).is_some_and(Consumer::no_ack);
            let is_wanted = if no_ack { !channel.closing.is_closed_by_client() } else { channel.closing.is_open() };
            (
                Arrival { broker_tag, consumer, is_get: false, no_ack, fingerprint: None },
                is_wanted && env.session.is_open(),
            )
        }
        Method::BasicGetOk { delivery_tag: broker_tag, .. } => {
            let Method::BasicGet { flags, .. } = channel.backlog.in_flight()?.method()? else { return None };
            let no_ack = flags & flag::GET_NO_ACK != 0;
            let is_wanted = env.session.phase().takes_answers() && (no_ack || !channel.closing.is_released());
            (Arrival { broker_tag, consumer: None, is_get: true, no_ack, fingerprint: None }, is_wanted)
        }
        _ => return None,
    };
    if !is_wanted {
        withhold(channel, lane, arrival, env);
    }
    is_wanted.then_some(arrival)
}

/// The broker requeues it when the lane closes.
fn withhold(channel: &mut Channel, lane: LaneId, arrival: Arrival, env: &mut Env) {
    if !arrival.no_ack {
        env.links[lane].note_held_delivery();
    }
    if arrival.is_get && channel.end_request(env).is_some() && channel.closing.has_error() {
        channel.mute(env);
    }
}

/// None if a plugin has closed the channel over it.
#[inline]
pub fn filter(
    channel: &mut Channel,
    arrival: Arrival,
    method: Method,
    content: &Content,
    resumed: Resumed,
    env: &mut Env,
) -> Option<Verdict> {
    let delivery_tag = channel.deliveries.next_tag();
    if resumed.is_none() && env.cx.interests.wants(Direction::ToClient, MethodId::of(content.method)) {
        let mut shown = Vec::new();
        deliveries::retag(content.method, delivery_tag, &mut shown);
        // One without acks reaches the client even so, and must pass every filter.
        channel.filter_or_close(Direction::ToClient, &shown, env).or(arrival.no_ack.then_some(()))?;
    }
    let (consumer_tag, flags, route) = match method {
        Method::BasicDeliver { tag, flags, exchange, routing_key, .. } => (Some(tag), flags, (exchange, routing_key)),
        Method::BasicGetOk { flags, exchange, routing_key, .. } => (None, flags, (exchange, routing_key)),
        _ => return None,
    };
    let queue = match arrival.consumer.and_then(|id| channel.consumers.get(id)) {
        Some(consumer) => Some(consumer.queue()),
        None => channel.backlog.in_flight().filter(|_| arrival.is_get).and_then(|request| request.method()?.queue()),
    };
    let (queue, redelivered, no_ack) = (queue.unwrap_or_default(), flags & flag::REDELIVERED != 0, arrival.no_ack);
    let delivery = Delivery { queue, consumer_tag, delivery_tag, redelivered, no_ack };
    Some(channel.subject(env.session).filter_message(content, route, Some(delivery), resumed, env.cx))
}

pub fn apply_verdict(
    channel: &mut Channel,
    verdict: Option<Verdict>,
    lane: LaneId,
    arrival: Arrival,
    content: Content,
    env: &mut Env,
) {
    match verdict.filter(|_| arrival.no_ack || !channel.closing.is_released()) {
        Some(Verdict::Pass(edit, Duration::ZERO, Filtering::Done(mark))) => {
            forward(channel, lane, arrival, content.edited(edit.as_deref()), mark, env);
        }
        Some(Verdict::Pass(edit, delay, filtering)) => {
            env.links[lane].delayed_mut().delay_until(env.cx.now + delay);
            let message = content.edited(edit.as_deref()).into_owned();
            self::delay(lane, DelayedFrame::Filtered(message, arrival.fingerprint, filtering), env);
        }
        Some(Verdict::Absorb) => absorb(channel, lane, arrival, &content, env),
        // The queue no longer has it, so holding it back would destroy it.
        _ if arrival.no_ack => forward(channel, lane, arrival, content, None, env),
        Some(Verdict::Reject { reply, requeue }) => {
            let consumer = arrival.consumer.and_then(|id| channel.consumers.get_mut(id));
            let stream = consumer.map_or(Stream::No, |consumer| {
                consumer.note_offset(content.properties);
                consumer.stream()
            });
            channel.consumers.note_stream(stream);
            reject(channel, lane, arrival, stream, reply, requeue, env);
        }
        None => withhold(channel, lane, arrival, env),
    }
}

#[cold]
fn absorb(channel: &mut Channel, lane: LaneId, arrival: Arrival, content: &Content, env: &mut Env) {
    let asked = channel.backlog.in_flight().map(Request::id);
    if !arrival.no_ack && (channel.is_transactional() || asked == Some(MethodId::TX_SELECT)) {
        let detail = "a plugin took a delivery over, whose ack cannot be kept out of the transaction";
        channel.close(CloseReason::general(code::PRECONDITION_FAILED, detail), CloseOrigin::Plugin, env);
        return withhold(channel, lane, arrival, env);
    }
    if let Some(consumer) = arrival.consumer.and_then(|id| channel.consumers.get_mut(id)) {
        consumer.note_offset(content.properties);
    }
    // A recover requeues it, after which an ack would name an unknown tag.
    if !arrival.no_ack && asked != Some(MethodId::BASIC_RECOVER) {
        env.links.send_settlement(lane, &Method::BasicAck { delivery_tag: arrival.broker_tag, flags: 0 }, env.cx);
    }
    // The client has yet to be answered, with the next message.
    if arrival.is_get
        && let Some(request) = channel.end_request(env).filter(|_| env.session.is_open())
    {
        channel.put_back(Command::Request(*request), env.session.usage_mut());
    }
}

fn reject(
    channel: &mut Channel,
    lane: LaneId,
    arrival: Arrival,
    stream: Stream,
    reply: Reply,
    requeue: bool,
    env: &mut Env,
) {
    let asked = channel.backlog.in_flight().map(Request::id);
    let is_transactional = channel.is_transactional() || asked == Some(MethodId::TX_SELECT);
    // Any publisher can make a queue look like a stream, and its message must still be got rid of.
    if is_transactional || stream >= Stream::Declared || !channel.closing.is_open() {
        channel.close(CloseReason::of(reply), CloseOrigin::Plugin, env);
        withhold(channel, lane, arrival, env);
    } else if stream == Stream::Probably && channel.placement.consumer_lane() == Some(lane) {
        withhold(channel, lane, arrival, env);
        channel.placement.add_pin(Pin::Consume, env);
        lane_loss::leave_consumer_lane_now(channel, lane, env);
    } else if asked != Some(MethodId::BASIC_RECOVER) {
        // A recover requeues it, after which a reject would name an unknown tag.
        let reject = Method::BasicReject { delivery_tag: arrival.broker_tag, flags: requeue.into() };
        env.links.send_settlement(lane, &reject, env.cx);
        if arrival.is_get && channel.end_request(env).is_some() {
            channel.send(&Method::BasicGetEmpty { reserved: &[] }, env);
        }
    }
}

#[inline]
pub fn forward(
    channel: &mut Channel,
    lane: LaneId,
    mut arrival: Arrival,
    content: Content,
    mark: Option<Mark>,
    env: &mut Env,
) {
    if env.cx.meter.is_on() {
        measure::delivered(channel, arrival, &content, env);
    }
    if arrival.is_get {
        arrival.consumer = end_get(channel, arrival, content.properties, env);
    }
    if let Some(consumer) = channel.consumers.holder_mut(arrival.consumer) {
        debug_assert!(consumer.state() != ConsumerState::Detached);
        consumer.note_delivery(content.properties, env.cx.now);
        env.session.note_delivery_from(consumer.queue(), content.properties);
        let stream = consumer.stream();
        channel.consumers.note_stream(stream);
        let has_room = || channel.deliveries.has_room_for_fingerprint() && env.cx.has_memory_for(Growth::Optional);
        arrival.fingerprint = arrival.fingerprint.filter(|_| stream == Stream::No && has_room());
    }
    let tag = channel.deliveries.add(arrival, lane);
    match mark {
        Some(mark) if arrival.no_ack => mark.end(Outcome::Sent),
        Some(mark) => channel.marks.get_or_insert_default().add_delivery(tag, mark),
        None => {}
    }
    env.session.count_messages(Direction::ToClient, 1, content.size, env.cx);
    limit_unread(env.session.unread_bytes(), lane, env);
    if tag == arrival.broker_tag {
        env.session.send_content(channel.number, content, env.cx);
    } else {
        let (mut method, properties) = (std::mem::take(&mut env.cx.scratch), content.properties);
        deliveries::retag(content.method, tag, &mut method);
        env.session.send_content(channel.number, content.with(&method, properties, None), env.cx);
        env.cx.scratch = method;
    }
    channel.deliveries.check_size().unwrap_or_else(|reason| channel.close(reason, CloseOrigin::Broker, env));
}

/// Returns the holder of a message that needs an ack.
fn end_get(channel: &mut Channel, arrival: Arrival, properties: &[u8], env: &mut Env) -> Option<ConsumerId> {
    let request = channel.end_request(env)?;
    let queue = request.method()?.queue()?;
    env.session.note_use(queue, 0, env.cx);
    if arrival.no_ack {
        env.session.note_delivery_from(queue, properties);
        return None;
    }
    Some(channel.consumers.holder_of_gets(queue, env))
}

/// Keeps a frame from the broker behind a delivery that a plugin delays.
pub fn delay(lane: LaneId, frame: DelayedFrame, env: &mut Env) {
    limit_unread(env.session.usage().delayed(), lane, env);
    if env.links[lane].delayed().is_empty() {
        env.cx.schedule(Task::Lane(lane));
    }
    env.links[lane].delayed_mut().push(frame, env.session.usage_mut());
}

/// The next frame that has waited long enough. On a lane that is closing, nothing waits.
pub fn take_delayed(id: LaneId, env: &mut Env) -> Option<DelayedFrame> {
    let lane = &mut env.links[id];
    let until = lane.delayed().until(env.cx.now).max(env.session.flow().throttled_until());
    if lane.is_open() && until > env.cx.now && !lane.delayed().is_empty() {
        env.cx.timers.arm(Task::Lane(id), until);
        return None;
    }
    let frame = lane.delayed_mut().pop(env.session.usage_mut())?;
    if let DelayedFrame::Filtered(.., filtering) = &frame
        && filtering.deferral().is_some_and(|it| it.waits_until(env.cx.now).is_some())
    {
        // The broker takes it back with the lane.
        lane.delayed_mut().cut();
    }
    Some(frame)
}

/// A link that consumers share cannot be paused for one of them, so a client that falls behind is closed.
#[inline]
pub(super) fn limit_unread(bytes: usize, lane: LaneId, env: &mut Env) {
    if bytes > env.cx.limits().buffer_per_client && env.links.link_of(lane).role() == Role::Shared(LinkClass::Consumers)
    {
        let detail = "unread deliveries exceed limits.buffer_per_client";
        env.escalate(Escalation::Close(CloseReason::general(code::RESOURCE_ERROR, detail)));
    }
}
