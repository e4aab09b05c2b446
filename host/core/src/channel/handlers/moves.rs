//! Planned moves of a channel's consumers. They are cancelled on the old lane and attached on a new one, and the
//! old lane stays open until what the client holds has been settled there.

use super::{consume, lane_loss};
use crate::channel::Channel;
use crate::channel::consumer::{Consumer, ConsumerState};
use crate::channel::env::Env;
use crate::channel::pin::Pin;
use crate::channel::placement::Placement;
use crate::frame::MethodId;
use crate::id::LaneId;
use crate::link::Links;
use crate::session::Phase;

const DELAYED_POLL: std::time::Duration = std::time::Duration::from_millis(10);

/// For a channel that needs all of its work on one lane.
pub fn pin_with_consumers(channel: &mut Channel, pin: Pin, env: &mut Env) {
    channel.placement.add_pin(pin, env);
    channel.placement.start_leaving_consumer_lane();
    env.wake();
}

/// Takes the consumers off a shared link, if that is called for. True while the channel has to wait for it.
#[inline]
pub fn leave_consumer_lane(channel: &mut Channel, env: &mut Env) -> bool {
    let Some(lane) = channel.placement.consumer_lane_to_leave(env.links) else { return false };
    if channel.consumers.has_sole() {
        lane_loss::leave_consumer_lane_now(channel, lane, env);
        return false;
    }
    // Each answer wakes the channel, and looking at all consumers each time would cost their square.
    if !env.links[lane].pending().is_empty() || channel.consumers.suspend(lane, |it| !stays_behind(channel, it), env) {
        return true;
    }
    if !env.links[lane].delayed().is_empty() {
        // A deferred delivery can be resumed at any moment, and nothing tells the channel when it has passed.
        let until = env.links[lane].delayed().until(env.cx.now).min(env.cx.after(DELAYED_POLL));
        env.wake_at(until.max(env.session.flow().throttled_until()));
        return true;
    }
    if !park(channel, lane, env) {
        lane_loss::leave_consumer_lane_now(channel, lane, env);
    }
    false
}

/// Before its client changes its group. True once it has no lane but on the private link, and parked ones with deliveries.
pub fn leave_shared_links(channel: &mut Channel, env: &mut Env) -> bool {
    if channel.placement.consumer_lane().is_some() && !channel.placement.is_leaving_consumer_lane() {
        channel.placement.start_leaving_consumer_lane();
        env.wake();
    }
    // A lane that is closing goes by itself.
    if !channel.closing.is_released() && channel.backlog.in_flight().is_none() {
        channel.place(Placement::leave_shared_lanes, env).ok();
    }
    channel.placement.lanes().all(|lane| env.links.link_of(lane).owner().is_some())
}

/// Nothing of it would be lost, or be delivered again, by a move.
pub fn costs_nothing(channel: &Channel) -> bool {
    !channel.must_settle_in_place()
        && channel.deliveries.can_park()
        && !channel.consumers.iter().any(|(_, it)| it.ends_with_its_link() || it.is_exclusive())
}

/// Gives up the lane that a move has waited on for too long. What is unconfirmed there is sent again, as at a loss.
#[inline]
pub fn leave_overdue_lane(channel: &mut Channel, env: &mut Env) {
    if let Some(lane) = channel.placement.overdue_lane(channel.outstanding(), env) {
        if env.session.phase() == Phase::ClosedByClient {
            let detail = "the broker has not confirmed publishes that came before the close";
            return lane_loss::fail_in_doubt(channel, MethodId::BASIC_PUBLISH, detail, env);
        }
        lane_loss::lose(channel, lane, false, env);
        env.links.close_lane(lane, env.cx);
    }
}

/// Before a planned close of the lane's link. True while deliveries may be on their way. A queue that ends with its
/// link or its consumer loses least by being consumed to the last, so it is left alone unless the lane `stays_open`.
pub fn suspend(channel: &mut Channel, lane: LaneId, stays_open: bool, env: &mut Env) -> bool {
    // A standby would start ahead of what the channel holds.
    let may_cancel = |it: &Consumer| (it.no_ack() || !channel.consumers.has_sole()) && !stays_behind(channel, it);
    if !channel.backlog.is_empty() && is_finishing(channel, env.links) {
        // Its commands queue behind consumers that are not attached until it has finished.
        env.wake();
    }
    channel.placement.delivery_lane() == Some(lane)
        && channel.consumers.suspend(lane, |it| may_cancel(it) && (stays_open || !it.ends_with_its_link()), env)
}

/// The broker counts what the proxy does, so it sends this consumer nothing until the client settles something.
fn stays_behind(channel: &Channel, consumer: &Consumer) -> bool {
    consumer.may_stay_behind() && !channel.deliveries.has_carried() && !channel.must_settle_in_place()
}

/// Some of what its queues have would be lost with them.
pub fn may_have_backlog(channel: &Channel) -> bool {
    let global = channel.consumers.qos().global;
    channel.consumers.iter().any(|(_, it)| it.state() == ConsumerState::Live && it.may_have_backlog(global))
}

/// A queue that ends with its link is filling, and nobody will read it.
pub fn has_unread_queue(channel: &Channel) -> bool {
    channel.consumers.iter().any(|(_, it)| it.ends_with_its_link() && it.state() != ConsumerState::Live)
}

/// Its lane cannot be parked, so it works on there for as long as it holds anything.
pub fn is_finishing(channel: &Channel, links: &Links) -> bool {
    channel.placement.lane().is_some_and(|lane| links.link_of(lane).is_draining()) && channel.holds_up_drain()
}

/// Closing the lane would requeue something, and keeping it open would not.
pub fn is_worth_parking(channel: &Channel, lane: LaneId) -> bool {
    channel.placement.delivery_lane() == Some(lane)
        && !channel.closing.is_released()
        && !channel.must_settle_in_place()
        && channel.deliveries.holds_any(lane)
        && channel.deliveries.can_park()
}

/// For a lane with nothing in flight, and no consumer left that has room. False if there is no point in keeping it.
pub fn park(channel: &mut Channel, lane: LaneId, env: &mut Env) -> bool {
    let is_kept = is_worth_parking(channel, lane);
    if is_kept {
        let staying = channel.consumers.leave_behind(env);
        env.links[lane].leave_consumers(staying);
        channel.deliveries.park(lane);
        channel.surplus = Default::default();
        channel.placement.park(lane, env);
    }
    is_kept
}

/// Closes the lanes that the channel has left and no longer needs.
#[inline]
pub fn close_spent_lanes(channel: &mut Channel, env: &mut Env) {
    if channel.placement.has_parked() {
        for lane in channel.placement.parked().to_vec() {
            if !channel.deliveries.has_carried_on(lane) {
                consume::fetch_consumers(channel, lane, env);
            }
        }
        channel.placement.close_parked(|lane| channel.deliveries.has_carried_on(lane), env);
    }
}

/// A lane that the channel had left has ended, with its link or at the broker's word. True if the client held anything on it.
pub fn lose_parked(channel: &mut Channel, lane: LaneId, env: &mut Env) -> bool {
    let held_any = channel.deliveries.has_carried_on(lane) && !channel.closing.is_released();
    env.links[lane].take_left_consumers().iter().for_each(|tag| channel.consumers.fetch(tag, env));
    channel.placement.detach(lane, env);
    if held_any {
        channel.deliveries.lose_parked(lane);
        channel.recount_deliveries(env);
        env.session.start_delivery_review(env.cx);
    }
    held_any
}
