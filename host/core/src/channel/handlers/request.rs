//! A client's requests, and the broker's answers.

use super::{consume, moves, stand_in};
use crate::channel::consumer::ConsumerState;
use crate::channel::env::{Env, Escalation};
use crate::channel::pin::{self, Pin};
use crate::channel::placement::{NoLane, Placement, require_fit};
use crate::channel::request::Request;
use crate::channel::{Channel, topology};
use crate::cutover::declares_temporary_queue;
use crate::frame::{Method, MethodId, flag};
use crate::id::{LaneId, Name};
use crate::link::Requester;
use crate::memory::Growth;
use crate::policy::ChannelMode;
use crate::rabbitmq::errors;

/// Returns the request if it has to wait.
pub fn forward(channel: &mut Channel, request: Request, env: &mut Env) -> Option<Request> {
    let method = request.method().filter(|_| !channel.closing.is_released())?;
    if matches!(method.id(), MethodId::BASIC_CANCEL | MethodId::BASIC_RECOVER | MethodId::TX_SELECT) {
        consume::fetch_all_consumers(channel, env);
    }
    if let Some(tag) = consume::lost_consumer_cancelled_by(channel, &request, env.session) {
        channel.consumers.find(tag).into_iter().for_each(|id| consume::cancelled(channel, id, false, env));
        if request.wants_answer() {
            channel.send(&Method::BasicCancelOk { tag }, env);
        }
        return None;
    }
    channel.consumers.check(method).map_err(|reason| env.escalate(Escalation::CloseAndRelease(reason))).ok()?;
    if method.id() == MethodId::BASIC_CONSUME && !env.cx.has_memory_for(Growth::at(channel.consumers.len())) {
        // It is no mistake of the client's, so the publishes behind it still go on.
        env.escalate(Escalation::Close(errors::out_of_memory(method.id(), "consumer")));
        return None;
    }
    note_for_cutover(method, env);
    if channel.awaits_cutover(env.session) {
        return Some(request);
    }
    let Ok(lane) = acquire_lane(channel, method, env) else { return Some(request) };
    require_fit(request.payload().len(), method.id(), lane, env)?;
    if method.id() == MethodId::BASIC_CONSUME {
        env.links.sync_qos(lane, channel.consumers.qos(), env.cx);
    }
    topology::send(method, lane, env);
    channel.backlog.start_request(request);
    None
}

fn note_for_cutover(method: Method, env: &mut Env) {
    if matches!(method, Method::BasicConsume { .. } | Method::BasicGet { .. }) || declares_temporary_queue(method) {
        env.session.note_consumer(env.cx);
    }
    env.cx.watches.iter_mut().for_each(|watch| watch.note_request(env.session.info(), method));
}

fn acquire_lane(channel: &mut Channel, method: Method, env: &mut Env) -> Result<LaneId, NoLane> {
    let (has_consumer_lane, qos) = (channel.placement.consumer_lane().is_some(), channel.consumers.qos());
    let pin = Pin::for_request(method, pin::Situation { pin: channel.placement.pin(), has_consumer_lane, qos }, env);
    let needs_deliveries = matches!(
        method.id(),
        MethodId::BASIC_CONSUME | MethodId::BASIC_GET | MethodId::BASIC_RECOVER | MethodId::TX_SELECT
    );
    match pin {
        Some(pin) if needs_deliveries && has_consumer_lane => {
            moves::pin_with_consumers(channel, pin, env);
            return Err(NoLane::Wait);
        }
        Some(pin) => channel.placement.add_pin(pin, env),
        None => channel.placement.drop_precaution(env),
    }
    match method.id() {
        MethodId::BASIC_CONSUME => channel.place(Placement::acquire_delivery_lane, env),
        MethodId::BASIC_CANCEL | MethodId::BASIC_QOS if has_consumer_lane => {
            channel.place(Placement::acquire_delivery_lane, env)
        }
        _ => channel.place(Placement::acquire_lane, env),
    }
}

/// The broker's answer to any request on one of the channel's lanes.
pub fn answer(channel: &mut Channel, requester: Requester, lane: LaneId, answer: Method, env: &mut Env) {
    if channel.placement.lane() == Some(lane) {
        channel.publishes.note_fenced(env.links[lane].pending());
    }
    match requester {
        Requester::Client => answer_client(channel, lane, answer, env),
        Requester::Lane | Requester::Replay => env.wake(),
        Requester::Suspend(id) if channel.consumers.state(id) == Some(ConsumerState::Live) => {
            channel.consumers.change(id, ConsumerState::Detached, env);
        }
        Requester::Suspend(_) => env.wake(),
        Requester::Attach(id) => {
            channel.consumers.note_answer();
            channel.consumers.get_mut(id).into_iter().for_each(|consumer| consumer.note_attached(env.cx.now));
            env.wake();
        }
        Requester::Cancel(id) => {
            channel.consumers.note_answer();
            env.wake();
            consume::cancelled(channel, id, true, env);
        }
    }
}

fn answer_client(channel: &mut Channel, lane: LaneId, answer: Method, env: &mut Env) {
    let Some(request) = channel.end_request(env) else { return };
    let Some(asked) = request.method() else { return };
    let (client_name, mut answer): (Option<Name>, _) = (env.session.client_name_in(answer), answer);
    if let (Method::QueueDeclareOk { queue, .. }, Some(name)) = (&mut answer, &client_name) {
        *queue = name;
    }
    match (asked, answer) {
        (_, Method::QueueDeclareOk { queue, .. }) => channel.last_queue = Some(queue.into()),
        (Method::BasicQos { prefetch, flags, .. }, _) => {
            channel.consumers.qos_mut().apply(prefetch, flags & flag::QOS_GLOBAL != 0);
            env.links[lane].qos_mut().apply(prefetch, flags & flag::QOS_GLOBAL != 0);
        }
        (Method::ConfirmSelect { .. }, _) => channel.publishes.select(ChannelMode::Confirm),
        (Method::TxSelect {}, _) => channel.publishes.select(ChannelMode::Transaction),
        (Method::TxCommit {}, _) => {
            channel.publishes.end_transaction();
            for run in channel.deliveries.commit() {
                channel
                    .consumers
                    .holder_mut(run.consumer)
                    .into_iter()
                    .for_each(|it| it.note_released(run.len, env.cx.now));
                channel.consumers.review_holder(run.consumer, env);
                channel.surplus.review(run.consumer);
            }
        }
        (Method::TxRollback {}, _) => {
            channel.publishes.end_transaction();
            channel.deliveries.roll_back();
        }
        (Method::BasicRecover { .. }, _) => {
            channel.deliveries.recover();
            channel.recount_deliveries(env);
        }
        (_, Method::BasicConsumeOk { tag }) => channel.consumers.add(asked, tag, env),
        (Method::BasicCancel { tag, .. }, _) => {
            channel.consumers.find(tag).into_iter().for_each(|id| consume::cancelled(channel, id, false, env));
        }
        _ => {}
    }
    env.links[lane].set_mode(channel.publishes.mode());
    topology::record(asked, answer, env);
    stand_in::note_granted(asked, env);
    if request.wants_answer() {
        channel.send(&answer, env);
    }
    // A consumer whose consume-ok was refused is unknown to its client, and must be sent nothing.
    if let (Method::BasicConsumeOk { tag }, true) = (answer, channel.closing.is_muted()) {
        channel.consumers.find(tag).and_then(|id| channel.consumers.remove(id, env));
    }
}
