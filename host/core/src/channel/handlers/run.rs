//! What a channel does when it is woken.

use super::{consume, moves, redeliver, stand_in};
use crate::channel::backlog::Command;
use crate::channel::env::Env;
use crate::channel::placement::Placement;
use crate::channel::{Channel, Next};
use crate::close_reason::CloseReason;
use crate::frame::code;

pub fn next(channel: &mut Channel, env: &mut Env) -> Next {
    if channel.closing.is_released() {
        return channel.finish_close(env);
    }
    moves::close_spent_lanes(channel, env);
    redeliver::review_surplus(channel, env);
    if channel.backlog.in_flight().is_some() || channel.consumers.awaits_answer() || stand_in::awaits_turn(channel, env)
    {
        return Next::Wait;
    }
    if !matches!(channel.backlog.front(), Some(Command::Release)) {
        moves::leave_overdue_lane(channel, env);
        if channel.closing.is_released() || moves::leave_consumer_lane(channel, env) {
            return Next::Wait;
        }
        if channel.consumers.has_changes()
            && !next_needs_no_broker(channel, env)
            && !moves::is_finishing(channel, env.links)
        {
            match channel.consumers.next_change() {
                None => channel.consumers.finish_changes(channel.placement.delivery_lane(), env),
                Some(change) => {
                    consume::make_change(channel, change, env);
                    return Next::Wait;
                }
            }
        }
        if channel.is_paused(env.session, env.cx.now) {
            return Next::Wait;
        }
    }
    if channel.backlog.is_empty() {
        channel.place(Placement::leave_misplaced_lane, env).ok();
    }
    channel.backlog.pop(env.session.usage_mut()).map_or(Next::Wait, Next::Run)
}

/// So that a worker can finish and stop in an outage, while its other consumers wait to be attached.
fn next_needs_no_broker(channel: &Channel, env: &Env) -> bool {
    match channel.backlog.front() {
        Some(Command::Request(request)) => consume::lost_consumer_cancelled_by(channel, request, env.session).is_some(),
        Some(Command::Settle(..)) => env.session.is_held() && channel.placement.lanes().next().is_none(),
        _ => false,
    }
}

pub fn timer(channel: &mut Channel, env: &mut Env) {
    if channel.backlog.expire_pause(env.cx.now) {
        env.session.flow_mut().note_resumed(env.cx.now);
    } else if channel.backlog.paused_until() > env.cx.now {
        env.wake_at(channel.backlog.paused_until());
    }
    let awaits_link = channel.placement.lane().is_none() && !channel.backlog.is_empty();
    redeliver::expire_outcomes(channel, env);
    channel.marks.iter_mut().for_each(|marks| marks.drop_stale(|tag| channel.deliveries.holds(tag)));
    channel.placement.expire_pin(awaits_link || channel.backlog.in_flight().is_some(), env);
    while let Some((until, id)) = channel.consumers.first_held() {
        if until > env.cx.now {
            env.wake_at(until);
            break;
        }
        let reason = CloseReason::general(code::NOT_FOUND, "the consumer's queue did not come back");
        consume::lose(channel, id, &reason.reply, env);
    }
    env.wake();
}

/// For a shutdown, in which a publish that a plugin went on delaying would be lost.
pub fn end_pause(channel: &mut Channel, env: &mut Env) {
    if channel.backlog.paused_until() > env.cx.now {
        channel.backlog.pause_until(env.cx.now);
        env.wake();
    }
}
