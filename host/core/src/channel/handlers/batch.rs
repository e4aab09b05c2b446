//! Publishes and deliveries that need no decision of their own, and so go on together.

use super::deliver::limit_unread;
use super::{measure, publish, redeliver};
use crate::batch::{Batch, ENOUGH_BYTES, LONGEST_BATCH};
use crate::buffer;
use crate::channel::deliveries::{self, Arrival};
use crate::channel::publishes::{check_properties, largest_body};
use crate::channel::{Channel, Env, Pin};
use crate::fingerprint::Fingerprint;
use crate::frame::{ContentHeader, Deliver, MethodId, OVERHEAD, Properties, Publish, flag};
use crate::header_edit::HeaderEdit;
use crate::id::{ConsumerId, LaneId};
use crate::memory::Growth;
use crate::names::Way;
use crate::policy::{CloseOrigin, Direction};
use crate::session::Phase;

/// Beside the copying of a larger frame, handling it alone costs nothing.
const LARGEST_PAYLOAD: u32 = buffer::LARGE as u32 / 8;

/// Up to `most` publishes at the start of `bytes`, which `publish::forward` would each send on this lane, unchanged.
#[inline]
pub fn find_publishes<'a>(
    channel: &mut Channel,
    bytes: &'a [u8],
    most: usize,
    env: &mut Env,
) -> Option<(LaneId, Batch<'a>)> {
    let (lane, max_payload) = (most > 0 && channel.backlog.is_empty()).then(|| lane_for_publishes(channel, env))??;
    let batch = Batch::scan(
        bytes,
        (channel.number, MethodId::BASIC_PUBLISH),
        (most, within_message_size(max_payload, env)),
        #[inline(always)]
        |method, properties| is_usual(method, properties, max_payload, env),
    );
    (!batch.is_empty()).then_some((lane, batch))
}

/// The same for the publishes at the front of the backlog, which stay there. The batch is a copy in `frames`.
pub fn copy_waiting<'a>(
    channel: &mut Channel,
    frames: &'a mut Vec<u8>,
    most: usize,
    env: &mut Env,
) -> Option<(LaneId, Batch<'a>)> {
    let (lane, max_payload) = (most > 0 && !channel.backlog.is_empty()).then(|| lane_for_publishes(channel, env))??;
    let largest = u64::from(within_message_size(max_payload, env));
    frames.clear();
    for content in channel.backlog.unfiltered_publishes().take(most) {
        let fits = content.size <= largest && frames.len() < ENOUGH_BYTES;
        if !(fits && is_usual(content.method, content.properties, max_payload, env)) {
            break;
        }
        content.append_frames(frames);
    }
    let batch = Batch::scan(frames, (0, MethodId::BASIC_PUBLISH), (most, max_payload), |_, _| true);
    (!batch.is_empty()).then_some((lane, batch))
}

/// With the largest payload that a batch on it may have.
#[inline]
fn lane_for_publishes(channel: &mut Channel, env: &mut Env) -> Option<(LaneId, u32)> {
    let lane = takes_publishes(channel, env).then(|| channel.placement.usable_lane(channel.outstanding(), env))??;
    let (link_max, limits) = (env.links.link_of(lane).socket().frame_max(), env.cx.limits());
    Some((lane, max_payload(link_max.min(env.session.socket().frame_max()).min(limits.frame_size))))
}

#[inline]
fn within_message_size(max_payload: u32, env: &Env) -> u32 {
    largest_body(env.cx.limits()).min(max_payload.into()) as u32
}

#[inline(always)]
fn is_usual(method: &[u8], properties: &[u8], max_payload: u32, env: &Env) -> bool {
    let Ok(publish) = Publish::parse(method) else { return false };
    publish.flags & flag::PUBLISH_IMMEDIATE == 0
        && ContentHeader::FIXED_LEN + properties.len() + HeaderEdit::MOST_GROWTH <= max_payload as usize
        && Properties::of_request(properties).is_none()
        && check_properties(properties, env.cx.limits()).is_ok()
        && Pin::for_publish(env.session.info(), publish, properties).is_none()
}

fn max_payload(frame_max: u32) -> u32 {
    LARGEST_PAYLOAD.min(frame_max - OVERHEAD as u32)
}

/// Nothing has to see or rename each of the client's messages with this method.
fn is_left_alone(direction: Direction, method: MethodId, env: &Env) -> bool {
    let (session, cx) = (&*env.session, &*env.cx);
    let is_watched = cx.tap.is_on() || cx.interests.wants(direction, method);
    let is_renamed = session.info().translator(Way::ToBroker).is_some() || session.renames().is_some();
    session.phase() == Phase::Open && !(is_watched || is_renamed || session.info().is_caller)
}

