//! Attaching consumers again, and the ways in which they end.

use crate::channel::Channel;
use crate::channel::consumer::{Consumer, ConsumerState, Stream};
use crate::channel::consumers::Change;
use crate::channel::env::Env;
use crate::channel::placement::Placement;
use crate::channel::request::Request;
use crate::close_reason::CloseReason;
use crate::frame::{Method, code, flag};
use crate::history::{Event, Kind};
use crate::id::{ConsumerId, LaneId};
use crate::link::Requester;
use crate::loss_log::Lost;
use crate::policy::{CloseOrigin, Reply};
use crate::rabbitmq::hazards::REPLY_TO;
use crate::rabbitmq::streams;
use crate::session::Session;

pub fn make_change(channel: &mut Channel, change: Change, env: &mut Env) {
    match (change, channel.placement.delivery_lane()) {
        (Change::Attach(id), _)
            if channel.consumers.get(id).is_some_and(|it| is_unwanted(channel, it, env.session)) =>
        {
            channel.consumers.remove(id, env);
            env.wake();
        }

        (Change::Attach(_), _) if channel.awaits_cutover(env.session) => {}
        (Change::Attach(id), _) => {
            if let Ok(lane) = channel.place(Placement::acquire_delivery_lane, env) {
                channel.consumers.send_attach(id, lane, env);
            }
        }
        (Change::FreeTags, lane) => channel.consumers.free_tags(lane, env),
        (Change::Cancel(id), Some(lane)) => channel.consumers.send_cancel(id, lane, env),
        (Change::Cancel(id), None) => {
            cancelled(channel, id, true, env);
            env.wake();
        }
    }
}

/// Its client has ended it meanwhile, and would drop what it took from the queue.
fn is_unwanted(channel: &Channel, consumer: &Consumer, session: &Session) -> bool {
    !is_needed(consumer, session) && (!channel.closing.is_open() || channel.backlog.cancels(consumer.tag()))
}

/// Waiting publishes use direct reply-to, and only a consumer's end deletes an auto-delete queue.
fn is_needed(consumer: &Consumer, session: &Session) -> bool {
    consumer.queue().starts_with(REPLY_TO) || session.own_queue_traits(consumer.queue()).auto_delete
}

/// The tag of a basic.cancel that needs no broker, because the consumer went with its link.
pub fn lost_consumer_cancelled_by<'a>(channel: &Channel, request: &'a Request, session: &Session) -> Option<&'a [u8]> {
    if !session.is_held() || channel.placement.lanes().next().is_some() {
        return None;
    }
    let Method::BasicCancel { tag, .. } = request.method()? else { return None };
    let consumer = channel.consumers.find(tag).and_then(|id| channel.consumers.get(id));
    consumer.is_none_or(|consumer| !is_needed(consumer, session)).then_some(tag)
}

/// Before a settlement on a parked lane, which would have the broker deliver there again.
#[cold]
pub fn fetch_consumers(channel: &mut Channel, lane: LaneId, env: &mut Env) {
    for tag in env.links[lane].take_left_consumers() {
        env.links.send_cancel(lane, &tag, Requester::Lane, env.cx);
        channel.consumers.fetch(&tag, env);
    }
}

pub fn fetch_all_consumers(channel: &mut Channel, env: &mut Env) {
    channel.placement.parked().to_vec().into_iter().for_each(|lane| fetch_consumers(channel, lane, env));
}

/// The broker no longer has the consumer. `by_us` is false if the client asked for that.
pub fn cancelled(channel: &mut Channel, id: ConsumerId, by_us: bool, env: &mut Env) {
    let Some(consumer) = channel.consumers.remove(id, env) else { return };
    channel.surplus.review(Some(id));
    if consumer.state() != ConsumerState::Reaping || channel.closing.is_released() {
        return channel.consumers.keep_as_holder(id, consumer, env);
    }
    // An ack would destroy a queue's message, and a stream takes nothing else.
    if channel.is_transactional() || matches!(consumer.stream(), Stream::Probably | Stream::Declared) {
        let detail = "a consumer was cancelled, and only a close returns what it held";
        return channel.close(CloseReason::general(code::PRECONDITION_FAILED, detail), CloseOrigin::Plugin, env);
    }
    channel.review_marks(env);
    for (lane, tag) in channel.deliveries.take_back(id) {
        lane.into_iter().for_each(|parked| fetch_consumers(channel, parked, env));
        if let Some(lane) = lane.or(channel.placement.delivery_lane()) {
            env.links.send_settlement(lane, &streams::requeue(tag, consumer.stream() == Stream::Yes), env.cx);
        }
    }
    if by_us {
        send_cancel(channel, &consumer, env);
    }
}

