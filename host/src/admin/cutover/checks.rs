//! What must hold of the new group before a client is moved there, and the declares that make it so.

use std::collections::BTreeSet;

use amqplug_core::frame::{Method, TableBuilder, Value, flag};
use amqplug_core::policy::CallResult;

use super::calls::{Calls, Failure, LoginId, Side, look_for_exchange, look_for_queue};
use super::inventory::{Clients, Inventory, text};

/// In milliseconds, for the queue that shows whether two groups are one cluster.
const PROBE_EXPIRES: i64 = 10_000;

/// Each login must work on the new group.
pub async fn logins(calls: &mut Calls) -> Vec<String> {
    let mut problems = BTreeSet::new();
    for login in calls.logins(LoginId::default()) {
        match calls.ask(login, Side::New, look_for_exchange(b"amq.direct")).await {
            Ok(_) => {}
            // It has logged in, and may not touch that exchange.
            Err(Failure::Refused(text)) if text.contains("amq.direct") => {}
            Err(Failure::NoAnswer) => return vec!["no broker of the new group answers".into()],
            Err(why) => drop(problems.insert(format!("the new group refuses the user {:?}: {why}", calls.user(login)))),
        }
    }
    problems.into_iter().chain(calls.overflow()).collect()
}

pub async fn new_group_answers(calls: &mut Calls) -> bool {
    calls.ask_as_anyone(LoginId::default(), Side::New, look_for_exchange(b"amq.direct")).await.err()
        != Some(Failure::NoAnswer)
}

/// What the clients use and have not declared must be on the new group, if the old one has it.
pub async fn undeclared(inventory: &Inventory, calls: &mut Calls) -> Vec<String> {
    let (mut queues, mut exchanges) = (inventory.queues(), inventory.exchanges().clone());
    let (mut own_queues, mut own_exchanges) = (BTreeSet::new(), BTreeSet::new());
    for request in inventory.topology.declared() {
        let mut needs = |name: &[u8]| _ = exchanges.entry(name.into()).or_default();
        match request {
            Method::QueueDeclare { queue, arguments, .. } => {
                own_queues.insert(queue);
                arguments.text("x-dead-letter-exchange").into_iter().filter(|it| !it.is_empty()).for_each(needs);
            }
            Method::ExchangeDeclare { exchange, arguments, .. } => {
                own_exchanges.insert(exchange);
                arguments.text("alternate-exchange").into_iter().filter(|it| !it.is_empty()).for_each(needs);
            }
            Method::QueueBind { exchange, .. } => needs(exchange),
            Method::ExchangeBind { source, destination, .. } => [source, destination].into_iter().for_each(needs),
            _ => {}
        }
    }
    queues.retain(|(name, _)| !own_queues.contains(&name[..]) && !inventory.is_temporary(name));
    exchanges.retain(|name, _| !own_exchanges.contains(&name[..]));
    let queues = queues.iter().map(|(queue, login)| ("queue", queue, look_for_queue(queue), *login));
    let exchanges = exchanges.iter().map(|(name, login)| ("exchange", name, look_for_exchange(name), *login));
    let (mut problems, mut old_answers) = (Vec::new(), true);
    for (kind, name, look, login) in queues.chain(exchanges) {
        match calls.ask_as_anyone(login, Side::New, look).await {
            Err(Failure::Missing(_)) => {}
            Err(Failure::NoAnswer) => return vec!["no broker of the new group answers".into()],
            Ok(_) | Err(Failure::Refused(_)) => continue,
        }
        if old_answers {
            match calls.ask_as_anyone(login, Side::Old, look).await {
                Err(failure) if failure.is_out_of_reach() => continue,
                found => old_answers = found != Err(Failure::NoAnswer),
            }
        }
        let name = text(name);
        problems
            .push(format!("clients use the {kind} {name:?} and do not declare it, and the new group does not have it"));
    }
    problems
}

