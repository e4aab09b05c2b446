//! Carries out what a client's `Recovery` and `Replay` ask for.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::Client;
use super::channels::{Channels, Env};
use super::setbacks::{self, Refused};
use crate::channel::handlers::{consume, lane_loss};
use crate::channel::{Channel, Consumer, ConsumerState};
use crate::close_reason::CloseReason;
use crate::context::Context;
use crate::frame::{Method, Table, code, flag};
use crate::id::{ChannelId, ConsumerId, LaneId, Task, Time};
use crate::journal::Entry;
use crate::link::{Owner, Requester};
use crate::loss_log::Lost;
use crate::policy::{Item, Reply};
use crate::pool::{Pool, Signature};
use crate::rabbitmq::FAILOVER_TIME;
use crate::rabbitmq::hazards::{self, REPLY_TO};
use crate::recovery::{Impact, Next, Recovery, Refusal, Replay, Situation, Step, retry};
use crate::session::{LinkClass, Phase, Secret, Session};
use crate::shared::Status;

/// Holds a client through the loss of a link, as the policy has asked.
pub fn hold(client: &mut Client, impact: &Impact, timeout: Duration, env: &mut Env) {
    let is_first = !client.session.is_held();
    if is_first {
        client.session.forget_expired_queues(impact.since(), env.cx);
    }
    let session = &client.session;
    // Unless it came after a restart, a private link that is still open shows that the broker has forgotten nothing.
    let needs_replay = (session.is_open() || env.channels.have_waiting_publishes(session))
        && session.membership().private_link().is_none_or(|link| env.pools.links()[link].is_dialling());
    let may_have_restarted = impact.is_in_doubt(session.id());
    start(client, &impact.reason(), timeout, true, needs_replay || may_have_restarted, env);
    if let Some(recovery) = client.session.recovery_mut() {
        recovery.note_loss(env.cx.after(impact.lock_time()));
        if is_first && impact.is_within_cluster() {
            recovery.note_move();
        }
    }
    if is_owed_answer(&client.session, env) {
        owe_answer(&mut client.session, false, env.cx);
    }
}

/// For a client that the policy does not hold, and that may have lost nothing. Closing it could be for
/// nothing, and leaving it could hide a restart.
pub fn replay_in_doubt(client: &mut Client, reason: &Reply, env: &mut Env) {
    if client.session.is_open() && !env.cx.stopping {
        start(client, reason, 2 * FAILOVER_TIME, false, true, env);
    }
}

/// For a client that has just joined a pool of another group.
pub(super) fn replay_after_cutover(client: &mut Client, reason: &Reply, env: &mut Env) {
    start(client, reason, 2 * FAILOVER_TIME, false, true, env);
}

/// Closes a client that is not to wait any longer. The publishes that it takes for sent wait on.
pub fn tell(client: &mut Client, reason: &Reply, env: &mut Env) {
    let closing = CloseReason::of(reason.clone());
    client.cut_off(&closing, env);
    if env.cx.stopping || !env.channels.of(&client.session).any(Channel::has_publishes_to_keep) {
        return client.give_up(&closing, env);
    }
    start(client, reason, Duration::ZERO, false, true, env);
    if client.session.recovery_mut().is_some_and(|it| it.keep_publishes(env.cx.limits().max_hold, env.cx.now)) {
        env.cx.losses.add(Lost::PublishingClients, 1, client.session.info().id, &reason.text);
        client.with_each_channel(env, |channel, env| channel.keep_only_publishes(&reason.text, env));
    } else {
        client.give_up(&closing, env);
    }
}

/// Before a close or a cancel of the client's is run. If it is held, it is told rather than left waiting.
pub fn note_ending(session: &mut Session, channel: Option<ChannelId>, env: &mut Env) {
    let is_closed = session.phase() == Phase::ClosedByClient;
    let Some(recovery) = session.recovery_mut() else { return };
    let has_earlier =
        is_closed || recovery.any_is_ending(|id| env.channels.contains(id) && env.channels[id].is_ending());
    recovery.note_ending(channel);
    owe_answer(session, !has_earlier, env.cx);
}

/// `is_first` if all earlier ones have had their answers.
fn owe_answer(session: &mut Session, is_first: bool, cx: &mut Context) {
    session.recovery_mut().into_iter().for_each(|it| it.owe_answer_by(cx.after(cx.limits().close_wait), is_first));
    cx.schedule(Task::Client(session.id()));
}