fn send_cancel(channel: &mut Channel, consumer: &Consumer, env: &mut Env) {
    if env.session.understands_cancel() && channel.closing.is_open() {
        channel.send(&Method::BasicCancel { tag: consumer.tag(), flags: flag::CANCEL_NO_WAIT }, env);
    }
}

/// The broker's basic.cancel.
pub fn cancelled_by_broker(channel: &mut Channel, lane: LaneId, tag: &[u8], env: &mut Env) {
    let holds_any =
        channel.consumers.find(tag).and_then(|id| channel.consumers.get(id)).is_some_and(|it| it.unacked() > 0);
    let may_be_timeout = holds_any && env.links.link_of(lane).version().cancels_at_timeout();
    let Some(consumer) = channel.consumers.cancelled_by_broker(tag, may_be_timeout, env) else { return };
    // The broker cancels because the proxy understands that. It would have closed this client's channel.
    if may_be_timeout && !env.session.understands_cancel() {
        let detail = "the broker cancelled a consumer that held deliveries, as it does at a consumer timeout";
        return channel.close(CloseReason::general(code::PRECONDITION_FAILED, detail), CloseOrigin::Broker, env);
    }
    send_cancel(channel, &consumer, env);
}

/// Tells the client that a consumer which the broker does not have is gone for good.
pub fn lose(channel: &mut Channel, id: ConsumerId, reason: &Reply, env: &mut Env) {
    let Some(consumer) = channel.consumers.remove(id, env) else { return };
    channel.surplus.review(Some(id));
    channel.deliveries.forget_lost(id);
    channel.review_marks(env);
    let why = format!("the consumer cannot be restored: {}", reason.text);
    env.record(Event::new(Kind::Cancel, &why), consumer.queue());
    env.cx.losses.add(Lost::Consumers, 1, env.session.info().id, &reason.text);
    env.session.recovery_mut().into_iter().for_each(|recovery| recovery.note_lost_consumer());
    if env.session.understands_cancel() {
        send_cancel(channel, &consumer, env);
    } else {
        channel.close(CloseReason::of(reason.clone()), CloseOrigin::Broker, env);
    }
    env.wake();
}

/// Takes a consumer and its deliveries from the client, at a plugin's request.
pub fn reap(channel: &mut Channel, id: ConsumerId, reason: Reply, env: &mut Env) {
    let Some(consumer) = channel.consumers.get(id) else { return };
    match consumer.state() {
        ConsumerState::Reaping | ConsumerState::Stopping => {}
        _ if channel.is_transactional() || !env.session.understands_cancel() => close_for_plugin(channel, reason, env),
        ConsumerState::Live | ConsumerState::Full => {
            env.record(Event::replying(Kind::Reap, &reason), consumer.queue());
            channel.consumers.change(id, ConsumerState::Reaping, env);
        }
        ConsumerState::Detached | ConsumerState::Held(_) => lose(channel, id, &reason, env),
    }
}

/// If that takes deliveries from the client, the history has it as a reaping of whoever has held them longest.
pub fn close_for_plugin(channel: &mut Channel, reason: Reply, env: &mut Env) {
    let holders = channel.deliveries.by_consumer().filter_map(|(id, _)| channel.consumers.holder(id?));
    match holders.min_by_key(|holder| holder.progress_at()).filter(|_| channel.closing.is_open()) {
        Some(holder) => {
            env.record(Event::replying(Kind::Reap, &reason), holder.queue());
            channel.close_unrecorded(CloseReason::of(reason), CloseOrigin::Plugin, env);
        }
        None => channel.close(CloseReason::of(reason), CloseOrigin::Plugin, env),
    }
}

/// The queue of a held consumer is there again.
pub fn resubscribe(channel: &mut Channel, id: ConsumerId, env: &mut Env) {
    if let Some(ConsumerState::Held(_)) = channel.consumers.state(id) {
        channel.consumers.change(id, ConsumerState::Detached, env);
    }
}

/// The broker has closed the link over the consumer's consume. False unless it was held before.
pub fn detach_held(channel: &mut Channel, id: ConsumerId, env: &mut Env) -> bool {
    channel.consumers.detach_held(id, env)
}

/// After the broker has closed the link over a held consumer of this channel's client.
pub fn hold_again(channel: &mut Channel, env: &mut Env) {
    channel.consumers.hold_again(env);
}