fn takes_publishes(channel: &Channel, env: &Env) -> bool {
    is_left_alone(Direction::ToBroker, MethodId::BASIC_PUBLISH, env)
        && publish::paused_until(channel, || false, env).is_none()
        && !channel.awaits_cutover(env.session)
        && channel.takes_publishes(env.session)
        && channel.can_run_next(env.session, env.cx.now)
        && !channel.publishes.is_resending()
        && !channel.placement.pin().is_some_and(Pin::is_precaution)
        && !publish::waits_behind_kept(channel, env)
        && !publish::waits_for_alarm(channel, env)
}

pub fn publish(channel: &mut Channel, lane: LaneId, batch: &Batch, env: &mut Env) {
    if batch.is_empty() {
        return;
    }
    let (terms, earlier) = (env.session.terms(env.cx), channel.publishes.last_number());
    channel.publishes.note_batch(batch, &mut env.links[lane], terms, env.cx);
    env.session.count_messages(Direction::ToBroker, batch.len() as u64, batch.size(), env.cx);
    if env.cx.meter.is_on() {
        for (place, (publish, size)) in (1..).zip(batch.routes()) {
            measure::published(channel, earlier.map(|number| number + place), publish.exchange, size.into(), env);
        }
    }
    for watch in &mut env.cx.watches {
        batch.routes().for_each(|(publish, _)| watch.note_publish(env.session.info(), publish));
    }
    if env.links.send_batch(lane, batch, env.cx) {
        env.links.stall_if_full(lane, env.session, env.cx);
    }
}

fn takes_deliveries(channel: &Channel, lane: LaneId, env: &Env) -> bool {
    let delayed = env.links[lane].delayed();
    is_left_alone(Direction::ToClient, MethodId::BASIC_DELIVER, env)
        && !env.cx.interests.deliveries
        && channel.closing.is_open()
        && channel.deliveries.carryover().is_none()
        && delayed.is_empty()
        && !delayed.is_cut()
        && env.session.flow().throttled_until() <= env.cx.now
        && !redeliver::may_have_to_wait(channel, lane, env)
}

/// Does what `deliver::accept` and `deliver::forward` would for the consumer's deliveries at the start of `bytes`, and
/// takes them off. None if there are none, or they are to be handled alone.
pub fn deliver(channel: &mut Channel, lane: LaneId, tag: &[u8], bytes: &mut &[u8], env: &mut Env) -> Option<()> {
    let id = channel.consumers.find(tag).filter(|_| takes_deliveries(channel, lane, env))?;
    let consumer = channel.consumers.get(id)?;
    if !consumer.is_known_to_read_queue() || env.session.awaits_replies_from(consumer.queue()) {
        return None;
    }
    let batch = Batch::scan(
        bytes,
        (env.links[lane].number(), MethodId::BASIC_DELIVER),
        (LONGEST_BATCH, max_payload(env.session.socket().frame_max())),
        #[inline(always)]
        |method, _| Deliver::parse(method).is_ok_and(|it| it.tag == tag),
    );
    if batch.is_empty() {
        return None;
    }
    *bytes = &bytes[batch.frames().len()..];

    let mut client_tags = channel.deliveries.next_tag()..;
    note_deliveries(channel, lane, id, &batch, env);
    env.session.count_messages(Direction::ToClient, batch.len() as u64, batch.size(), env.cx);
    limit_unread(env.session.unread_bytes(), lane, env);
    let retag = |method: &mut [u8]| client_tags.next().into_iter().for_each(|tag| deliveries::set_tag(method, tag));
    env.session.send_batch(channel.number, &batch, retag, env.cx);
    channel.deliveries.check_size().unwrap_or_else(|reason| channel.close(reason, CloseOrigin::Broker, env));
    Some(())
}

fn note_deliveries(channel: &mut Channel, lane: LaneId, id: ConsumerId, batch: &Batch, env: &mut Env) -> Option<()> {
    let consumer = channel.consumers.get_mut(id)?;
    consumer.count_deliveries(batch.len() as u64, env.cx.now);
    let no_ack = consumer.no_ack();
    let needs_fingerprints = redeliver::needs_fingerprints(channel, no_ack, env);
    for content in batch.contents() {
        let Deliver { delivery_tag: broker_tag, exchange, routing_key, .. } = Deliver::parse(content.method).ok()?;
        let mut arrival = Arrival { broker_tag, consumer: Some(id), is_get: false, no_ack, fingerprint: None };
        if needs_fingerprints
            && channel.deliveries.has_room_for_fingerprint()
            && env.cx.has_memory_for(Growth::Optional)
        {
            let (key, queue) = (env.cx.fingerprint_key, channel.consumers.get(id)?.queue());
            arrival.fingerprint = Some(Fingerprint::of_parts(key, queue, (exchange, routing_key), &content));
        }
        if env.cx.meter.is_on() {
            measure::delivered(channel, arrival, &content, env);
        }
        channel.deliveries.add(arrival, lane);
    }
    Some(())
}