/// A web request that the proxy cannot answer for the broker is better failed than held.
fn is_owed_answer(session: &Session, env: &Env) -> bool {
    let channels = || env.channels.of(session);
    is_ending(session, env.channels)
        || (session.is_answered_locally(env.cx)
            && channels().all(|it| it.consumers().is_empty())
            && channels().any(|it| !it.backlog().is_answered()))
}

fn is_ending(session: &Session, channels: &Channels) -> bool {
    session.phase() == Phase::ClosedByClient || (session.is_open() && channels.of(session).any(Channel::is_ending))
}

/// Starts a recovery, or starts one again with its first deadline.
fn start(client: &mut Client, reason: &Reply, timeout: Duration, by_policy: bool, needs_replay: bool, env: &mut Env) {
    let was_replaying = client.end_replay(env);
    let (session, cx) = (&mut client.session, &mut *env.cx);
    let has_journal = session.journal().is_some();
    let ending: Vec<_> =
        session.channels().iter().filter(|&id| !session.is_held() && env.channels[id].is_ending()).collect();
    let recovery =
        session.start_recovery(|| Recovery::new(reason.clone(), cx.now, cx.after_hold(timeout), cx.shared.clone()));
    recovery.note_ending(ending);
    recovery.restart(needs_replay || was_replaying, has_journal, by_policy);
    session.review_at(deadline(session), cx);
    session.wake(cx);
}

fn deadline(session: &Session) -> Time {
    session.recovery().map_or(Time::MAX, Recovery::deadline)
}

fn deadline_for(refusal: &Reply, session: &Session) -> Time {
    session.recovery().map_or(Time::MAX, |recovery| recovery.deadline_for(refusal))
}

/// Takes the steps of the client's replay and recovery that can be taken now.
pub fn advance(client: &mut Client, env: &mut Env) {
    if client.session.recovery_mut().is_some_and(|recovery| recovery.take_overdue_answer(env.cx.now))
        && is_owed_answer(&client.session, env)
        && let Some(reason) = client.session.recovery().map(|recovery| recovery.reason().clone())
    {
        return tell(client, &reason, env);
    }
    if let Some(reason) = setbacks::review_deliveries(&mut client.session, env) {
        return tell(client, &reason, env);
    }
    advance_replay(client, env);
    let session = &mut client.session;
    let (Some(recovery), Some(pool)) = (session.recovery(), env.pools.of(session)) else { return };
    let is_replaying = client.replay.is_some();
    let situation = Situation {
        can_dial: pool.open_links() > 0 || session.secret().is_some(),
        is_replaying,
        has_publishes: !is_replaying && recovery.may_wait_for_others() && env.channels.have_waiting_publishes(session),
    };
    let Some(next) = session.recovery_mut().map(|recovery| recovery.advance(situation, env.cx.now)) else { return };
    if !matches!(next, Next::GiveUp(_)) {
        session.review_at(session.recovery().map_or(Time::MAX, Recovery::next_deadline), env.cx);
    }
    match next {
        Next::GiveUp(reason) => give_up_waiting(client, &reason, env),
        Next::WaitForBroker => env.pools.wait_for_broker(session, env.cx),
        Next::StartReplay => {
            start_replay(client, env);
            env.cx.schedule(Task::Client(client.session.id()));
        }
        Next::Continue => env.cx.schedule(Task::Client(session.id())),
        Next::WaitForReplay => {}
        Next::WaitUntil(at) => session.review_at(at, env.cx),
        Next::WakeChannels => session.wake(env.cx),
        Next::Finish if is_restored(session, env) => finish(client, env),
        Next::Finish => {}
    }
}

fn give_up_waiting(client: &mut Client, reason: &Reply, env: &mut Env) {
    let session = &mut client.session;
    let has_unread = session.is_open()
        && session.socket().is_paused()
        && env.channels.of(session).any(Channel::has_publishes_to_keep);
    if has_unread && session.recovery_mut().is_some_and(|recovery| recovery.read_last(env.cx.now)) {
        session.review_at(deadline(session), env.cx);
        session.resume_reading(env.cx);
    } else {
        tell(client, reason, env);
    }
}