/// What would cost a client its connection or its place.
pub fn clients(clients: &Clients, can_recover: bool) -> Vec<String> {
    let stream = |name: &Vec<u8>| {
        format!("the stream {:?} has a consumer, whose offset means nothing on the new group", text(name))
    };
    let mut problems: Vec<_> = clients.stream_readers.iter().map(stream).collect();
    let counts = &clients.counts;
    if counts.unrecorded > 0 {
        problems.push(format!(
            "the proxy has not kept all that {} clients declared; it needs the reconnect plugin with redeclare = \"all\"",
            counts.unrecorded
        ));
    }
    if !can_recover && counts.consumers.old > 0 {
        problems.push("without the reconnect plugin, consumers are disconnected when they move".into());
    }
    problems
}

/// Carrying messages from a cluster to itself would never end.
pub async fn are_one_cluster(calls: &mut Calls) -> bool {
    let arguments = TableBuilder::default().with("x-expires", Value::Int(PROBE_EXPIRES));
    let name = format!("amqplug.cutover.v1.probe.{:016x}", fastrand::u64(..));
    let declare =
        Method::QueueDeclare { ticket: 0, queue: name.as_bytes(), flags: flag::DURABLE, arguments: arguments.table() };
    match calls.ask_as_anyone(LoginId::default(), Side::New, declare).await {
        Ok((login, CallResult::Declared { .. })) => calls.count(login, Side::Old, name.as_bytes()).await.is_ok(),
        _ => false,
    }
}

/// Repeats on the new group what clients have unbound or deleted on the old one.
pub async fn remove(inventory: &mut Inventory, calls: &mut Calls) {
    for (request, login) in inventory.topology.take_removals() {
        if let Ok(method) = Method::parse(&request) {
            remove_one(method, login, calls).await;
        }
    }
}

/// A queue stays if it has messages or consumers. The broker's own if-empty would close the link over a quorum queue.
async fn remove_one(removal: Method<'_>, login: LoginId, calls: &mut Calls) -> bool {
    if let Method::QueueDelete { queue, .. } = removal
        && calls.count(login, Side::New, queue).await != Ok((0, 0))
    {
        return false;
    }
    calls.ask(login, Side::New, removal).await.is_ok()
}

/// Sends the new group what is pending. Returns its refusals, which stay pending.
pub async fn declare(inventory: &mut Inventory, calls: &mut Calls) -> Vec<String> {
    let (mut problems, mut refused) = (Vec::new(), Vec::new());
    let mut pending = inventory.topology.take_pending().into_iter();
    for (request, login) in pending.by_ref() {
        let Ok(method) = Method::parse(&request) else { continue };
        if method.queue().is_some_and(|queue| inventory.is_temporary(queue)) {
            continue;
        }
        let mut outcome = calls.ask(login, Side::New, method).await;
        if let (Err(Failure::Refused(_)), Method::QueueDeclare { queue, .. }) = (&outcome, method)
            && inventory.topology.take_remade(method)
            && remove_one(Method::QueueDelete { ticket: 0, queue, flags: 0 }, login, calls).await
        {
            outcome = calls.ask(login, Side::New, method).await;
        }
        let Err(failure) = outcome else { continue };
        if matches!(failure, Failure::Missing(_)) && has_lost_an_end(method, login, calls).await {
            continue;
        }
        problems.push(format!("the new group refuses {} for the user {:?}: {failure}", method.id(), calls.user(login)));
        refused.push((request.clone(), login));
        if failure == Failure::NoAnswer {
            break;
        }
    }
    inventory.topology.put_back(refused.into_iter().chain(pending));
    problems
}

/// Whether a binding's queue or exchange has since gone from the old group, and the binding with it.
async fn has_lost_an_end(bind: Method<'_>, login: LoginId, calls: &mut Calls) -> bool {
    let looks = match bind {
        Method::QueueBind { queue, exchange, .. } => [look_for_queue(queue), look_for_exchange(exchange)],
        Method::ExchangeBind { source, destination, .. } => [source, destination].map(look_for_exchange),
        _ => return false,
    };
    for look in looks {
        if matches!(calls.ask_as_anyone(login, Side::Old, look).await, Err(Failure::Missing(_))) {
            return true;
        }
    }
    false
}
