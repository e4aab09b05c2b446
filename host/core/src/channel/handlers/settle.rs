//! A client's acks, nacks and rejects.

use super::{consume, lane_loss, measure, moves, redeliver};
use crate::channel::deliveries::{Settled, Settlement, Settling};
use crate::channel::{Channel, Command, Env, Pin};
use crate::policy::{CloseOrigin, Deferral, Direction, Disposition, Outcome, SettlementEvent, SettlementVerdict};
use crate::rabbitmq::streams;

/// With the tag that it is for.
type Deferred = Option<(u64, Box<Deferral>)>;

/// Returns the command if it has to wait.
#[inline]
pub fn settle(channel: &mut Channel, settlement: Settlement, deferred: Deferred, env: &mut Env) -> Option<Command> {
    let consumer_lane = channel.placement.consumer_lane();
    let may_overtake = consumer_lane.is_some() || (channel.placement.has_parked() && channel.deliveries.has_carried());
    if may_overtake && channel.placement.fence_publishes(env).is_err() {
        return Some(Command::Settle(settlement, deferred));
    }
    if deferred.is_none() && env.cx.interests.wants(Direction::ToBroker, settlement.id()) {
        channel.filter_or_close(Direction::ToBroker, &settlement.method().to_vec(), env)?;
    }
    if channel.marks.is_some() && channel.deliveries.knows(settlement) {
        return settle_marked(channel, settlement, deferred, env);
    }
    apply(channel, settlement, env);
    None
}

/// Asks about each marked delivery that it covers. One that a plugin wants otherwise is settled alone, ahead of the rest.
#[cold]
fn settle_marked(
    channel: &mut Channel,
    settlement: Settlement,
    mut deferred: Deferred,
    env: &mut Env,
) -> Option<Command> {
    let (asked, settlement) = (settlement.disposition(), settlement.checked());
    while let Some((tag, mut mark)) =
        channel.marks.as_mut().and_then(|marks| marks.take_first_delivery(settlement.tags()))
    {
        if !channel.deliveries.holds(tag) || channel.closing.is_released() {
            continue;
        }
        let resumed =
            Deferral::resume(deferred.take().filter(|&(other, _)| other == tag).map(|(_, deferral)| deferral));
        let (client, transactional) = (env.session.info(), channel.is_transactional());
        let event = SettlementEvent { client, channel: channel.number, disposition: asked, transactional };
        match env.cx.policy.settlement(&event, &mut *mark, resumed) {
            SettlementVerdict::Defer(ticket) => {
                channel.marks.get_or_insert_default().add_delivery(tag, mark);
                env.wake();
                return Some(Command::Settle(settlement, Some((tag, env.cx.defer(ticket)))));
            }
            // A stream takes nothing but acks.
            SettlementVerdict::Settle(other)
                if other != asked && (other == Disposition::Ack || !channel.consumers.has_read_stream()) =>
            {
                mark.end(Outcome::Settled(other));
                apply(channel, Settlement::of(tag, other), env);
                if settlement.tags() == (tag..=tag) {
                    return None;
                }
            }
            SettlementVerdict::Settle(_) => mark.end(Outcome::Settled(asked)),
        }
    }
    if !channel.closing.is_released() {
        apply(channel, settlement, env);
    }
    None
}

fn apply(channel: &mut Channel, settlement: Settlement, env: &mut Env) {
    // The move requeues the delivery, and leaves its tag stale.
    if let Some(lane) = channel.placement.consumer_lane()
        && !streams::takes_settlement(settlement.id())
        && channel.consumers.any_reads_stream()
    {
        channel.placement.add_pin(Pin::Consume, env);
        lane_loss::leave_consumer_lane_now(channel, lane, env);
    }
    let (in_transaction, now) = (channel.is_transactional(), env.cx.now);
    let how = Settling { in_transaction, has_gaps: has_gaps(channel, env), now };
    let settled = channel.deliveries.settle(settlement, how, |id, count| {
        if let Some(holder) = channel.consumers.holder_mut(id) {
            holder.note_settled(count, in_transaction, now);
            if env.cx.meter.is_on() {
                measure::settled(holder.queue(), settlement, count, env);
            }
        }
        channel.consumers.review_holder(id, env);
        channel.surplus.review(id);
    });
    channel.delivery_timings.iter_mut().for_each(|timings| timings.end(settlement.tags(), now, |_| ()));
    match settled {
        Ok(settled) => send_settled(channel, settled, env),
        Err(reason) => channel.fail(reason, CloseOrigin::Broker, env),
    }
}

/// A delivery that has waited for room may be anywhere on its way to the client, or have been withheld.
#[inline]
fn has_gaps(channel: &Channel, env: &Env) -> bool {
    channel.surplus.was_used()
        && (!(channel.surplus.is_empty() && channel.closing.is_open() && env.session.is_open())
            || channel.placement.delivery_lane().is_some_and(|lane| !env.links[lane].delayed().is_empty()))
}

#[inline]
fn send_settled(channel: &mut Channel, Settled { method, singles }: Settled, env: &mut Env) {
    let own_lane = channel.placement.delivery_lane();
    for (lane, method) in singles.into_iter().chain(method.map(|method| (None, method))) {
        lane.into_iter().for_each(|parked| consume::fetch_consumers(channel, parked, env));
        lane.or(own_lane).into_iter().for_each(|lane| env.links.send_settlement(lane, &method, env.cx));
    }
    moves::close_spent_lanes(channel, env);
    redeliver::review_surplus(channel, env);
    redeliver::expire_outcomes(channel, env);
}