fn is_restored(session: &Session, env: &Env) -> bool {
    let is_ready = |channel: &Channel| {
        let has_tried = channel.backlog().is_empty()
            || channel.placement().lanes().next().is_some()
            || session.flow().awaits_alarm_end()
            || channel.is_in_line(session)
            || channel.is_paused(session, env.cx.now);
        channel.closing().is_released() || (channel.consumers().is_in_sync() && has_tried)
    };
    !session.membership().is_waiting()
        && session.membership().private_link().is_none_or(|link| env.pools.links()[link].is_open())
        && (session.secret().is_none_or(Secret::is_settled) || !session.is_open())
        && !env.channels.any(session, |channel| !is_ready(channel))
}

fn finish(client: &mut Client, env: &mut Env) {
    let (is_open, now) = (client.session.is_open(), env.cx.now);
    let Some(recovery) = client.end_recovery(if is_open { "restored" } else { "left" }, env) else { return };
    let session = &mut client.session;
    session.flow_mut().note_resumed(now);
    session.start_delivery_review(env.cx);
    env.cx.metrics().observe_wait("recovery", recovery.duration(now));
    let consumers = env.channels.count_consumers(session) as u32;
    if let Some(report) = recovery.report(session.info(), consumers, now).filter(|_| is_open) {
        env.cx.policy.restored(&report);
    }
    env.pools.links().unblock(session, env.cx);
}

fn start_replay(client: &mut Client, env: &mut Env) {
    prune_journal(&mut client.session, env);
    let failing = env.channels.consumers_of(&client.session).filter_map(|(_, _, consumer)| consumer.failing_since());
    let not_before = failing.min().map_or(Time::ZERO, |since| retry::next_try(since, env.cx.now));
    client.replay = Some(Box::new(Replay::for_recovery(steps(&client.session, env.channels, env.cx.now), not_before)));
}

/// What another client has removed is not to come back, nor a binding of another's queue that this
/// one does not consume.
pub(super) fn prune_journal(session: &mut Session, env: &Env) {
    let (Some(pool), info) = (env.pools.of(session), session.info().clone()) else { return };
    let channels: Vec<_> = session.channels().iter().map(|id| &env.channels[id]).collect();
    let Some(journal) = session.journal_mut() else { return };
    let consumed = channels.iter().flat_map(|channel| channel.consumers().iter()).map(|(_, it)| it.queue());
    let used: BTreeSet<_> = consumed.chain(channels.iter().flat_map(|it| it.backlog().wanted_queues())).collect();
    journal.prune_foreign(|queue| used.contains(queue));
    let place = (&*pool.login().group, info.broker_vhost());
    journal.prune_removed(|entry| env.cx.shared.topology.status(place, entry) == Status::Removed);
}

/// The journal, then a look for the queue of each consumer that has failed to attach.
fn steps(session: &Session, channels: &Channels, now: Time) -> VecDeque<Step> {
    let has_failed = |consumer: &Consumer| {
        consumer.state() == ConsumerState::Detached
            && consumer.failing_since().is_some()
            && !consumer.queue().starts_with(REPLY_TO)
    };
    let failed = channels.consumers_of(session).filter(|(_, _, consumer)| has_failed(consumer));
    let skips_durable = session.recovery().is_some_and(|recovery| recovery.trusts_durable(now));
    let entries = session
        .journal()
        .into_iter()
        .flat_map(|it| it.entries().filter(move |entry| !(skips_durable && it.is_durable(entry))));
    let declares = entries.map(Step::Declare);
    declares.chain(failed.map(|(channel, id, _)| Step::FindQueue(channel, id))).collect()
}

fn request_for(step: &Step, session: &Session, channels: &Channels) -> Option<Vec<u8>> {
    let queue = match *step {
        Step::Declare(ref entry) => return session.journal()?.request_for(entry).map(Method::to_vec),
        Step::FindQueue(channel, id) | Step::FindQueueAgain(channel, id) => {
            channels.find_consumer(channel, id)?.queue()
        }
        Step::Count(ref queue) => queue,
    };
    let renamed = session.broker_name(queue);
    let (queue, arguments) = (renamed.as_deref().unwrap_or(queue), Table::default());
    Some(Method::QueueDeclare { ticket: 0, queue, flags: flag::PASSIVE, arguments }.to_vec())
}

