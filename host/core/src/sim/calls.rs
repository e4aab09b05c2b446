//! Broker calls, absorbed requests and name maps, on the rig, with links that are cut at random moments.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};

use fastrand::Rng;

use super::rig::Rig;
use super::scenario::{millis, one_in};
use crate::frame::{Method, Properties, Table, flag};
use crate::names::{Kind, NameMap, Rule};
use crate::policy::{Call, CallRequest, CallResult, OwnedMessage};
use crate::testing::{declare, ms};

fn request(number: u64, rng: &mut Rng) -> CallRequest {
    let name = format!("call-{number}");
    if one_in(rng, 4) {
        return CallRequest::Method(declare(&name, flag::DURABLE).to_vec());
    }
    let body = Arc::new(vec![0; if one_in(rng, 20) { 300_000 } else { 10 }]);
    let message = OwnedMessage {
        routing_key: name.into(),
        properties: Properties::default().to_vec(),
        body,
        ..OwnedMessage::default()
    };
    CallRequest::Publish { message, mandatory: false }
}

/// The numbers of the calls that have reached the broker, in order.
fn arrivals(rig: &Rig) -> Vec<u64> {
    let name = |payload: &Vec<u8>| match Method::parse(payload) {
        Ok(Method::BasicPublish { routing_key: name, .. } | Method::QueueDeclare { queue: name, .. }) => {
            str::from_utf8(name).ok()?.strip_prefix("call-")?.parse().ok()
        }
        _ => None,
    };
    rig.to_broker.iter().flatten().filter_map(name).collect()
}

/// Returns how many calls succeeded, timed out, and arrived twice.
fn run(seed: u64) -> [usize; 3] {
    let (mut rng, mut rig, (sender, results)) = (Rng::with_seed(seed), Rig::recording(), mpsc::channel());
    let clients = ["a", "a", "b"].map(|user| rig.log_in(user, 1));
    let logins = rig.core.policy().logins.clone();
    let mut made = BTreeMap::new();
    for number in 0..60 {
        let (client, author, timeout) =
            (logins[rng.usize(..3)].clone(), rng.u64(..2), millis(&mut rng, &[0, 100, 60_000, 60_000]));
        let (sender, request) = (sender.clone(), request(number, &mut rng));
        made.insert(number, (client.id, author, timeout));
        let on_result = Box::new(move |result| sender.send((number, result)).unwrap());
        rig.core.change_policy(|policy| policy.calls.push_back(Call { client, author, request, timeout, on_result }));
        match rng.u8(..16) {
            0 | 1 => rig.cut_after = Some(rng.usize(..8)),
            2 => rig.is_down = !rig.is_down,
            3 if one_in(&mut rng, 4) => rig.core.ended(clients[rng.usize(..3)], "reset"),
            4..9 => rig.wait(millis(&mut rng, &[1, 50, 3000])),
            _ => {}
        }
        rig.core.check_invariants();
    }
    let stops_early = one_in(&mut rng, 4);
    if !stops_early {
        (rig.is_down, rig.cut_after) = (false, None);
        rig.wait(ms(10_000));
    }
    rig.core.shut_down(ms(1000));
    clients.into_iter().for_each(|client| rig.core.ended(client, "reset"));
    // The second lets spare buffers go.
    [70_000, 10_000].into_iter().for_each(|millis| rig.wait(ms(millis)));
    assert!(
        rig.core.is_finished() && rig.core.leftovers().iter().all(|&(_, count)| count == 0),
        "seed {seed}: {:?}",
        rig.core.leftovers()
    );

    let (arrivals, mut results) = (arrivals(&rig), results.try_iter().collect::<Vec<_>>());
    results.sort_by_key(|&(number, _)| number);
    assert!(results.iter().map(|&(number, _)| number).eq(0..60), "seed {seed}: not one result for each call");
    let (mut last_done, mut done) = (BTreeMap::new(), 0);
    for (number, result) in &results {
        let ((client, author, timeout), place) = (made[number], arrivals.iter().position(|it| it == number));
        if *result == CallResult::TimedOut {
            assert!(
                timeout < ms(60_000) || stops_early,
                "seed {seed}: call {number} timed out although the broker came back"
            );
        } else {
            assert!(
                matches!(result, CallResult::Done | CallResult::Declared { .. }),
                "seed {seed}: call {number} got {result:?}"
            );
            assert!(
                place > last_done.insert((client, author), place).flatten(),
                "seed {seed}: call {number} is missing or overtook another"
            );
            done += 1;
        }
    }
    [done, 60 - done, (0..60).filter(|number| arrivals.iter().filter(|&it| it == number).count() > 1).count()]
}

