//! What becomes of the work in flight when a channel has to go on without a lane.

use super::consume;
use crate::channel::Channel;
use crate::channel::backlog::Command;
use crate::channel::env::{Env, Escalation};
use crate::channel::pin::Pin;
use crate::channel::request::Request;
use crate::close_reason::CloseReason;
use crate::frame::{MethodId, code};
use crate::id::{ConsumerId, LaneId, Time};
use crate::link::{Links, Role};
use crate::policy::{ChannelMode, CloseOrigin, Exposure, Reply};
use crate::rabbitmq::replies;
use crate::session::Phase;

/// Adds what would be in doubt if the lane were lost.
pub fn expose(channel: &Channel, lane: LaneId, links: &Links, exposure: &mut Exposure) {
    if channel.placement.lane() == Some(lane) {
        let lane = &links[lane];
        exposure.unconfirmed += if lane.mode() == ChannelMode::Plain { lane.pending().unfenced() } else { 0 };
        exposure.awaiting_confirm += channel.publishes.unconfirmed();
        exposure.transactions += u32::from(channel.outstanding().transaction);
    }
    if channel.placement.delivery_lane() == Some(lane) {
        exposure.unacked += channel.deliveries.unacked();
        exposure.consumers += channel.consumers.len() as u32;
    }
}

/// Goes on without one of its lanes, settling all that was in flight on it.
pub fn lose(channel: &mut Channel, lane: LaneId, link_was_lost: bool, env: &mut Env) {
    let (had_publishes, had_deliveries) =
        (channel.placement.lane() == Some(lane), channel.placement.delivery_lane() == Some(lane));
    let had_request = env.links[lane].pending().has_client_request() || channel.placement.lanes().count() == 1;
    channel.placement.detach(lane, env);
    let mut copies = Vec::new();
    if had_publishes {
        // A client that has been closed knows to send again.
        if env.session.is_open() && !channel.closing.is_released() {
            copies = channel.publishes.take_copies(env.links[lane].pending());
        }
        channel.nack_unconfirmed(env);
    }
    if had_deliveries {
        channel.deliveries.lose(lane);
        channel.surplus = Default::default();
        channel.recount_deliveries(env);
        channel.consumers.note_answer();
        for id in channel.consumers.ids() {
            if !channel.consumers.detach(id, env) {
                consume::cancelled(channel, id, true, env);
            }
        }
    }
    let request = if had_request { channel.backlog.end_request() } else { None };
    if channel.closing.is_released() {
    } else if had_publishes && channel.outstanding().transaction {
        fail_in_doubt(channel, MethodId::TX_COMMIT, "the link to the broker was lost during a transaction", env);
    } else if let Some(request) = request {
        retry(channel, *request, link_was_lost, env);
    }
    for publish in copies.into_iter().rev() {
        channel.put_back(publish, env.session.usage_mut());
    }
}

fn retry(channel: &mut Channel, mut request: Request, link_was_lost: bool, env: &mut Env) {
    if !request.note_unanswered(link_was_lost) {
        let detail = "the link to the broker was lost, and the outcome of this request is unknown";
        return fail_in_doubt(channel, request.id(), detail, env);
    }
    if request.is_suspect() {
        channel.placement.add_pin(Pin::Suspect, env);
    }
    if env.session.is_open() || !request.takes_messages() {
        channel.put_back(Command::Request(request), env.session.usage_mut());
    }
}

pub fn fail_in_doubt(channel: &mut Channel, about: MethodId, detail: &str, env: &mut Env) {
    let reason = CloseReason::error(code::PRECONDITION_FAILED, about, detail);
    if env.session.phase() == Phase::ClosedByClient {
        // It hears of no channel error, and close-ok would vouch for what is dropped.
        env.escalate(Escalation::CloseAndFail(CloseReason::general(code::CONNECTION_FORCED, detail), reason));
    } else {
        channel.fail(reason, CloseOrigin::Broker, env);
    }
}

/// Closes the lane that its consumers share with others'. What they hold is redelivered.
pub fn leave_consumer_lane_now(channel: &mut Channel, lane: LaneId, env: &mut Env) {
    if !channel.closing.is_released() {
        lose(channel, lane, false, env);
        // What it holds comes back only with its close, so that is not put off for long.
        env.links.close_consuming_lane(lane, Vec::new(), true, env.cx);
    }
}

/// The broker has closed a lane over attaching a consumer. Returns since when that has failed,
/// unless the consumer goes back to waiting for its queue.
pub fn attach_refused(
    channel: &mut Channel,
    id: ConsumerId,
    lane: LaneId,
    reply: &Reply,
    env: &mut Env,
) -> Option<Time> {
    let over_arguments = reply.code == code::PRECONDITION_FAILED;
    let is_held = reply.code == code::NOT_FOUND && channel.consumers.detach_held(id, env);
    if is_held {
        channel.consumers.hold_again(env);
    }
    let failing = channel.consumers.get_mut(id).filter(|_| !is_held);
    let since = failing.map(|consumer| consumer.note_attach_failed(over_arguments, env.cx.now));
    lose(channel, lane, false, env);
    since
}

/// The broker has closed a lane over anything else.
pub fn closed_by_broker(channel: &mut Channel, lane: LaneId, reason: Box<CloseReason>, env: &mut Env) {
    // Each try ends the lane, and would have the deliveries of its consumers come again.
    let may_retry = replies::is_lock(&reason.reply)
        && channel.consumers.is_empty()
        && channel.closing.is_open()
        && env.links[lane].pending().has_client_request();
    match channel.backlog.in_flight_mut().filter(|_| may_retry).and_then(|it| it.note_locked_out(env.cx.now)) {
        Some(next_try) => {
            channel.pause_until(next_try, env);
            lose(channel, lane, false, env);
        }
        None => channel.fail(reason, CloseOrigin::Broker, env),
    }
}

/// Frees a request or close that is stuck behind a neighbour's publish in an alarm. Any request on a
/// shared link can be made twice.
pub fn leave_if_blocked(channel: &mut Channel, lane: LaneId, env: &mut Env) {
    let link = env.links.link_of(lane);
    let is_blocked = link.is_blocked() && matches!(link.role(), Role::Shared(_));
    let waits = !env.links[lane].is_open() || channel.backlog.in_flight().is_some();
    if is_blocked
        && waits
        && channel.placement.lane() == Some(lane)
        && !channel.has_publishes_in_flight(lane, env.links)
    {
        lose(channel, lane, false, env);
        env.links.close_lane(lane, env.cx);
    }
}