fn advance_replay(client: &mut Client, env: &mut Env) {
    let session = &mut client.session;
    let (Some(replay), Some(pool)) = (&mut client.replay, session.membership().pool()) else { return };
    match replay.ready_at() {
        None => return,
        Some(at) if env.cx.now < at => return session.review_at(at, env.cx),
        Some(_) => {}
    }
    let next_look = replay.queue_second_looks(env.cx.now);
    let Some(request) = replay.advance(|step| request_for(step, session, env.channels)) else {
        match next_look {
            Some(at) => session.review_at(at, env.cx),
            None => _ = client.end_replay(env),
        }
        return;
    };
    let (Ok(request), (pool, links)) = (Method::parse(&request), env.pools.with_links(pool)) else { return };
    let may_share = replay.unsuspected_step().is_some_and(|step| may_share(step, request, session, pool));
    if let Some(lane) = replay.lane().filter(|&lane| !may_share && links.link_of(lane).owner().is_none()) {
        replay.forget_lane(lane);
        links.detach(lane, session, env.cx);
        links.close_lane(lane, env.cx);
    }
    let link = match replay.lane() {
        Some(lane) => Ok(Some(links[lane].link())),
        // An alarm blocks the publishers' links, and must not keep consumers away.
        None if may_share && env.channels.count_consumers(session) > 0 => {
            Ok(pool.acquire_shared(LinkClass::Consumers, session, links, env.cx))
        }
        None if may_share => Ok(pool.acquire_shared(LinkClass::Publishers, session, links, env.cx)),
        None => pool.acquire_private(session, links, env.cx),
    };
    match link {
        Ok(Some(link)) => {
            let lane = replay.lane().unwrap_or_else(|| links.open_lane(link, Owner::Replay(session.id()), env.cx));
            replay.sent_on(lane);
            links.send_request(lane, &request, Requester::Replay, env.cx);
        }
        Ok(None) => {}
        Err(reason) => client.give_up(&reason, env),
    }
}

/// Most clients declare something durable, and a link for each of them would be a storm of dials.
fn may_share(step: &Step, request: Method, session: &Session, pool: &Pool) -> bool {
    let needs_own_link =
        session.membership().private_link().is_some() || session.channels().lasting_pins() > 0 || session.is_pinned();
    matches!((step, session.journal()), (Step::Declare(entry), Some(journal)) if journal.is_durable(entry))
        && !needs_own_link
        && !pool.has_met_channel_limit()
        && !hazards::names_unquotable(session.info(), request)
        && Signature::of(request).is_none_or(|signature| pool.declares().contains(&signature))
}

/// The broker has granted a step of the replay.
pub fn answered(client: &mut Client, answer: Method, env: &mut Env) {
    env.cx.schedule(Task::Client(client.session.id()));
    match (client.replay.as_mut().and_then(|replay| replay.answered()), answer) {
        (Some(Step::Declare(Entry::Queue(name))), Method::QueueDeclareOk { queue, .. }) => {
            client.session.journal_mut().into_iter().for_each(|journal| journal.redeclared(&name, queue));
            client.session.note_use(&name, 0, env.cx);
        }
        (Some(Step::FindQueue(channel, id)), _) => {
            let hold = env.channels.find_consumer(channel, id).and_then(Consumer::hold);
            if let (Some(hold), Some(replay)) = (hold, client.replay.as_mut().filter(|it| !it.is_recovery())) {
                replay.find_queue_again(channel, id, hold.second_look_at(env.cx.now));
            }
        }
        (Some(Step::FindQueueAgain(channel, id)), _) if env.channels.find_consumer(channel, id).is_some() => {
            client.with_channel(channel, env, |channel, env| consume::resubscribe(channel, id, env));
        }
        (Some(Step::Count(_)), Method::QueueDeclareOk { messages, .. }) => {
            client.session.passage_mut().unread += u64::from(messages);
        }
        _ => {}
    }
}

/// The broker has closed the replay's lane.
pub fn refused(client: &mut Client, reply: &Reply, env: &mut Env) {
    let (Some(replay), deadline) = (&mut client.replay, deadline_for(reply, &client.session)) else { return };
    match replay.refused(reply, client.session.journal_mut(), env.cx.now, deadline) {
        Refusal::GoOn => {}
        Refusal::StartOver => replay.start_over(steps(&client.session, env.channels, env.cx.now)),
        Refusal::GiveUp(step, since) => give_up_step(client, step, reply, since, env),
    }
}

