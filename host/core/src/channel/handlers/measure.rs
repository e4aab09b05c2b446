//! Counts and times a channel's messages by exchange and queue. Nothing here runs unless the meter is on.

use crate::channel::deliveries::{Arrival, Settlement};
use crate::channel::{Channel, Env};
use crate::frame::{Method, MethodId, flag};
use crate::memory::Growth;
use crate::message::Content;
use crate::policy::Disposition;
use crate::traffic::{Count, Kind};

/// Timings of deliveries that were taken back are dropped once they are this many more than the rest.
const STALE_SLACK: usize = 64;
/// One publish in so many names its client, which is then most likely the one that floods.
const SAMPLE_EVERY: u64 = 127;

/// `number` is the client's, if it awaits a confirm.
#[cold]
pub fn published(channel: &mut Channel, number: Option<u64>, exchange: &[u8], size: u64, env: &mut Env) {
    let has_memory = env.cx.has_memory_for(Growth::Optional);
    let counts = env.cx.meter.counts(Kind::Exchange, env.session.info(), exchange);
    counts.add(Count::Messages, 1);
    counts.add(Count::Bytes, size);
    if let Some(number) = number.filter(|_| has_memory) {
        channel.publish_timings.get_or_insert_default().start(number, counts, env.cx.now);
    }
    if counts.get(Count::Messages) % SAMPLE_EVERY == 1 {
        env.cx.meter.note_latest(env.session.info(), true);
    }
}

/// For a basic.ack or basic.nack in the client's numbers.
#[inline]
pub fn confirmed(channel: &mut Channel, confirm: &Method, env: &Env) {
    if let Some(timings) = &mut channel.publish_timings
        && let Method::BasicAck { delivery_tag, flags } | Method::BasicNack { delivery_tag, flags } = *confirm
    {
        let first = if flags & flag::MULTIPLE != 0 { 0 } else { delivery_tag };
        let outcome = if confirm.id() == MethodId::BASIC_ACK { Count::Acked } else { Count::Nacked };
        timings.end(first..=delivery_tag, env.cx.now, |counts| counts.add(outcome, 1));
    }
}

#[cold]
pub fn returned(content: &Content, env: &mut Env) {
    if let Ok(Method::BasicReturn { exchange, .. }) = Method::parse(content.method) {
        env.cx.meter.counts(Kind::Exchange, env.session.info(), exchange).add(Count::Returned, 1);
    }
}

/// Before the delivery gets its tag, and before a basic.get is ended.
#[cold]
pub fn delivered(channel: &mut Channel, arrival: Arrival, content: &Content, env: &mut Env) {
    let Ok(Method::BasicDeliver { flags, .. } | Method::BasicGetOk { flags, .. }) = Method::parse(content.method)
    else {
        return;
    };
    let queue = match arrival.consumer.and_then(|id| channel.consumers.holder(id)) {
        Some(consumer) => Some(consumer.queue()),
        None => channel.backlog.in_flight().filter(|_| arrival.is_get).and_then(|request| request.method()?.queue()),
    };
    let has_memory = env.cx.has_memory_for(Growth::Optional);
    let counts = env.cx.meter.counts(Kind::Queue, env.session.info(), queue.unwrap_or_default());
    counts.add(Count::Messages, 1);
    counts.add(Count::Bytes, content.size);
    counts.add(Count::Redelivered, (flags & flag::REDELIVERED != 0).into());
    if !arrival.no_ack && has_memory {
        let (timings, deliveries) = (channel.delivery_timings.get_or_insert_default(), &channel.deliveries);
        if timings.len() > 2 * deliveries.unacked() as usize + STALE_SLACK {
            timings.keep_only(|tag| deliveries.holds(tag));
        }
        timings.start(deliveries.next_tag(), counts, env.cx.now);
    }
}

#[cold]
pub fn settled(queue: &[u8], settlement: Settlement, count: u64, env: &mut Env) {
    let outcome = if settlement.disposition() == Disposition::Ack { Count::Acked } else { Count::Nacked };
    env.cx.meter.counts(Kind::Queue, env.session.info(), queue).add(outcome, count);
}
