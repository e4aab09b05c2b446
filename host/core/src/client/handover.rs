//! Takes a client off its private link when that is drained, so that nothing is delivered again.

use std::time::Duration;

use super::Client;
use super::channels::{Channels, Env};
use crate::channel::handlers::moves;
use crate::frame::Method;
use crate::id::{ChannelId, LaneId, LinkId};
use crate::link::Requester;
use crate::rabbitmq::REPLY_TIMEOUT;

/// For a client to read on, while deliveries are still on their way.
const READER_TIMEOUT: Duration = Duration::from_secs(60);

/// For a client to work off the queues that end with its link.
const BACKLOG_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq, Eq)]
pub enum Drain {
    Wait,
    CloseLink,
    /// The link stays open for what the client holds. These lanes are closing, and the client is to go on without them.
    Leave(Vec<LaneId>),
}

/// It has nothing that a move could take from it: no temporary queue, lock or transaction.
pub fn costs_nothing(client: &Client, channels: &Channels) -> bool {
    let session = &client.session;
    session.is_open()
        && !session.is_held()
        && session.is_recoverable()
        && session.journal().is_none_or(|journal| journal.temporary_queues().next().is_none())
        && channels.of(session).all(moves::costs_nothing)
}

/// Takes the next step in draining the client's private link.
pub fn advance(client: &mut Client, id: LinkId, env: &mut Env) -> Drain {
    let (lanes, now) = (env.pools.links()[id].lanes().ids(), env.cx.now);
    lanes.iter().for_each(|&lane| env.pools.links_mut().fence(lane, env.cx));
    // The broker needs its time after an alarm, when it reads what has piled up.
    if env.pools.links()[id].is_blocked() {
        env.pools.links_mut()[id].restart_drain_timeout(now);
    }
    let has_backlog = env.channels.of(&client.session).any(moves::may_have_backlog);
    let link = &mut env.pools.links_mut()[id];
    match link.watch_backlog(has_backlog, now) {
        Some(since) if now < since + BACKLOG_TIMEOUT => {
            link.restart_drain_timeout(now);
            return Drain::Wait;
        }
        Some(_) if has_backlog => return Drain::CloseLink,
        _ => {}
    }
    let (link, links) = (&env.pools.links()[id], env.pools.links());
    let is_quiet = !link.is_blocked() && lanes.iter().all(|&lane| is_quiet(lane, env));
    let (is_overdue, is_read) = (now >= link.deadline(), now < link.heard_at() + READER_TIMEOUT);
    let is_consuming = |lane: LaneId| Some((links[lane].channel().filter(|_| links[lane].is_open())?, lane));
    let channels: Vec<_> = lanes.iter().copied().filter_map(is_consuming).collect();
    let transactional: Vec<_> =
        channels.iter().copied().filter(|&(id, _)| env.channels[id].is_transactional()).collect();
    suspend(client, &transactional, false, env);
    // A reply that comes now is lost with its queue.
    let awaits_reply = || client.session.unanswered_request().is_some_and(|sent_at| now < sent_at + REPLY_TIMEOUT);
    if !is_overdue && (!is_quiet || awaits_reply()) {
        return Drain::Wait;
    }
    if suspend(client, &channels, false, env) {
        return if is_read { Drain::Wait } else { Drain::CloseLink };
    }
    let is_holding = |&(channel, lane): &(ChannelId, LaneId)| moves::is_worth_parking(&env.channels[channel], lane);
    let holding: Vec<_> = channels.iter().copied().filter(is_holding).collect();
    if holding.is_empty() || !client.session.is_open() || !client.session.is_recoverable() {
        let has_fresh_acks = lanes.iter().any(|&lane| env.pools.links()[lane].may_buffer_settlements(now));
        let is_urgent = is_overdue || env.channels.of(&client.session).any(moves::has_unread_queue);
        return if has_fresh_acks && !is_urgent { Drain::Wait } else { Drain::CloseLink };
    }
    if suspend(client, &holding, true, env) {
        return if is_read { Drain::Wait } else { Drain::CloseLink };
    }
    // What a channel could not finish in time goes with its lane alone.
    if !lanes.iter().all(|&lane| is_settled(lane, env)) || env.pools.links()[id].is_blocked() {
        return Drain::CloseLink;
    }
    // An error closes the lane, so one is taken that closes anyway.
    let spare = channels.iter().find(|it| !holding.contains(it)).unwrap_or(&holding[0]);
    delete_exclusive_queues(client, spare.1, env);
    for (channel, lane) in holding {
        client.with_channel(channel, env, |channel, env| moves::park(channel, lane, env));
    }
    let links = env.pools.links_mut();
    let rest: Vec<_> = lanes.into_iter().filter(|&lane| links[lane].parked_for().is_none()).collect();
    rest.iter().for_each(|&lane| links.close_lane(lane, env.cx));
    Drain::Leave(rest)
}

/// The broker has all that was sent on the lane, and has answered it.
fn is_settled(id: LaneId, env: &Env) -> bool {
    let links = env.pools.links();
    let channel = links[id].channel().map(|channel| &env.channels[channel]);
    links[id].is_quiet(channel.is_some_and(|it| it.publishes().awaits_confirms()), env.cx.now)
        && !channel.is_some_and(|it| it.has_publishes_in_flight(id, links))
}

fn is_quiet(id: LaneId, env: &Env) -> bool {
    let links = env.pools.links();
    is_settled(id, env) && !links[id].channel().is_some_and(|it| moves::is_finishing(&env.channels[it], links))
}

/// True while deliveries may be on their way.
fn suspend(client: &mut Client, lanes: &[(ChannelId, LaneId)], stay_open: bool, env: &mut Env) -> bool {
    let suspend = |&(id, lane): &(ChannelId, LaneId)| {
        client.with_channel(id, env, |it, env| moves::suspend(it, lane, stay_open, env))
    };
    lanes.iter().map(suspend).filter(|&is_delivering| is_delivering).count() > 0
}

/// They would stay locked for as long as the link is open. One that goes by itself may be the new link's before the
/// broker gets to the delete, which it would then refuse.
fn delete_exclusive_queues(client: &Client, lane: LaneId, env: &mut Env) {
    let Some(journal) = client.session.journal() else { return };
    let stays = |queue: &&[u8]| !journal.is_known_gone(queue) && !journal.ends_with_its_consumers(queue);
    for queue in journal.exclusive_queues().filter(stays) {
        let delete = Method::QueueDelete { ticket: 0, queue: journal.broker_name(queue).unwrap_or(queue), flags: 0 };
        env.pools.links_mut().send_request(lane, &delete, Requester::Lane, env.cx);
    }
}