#[test]
fn each_call_has_one_true_result_and_keeps_its_place() {
    let totals = (0..300).map(|seed| std::thread::spawn(move || run(seed)).join().unwrap());
    let totals = totals.fold([0; 3], |sum, run| [0, 1, 2].map(|kind| sum[kind] + run[kind]));
    assert!(totals.iter().all(|&count| count > 100), "{totals:?}");
}

#[test]
fn a_mapped_client_and_the_broker_each_see_only_their_own_names_also_after_a_loss() {
    let mut rig = Rig::recording();
    let rules =
        [Kind::Queue, Kind::Exchange, Kind::RoutingKey].map(|kind| Rule::new(kind, "mine*", "theirs*").unwrap());
    rig.core.change_policy(|policy| policy.names.maps = vec![NameMap(rules.into())]);
    let (client, name, arguments) = (rig.log_in("a", 1), &b"mine"[..], Table::default());
    for request in [
        declare("mine", 0),
        Method::ExchangeDeclare { ticket: 0, exchange: name, kind: b"direct", flags: 0, arguments },
        Method::QueueBind { ticket: 0, queue: b"", exchange: name, routing_key: b"", flags: 0, arguments },
        Method::BasicConsume { ticket: 0, queue: name, tag: b"c", flags: 0, arguments },
    ] {
        rig.send(client, 1, request);
    }
    rig.cut_links();
    rig.wait(ms(5000));
    rig.send_message(client, 1, Method::BasicPublish { ticket: 0, exchange: b"", routing_key: name, flags: 0 }, b"");
    let (link, lane) = rig.consuming.unwrap();
    rig.send_message(
        link,
        lane,
        Method::BasicDeliver { tag: b"c", delivery_tag: 1, flags: 0, exchange: b"theirs", routing_key: b"theirs" },
        b"",
    );

    let count = |payloads: &Option<Vec<Vec<u8>>>, word: &[u8]| {
        payloads.iter().flatten().filter(|it| it.windows(word.len()).any(|part| part == word)).count()
    };
    assert_eq!([count(&rig.to_broker, b"theirs"), count(&rig.to_broker, b"mine")], [9, 0]);
    assert_eq!([count(&rig.to_clients, b"mine"), count(&rig.to_clients, b"theirs")], [2, 0]);
}

#[test]
fn an_absorbed_request_is_answered_in_its_turn_or_closes_its_channel() {
    let mut rig = Rig::recording();
    rig.core.change_policy(|policy| policy.absorbs = true);
    let client = rig.log_in("a", 2);
    let requests = [
        Method::ConfirmSelect { flags: 0 },
        declare("absorbed", 0),
        Method::BasicGet { ticket: 0, queue: b"", flags: 0 },
    ];
    rig.send_bytes(client, &requests.map(|request| crate::testing::frame(1, request)).concat());
    rig.send(client, 2, crate::testing::consume("absorbed", "c", 0));
    let answers = crate::testing::names(rig.to_clients.as_ref().unwrap());
    assert_eq!(
        answers[answers.len() - 4..],
        ["confirm.select-ok", "queue.declare-ok", "basic.get-empty", "channel.close"]
    );
    assert_eq!(["queue.declare", "basic.get", "basic.consume"].map(|method| rig.count(method)), [0; 3]);
}
