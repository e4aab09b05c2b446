//! Keeps from a client what it has been given before, and what it has no room for because of that.

use crate::channel::Channel;
use crate::channel::Command;
use crate::channel::carryover::{Match, Outcome};
use crate::channel::consumer::{Consumer, Stream};
use crate::channel::deliveries::Arrival;
use crate::channel::env::Env;
use crate::channel::request::Request;
use crate::channel::surplus::Conditions;
use crate::fingerprint::Fingerprint;
use crate::frame::{Method, MethodId, flag};
use crate::id::{ConsumerId, LaneId, Task};
use crate::message::{Content, Message};
use crate::rabbitmq::FAILOVER_TIME;

/// None if the delivery need not or cannot be recognised after a loss.
#[inline]
pub fn fingerprint(
    channel: &Channel,
    arrival: Arrival,
    method: Method,
    content: &Content,
    env: &mut Env,
) -> Option<Fingerprint> {
    if !needs_fingerprints(channel, arrival.no_ack, env) {
        return None;
    }
    let queue = match arrival.consumer {
        Some(id) => channel.consumers.get(id).filter(|it| it.stream() != Stream::Yes)?.queue(),
        None => channel.backlog.in_flight()?.method()?.queue()?,
    };
    Fingerprint::of(env.cx.fingerprint_key, queue, method, content)
}

#[inline]
pub fn needs_fingerprints(channel: &Channel, no_ack: bool, env: &mut Env) -> bool {
    !no_ack && !channel.is_transactional() && env.session.terms(env.cx).reattach
}

/// True if the client has had this message, and is not to see it again.
#[cold]
pub fn reattach(channel: &mut Channel, lane: LaneId, arrival: Arrival, method: Method, env: &mut Env) -> bool {
    let (Method::BasicDeliver { flags, .. } | Method::BasicGetOk { flags, .. }) = method else { return false };
    // Behind either of these, a settlement would mean something else.
    let is_changing =
        matches!(channel.backlog.in_flight().map(Request::id), Some(MethodId::BASIC_RECOVER | MethodId::TX_SELECT));
    let fingerprint = arrival.fingerprint.filter(|_| flags & flag::REDELIVERED != 0 && !is_changing);
    let delivery_tag = arrival.broker_tag;
    let Some(found) = fingerprint.and_then(|it| channel.deliveries.reattach(it, (lane, delivery_tag))) else {
        return false;
    };
    env.cx.metrics().reattached_deliveries.inc();
    match found {
        Match::Held => {}
        Match::Settled(Outcome::Acked) => {
            env.links.send_settlement(lane, &Method::BasicAck { delivery_tag, flags: 0 }, env.cx)
        }
        Match::Settled(Outcome::Discarded) => {
            env.links.send_settlement(lane, &Method::BasicReject { delivery_tag, flags: 0 }, env.cx);
        }
    }
    // The client has yet to be answered, with the next message.
    if arrival.is_get
        && let Some(request) = channel.end_request(env)
    {
        channel.put_back(Command::Request(*request), env.session.usage_mut());
    }
    true
}

/// A sole consumer cannot be cancelled ahead of a move, so it is given nothing more instead.
#[inline]
fn is_winding_down(channel: &Channel, lane: LaneId, env: &Env) -> bool {
    channel.consumers.has_sole() && env.links.link_of(lane).is_draining()
}

fn has_room(channel: &Channel, lane: LaneId, id: ConsumerId, env: &Env) -> bool {
    // Some brokers apply a global prefetch to each consumer, so the others' deliveries do not count.
    let is_full = |it: &Consumer| {
        [it.qos().per_consumer, channel.consumers.qos().global]
            .into_iter()
            .any(|most| most > 0 && it.unacked() >= most.into())
    };
    let is_full = channel.deliveries.has_carried() && channel.consumers.get(id).is_some_and(is_full);
    !is_full && !is_winding_down(channel, lane, env)
}

#[inline]
pub fn may_have_to_wait(channel: &Channel, lane: LaneId, env: &Env) -> bool {
    channel.deliveries.has_carried() || !channel.surplus.is_empty() || is_winding_down(channel, lane, env)
}

/// The consumer for which the delivery has to wait.
#[inline]
pub fn must_wait_for(channel: &Channel, lane: LaneId, arrival: Arrival, env: &Env) -> Option<ConsumerId> {
    let may_wait = may_have_to_wait(channel, lane, env);
    arrival.consumer.filter(|&id| {
        may_wait && !arrival.no_ack && (channel.surplus.has_any_for(id) || !has_room(channel, lane, id, env))
    })
}

#[cold]
pub fn set_aside(channel: &mut Channel, lane: LaneId, consumer: ConsumerId, content: Content, env: &mut Env) {
    channel.surplus.push(consumer, content.into_owned());
    env.cx.schedule(Task::Lane(lane));
}

/// No delivery may follow these methods of the broker's, so all that wait go ahead of them.
#[inline]
pub fn ends_deliveries(method: MethodId) -> bool {
    matches!(
        method,
        MethodId::BASIC_CANCEL | MethodId::BASIC_CANCEL_OK | MethodId::BASIC_RECOVER_OK | MethodId::TX_SELECT_OK
    )
}

/// The next delivery that need not wait any longer. Going past a prefetch does less harm than not reading the link.
pub fn take_surplus(channel: &mut Channel, lane: LaneId, env: &mut Env) -> Option<Box<Message>> {
    if !channel.has_surplus_on(lane) || env.links[lane].delayed().has_filtered() {
        return None;
    }
    let is_forced = env.links[lane].delayed().next_method().is_some_and(ends_deliveries)
        || channel.surplus.bytes() > env.cx.limits().buffer_per_client
        || env.cx.budget.is_tight();
    let may_deliver = env.links[lane].is_open() && !is_winding_down(channel, lane, env);
    let (has_carried, global_prefetch) = (channel.deliveries.has_carried(), channel.consumers.qos().global);
    let conditions = Conditions { is_forced, may_deliver, has_carried, global_prefetch };
    let mut surplus = std::mem::take(&mut channel.surplus);
    let message = surplus.pop(conditions, |id| is_forced || (may_deliver && has_room(channel, lane, id, env)));
    channel.surplus = surplus;
    message
}

/// Something may have made room.
#[inline]
pub fn review_surplus(channel: &Channel, env: &mut Env) {
    if let Some(lane) = channel.placement.delivery_lane().filter(|_| !channel.surplus.is_empty()) {
        env.cx.schedule(Task::Lane(lane));
    }
}

/// Forgets the settlements whose messages have not come again, once the broker must have let go of the lost link.
pub fn expire_outcomes(channel: &mut Channel, env: &mut Env) {
    let Some(carryover) = channel.deliveries.carryover().filter(|it| it.remembers_outcomes()) else { return };
    let idle_for = if env.session.is_held() {
        Default::default()
    } else {
        env.session.flow().own_time_since(carryover.settled_at(), env.cx.now)
    };
    match (2 * FAILOVER_TIME).checked_sub(idle_for).filter(|left| !left.is_zero()) {
        Some(left) => env.wake_at(env.cx.after(left)),
        None => channel.deliveries.forget_outcomes(),
    }
}
