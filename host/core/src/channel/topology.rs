//! Declares, binds and deletes: their names at the broker, and what a granted one teaches.

use super::env::{Env, Escalation};
use crate::frame::{Method, MethodId, flag};
use crate::id::LaneId;
use crate::journal::{Binding, Entry, Journal, TransientEnds};
use crate::link::Requester;
use crate::memory::Growth;
use crate::pool::Signature;
use crate::rabbitmq::queue_traits;
use crate::shared::Status;

/// Sends a client's request under the name that the broker now has for its queue.
pub fn send(request: Method, lane: LaneId, env: &mut Env) {
    let renamed = request.queue().and_then(|queue| env.session.broker_name(queue));
    let mut request = request;
    if let (Some(queue), Some(broker_name)) = (request.queue_mut(), &renamed) {
        let client_name = std::mem::replace(queue, broker_name);
        // Replies to a queue that is bound under its own name now come to its new one as well.
        let mut for_replies = request;
        if let Method::QueueBind { routing_key, .. } | Method::QueueUnbind { routing_key, .. } = &mut for_replies
            && *routing_key == client_name
        {
            *routing_key = broker_name;
            env.links.send_request(lane, &for_replies, Requester::Lane, env.cx);
        }
    }
    env.links.send_request(lane, &request, Requester::Client, env.cx);
}

/// Tells the pool, all workers and the client's journal.
pub fn record(request: Method, answer: Method, env: &mut Env) {
    if let Some(signature) = Signature::of(request).filter(|_| env.cx.has_memory_for(Growth::Modest)) {
        env.pool.declares_mut().insert(signature);
    }

    let (shared, vhost) = (&env.cx.shared, env.session.info().broker_vhost());
    if let (Method::QueueDeclare { flags, arguments, .. }, Method::QueueDeclareOk { queue, .. }) = (request, answer)
        && flags & (flag::PASSIVE | flag::QUEUE_EXCLUSIVE) == 0
    {
        shared.known_queues.learn(vhost, queue, queue_traits(flags, arguments));
    }
    if let (MethodId::QUEUE_DECLARE | MethodId::BASIC_GET, Some(queue)) = (request.id(), request.queue()) {
        env.session.note_use(queue, 0, env.cx);
    }
    let Some((entry, status)) = status_after(request, answer) else { return };
    env.session.note_declare(env.cx.now);
    env.cx.watches.iter_mut().for_each(|watch| watch.note_change(env.session.info(), request, env.cx.now));
    let (shared, place) = (&env.cx.shared, (&*env.pool.login().group, env.session.info().broker_vhost()));
    shared.topology.learn(place, &entry, status);
    let mut transient = TransientEnds::default();
    for end in entry.ends().filter(|_| status != Status::Removed) {
        match (shared.topology.status(place, &end), &end) {
            // The bind shows that it has been made again, somewhere else.
            (Status::Removed, _) => shared.topology.learn(place, &end, Status::Unknown),
            (Status::Transient, Entry::Queue(_)) => transient.queue = true,
            (Status::Transient, _) => transient.exchange = true,
            (Status::Unknown, _) => {}
        }
    }
    let keeps_durable = status != Status::Removed && env.session.terms(env.cx).redeclare_durable;
    if status != Status::Removed && !keeps_durable && !Journal::is_transient(request) {
        env.session.note_skipped_durable();
    }
    if env.session.journal().is_some_and(Journal::is_due_for_sweep) {
        env.session.forget_expired_queues(env.cx.now, env.cx);
    }
    if env.session.journal().is_some()
        || keeps_durable
        || Journal::is_transient(request)
        || transient.queue
        || transient.exchange
    {
        let was_recoverable = env.session.is_recoverable();
        let journal = env.session.start_journal(env.cx.now);
        journal.set_closed(!env.cx.has_memory_for(Growth::at(journal.size())));
        journal.record(request, answer, transient);
        if keeps_durable {
            journal.record_durable(request, answer, env.cx.now);
        }
        if was_recoverable && !env.session.is_recoverable() {
            let client = env.session.info().id;
            tracing::warn!(client, "too much transient topology; this client cannot be recovered");
            env.escalate(Escalation::PinAllChannels);
        }
    }
}

/// What the request was about, and what has become of that. None if it changed nothing.
fn status_after(request: Method, answer: Method) -> Option<(Entry, Status)> {
    let declared = if Journal::is_transient(request) { Status::Transient } else { Status::Unknown };
    Some(match (request, answer) {
        (Method::QueueDeclare { flags, .. } | Method::ExchangeDeclare { flags, .. }, _)
            if flags & flag::PASSIVE != 0 =>
        {
            return None;
        }
        // No other client can use it, so it need not take up room.
        (Method::QueueDeclare { flags, .. }, Method::QueueDeclareOk { queue, .. })
            if flags & flag::QUEUE_EXCLUSIVE != 0 =>
        {
            (Entry::Queue(queue.into()), Status::Unknown)
        }
        (_, Method::QueueDeclareOk { queue, .. }) => (Entry::Queue(queue.into()), declared),
        (Method::ExchangeDeclare { exchange, .. }, _) => (Entry::Exchange(exchange.into()), declared),
        (Method::QueueDelete { queue, .. }, _) => (Entry::Queue(queue.into()), Status::Removed),
        (Method::ExchangeDelete { exchange, .. }, _) => (Entry::Exchange(exchange.into()), Status::Removed),
        (Method::QueueUnbind { .. } | Method::ExchangeUnbind { .. }, _) => {
            (Entry::Binding(Binding::of(request)?), Status::Removed)
        }
        _ => (Entry::Binding(Binding::of(request)?), Status::Unknown),
    })
}