/// The policy has the last word.
fn give_up_step(client: &mut Client, step: Step, reply: &Reply, since: Time, env: &mut Env) {
    let refused = match &step {
        Step::Count(_) | Step::FindQueueAgain(..) => return,
        Step::Declare(entry) => setbacks::ask_about_refusal(&client.session, entry.describe(), reply, since, env),
        &Step::FindQueue(channel, id) => {
            let Some(queue) = env.channels.find_consumer(channel, id).map(|it| it.queue().to_vec()) else { return };
            setbacks::ask_about_refusal(&client.session, (Item::Consumer, &queue), reply, since, env)
        }
    };
    match (refused, step) {
        (Refused::TryAgain, _) => {
            let steps = steps(&client.session, env.channels, env.cx.now);
            if let Some(replay) = &mut client.replay {
                replay.try_again(steps, since, env.cx.now);
            }
        }
        (Refused::GoOnWithout, Step::Declare(entry)) => give_up_entry(client, &entry, reply, env),
        (Refused::GoOnWithout, Step::FindQueue(channel, id)) => lose_consumer(client, channel, id, reply, env),
        (Refused::GoOnWithout, Step::Count(_) | Step::FindQueueAgain(..)) => {}
        (Refused::Tell(reason), step) => {
            if let (Step::Declare(entry), Some(journal)) = (step, client.session.journal_mut()) {
                journal.forget(&entry);
            }
            tell(client, &reason, env);
        }
    }
}

/// The broker has closed the link over it.
pub fn forget_step_in_flight(client: &mut Client) {
    if let Some(Step::Declare(entry)) = client.replay.as_ref().and_then(|replay| replay.step_in_flight()) {
        client.session.journal_mut().into_iter().for_each(|journal| journal.forget(entry));
    }
}

fn give_up_entry(client: &mut Client, entry: &Entry, reply: &Reply, env: &mut Env) {
    env.cx.losses.add(Lost::Declarations, 1, client.session.info().id, &reply.text);
    client.session.journal_mut().into_iter().for_each(|journal| journal.forget(entry));
    // A consumer whose queue has lost a binding would wait in silence for messages that never come.
    let queue = match entry {
        Entry::Binding(binding) => binding.queue(),
        Entry::Queue(name) if reply.code == code::RESOURCE_LOCKED => Some(&**name),
        _ => None,
    };
    let is_cut_off = |it: &Consumer| Some(it.queue()) == queue && it.state() == ConsumerState::Detached;
    let consumers = env.channels.consumers_of(&client.session).filter(|(_, _, consumer)| is_cut_off(consumer));
    for (channel, id) in consumers.map(|(channel, id, _)| (channel, id)).collect::<Vec<_>>() {
        lose_consumer(client, channel, id, reply, env);
    }
}

fn lose_consumer(client: &mut Client, channel: ChannelId, id: ConsumerId, reply: &Reply, env: &mut Env) {
    if env.channels.find_consumer(channel, id).is_some() {
        client.with_channel(channel, env, |channel, env| consume::lose(channel, id, reply, env));
    }
}

/// The broker has closed a lane because it would not take one of the channel's consumers back.
pub fn attach_refused(
    client: &mut Client,
    (channel, id): (ChannelId, ConsumerId),
    lane: LaneId,
    reply: &Reply,
    env: &mut Env,
) {
    let since = client.with_channel(channel, env, |it, env| lane_loss::attach_refused(it, id, lane, reply, env));
    if client.session.is_open() {
        start(client, reply, 2 * FAILOVER_TIME, false, true, env);
        let (now, deadline) = (env.cx.now, deadline_for(reply, &client.session));
        // The second try is without an offset that the proxy has added.
        let may_differ = |since| since == now && reply.code == code::PRECONDITION_FAILED;
        if let Some(since) =
            since.filter(|&since| !may_differ(since) && !retry::is_worthwhile(reply, since, now, deadline))
        {
            give_up_step(client, Step::FindQueue(channel, id), reply, since, env);
        }
    }
}

/// Attaches a held consumer again if its queue is back, at a plugin's request.
pub fn resubscribe(client: &mut Client, channel: ChannelId, id: ConsumerId, env: &mut Env) {
    let is_held = matches!(env.channels[channel].consumers().state(id), Some(ConsumerState::Held(_)));
    if is_held && client.session.is_open() && !client.session.is_held() {
        client.replay.get_or_insert_default().find_queue(channel, id);
        env.cx.schedule(Task::Client(client.session.id()));
    }
}
