use proptest::prelude::*;

use super::*;
use crate::testing::declare;

const NONE: Table = Table(&[]);
const EXCLUSIVE: u8 = flag::QUEUE_EXCLUSIVE;

fn exchange(name: &str, flags: u8) -> Method<'_> {
    Method::ExchangeDeclare { ticket: 0, exchange: name.as_bytes(), kind: b"direct", flags, arguments: NONE }
}

fn bind<'a>(queue: &'a str, exchange: &'a str, key: &'a str) -> Method<'a> {
    let [queue, exchange, routing_key] = [queue, exchange, key].map(str::as_bytes);
    Method::QueueBind { ticket: 0, queue, exchange, routing_key, flags: 0, arguments: NONE }
}

fn unbind<'a>(queue: &'a str, exchange: &'a str, key: &'a str) -> Method<'a> {
    let [queue, exchange, routing_key] = [queue, exchange, key].map(str::as_bytes);
    Method::QueueUnbind { ticket: 0, queue, exchange, routing_key, arguments: NONE }
}

fn bind_exchange<'a>(destination: &'a str, source: &'a str) -> Method<'a> {
    let [destination, source] = [destination, source].map(str::as_bytes);
    Method::ExchangeBind { ticket: 0, destination, source, routing_key: b"", flags: 0, arguments: NONE }
}

/// The broker calls a queue without a name `amq.gen-1`.
fn grant(journal: &mut Journal, request: Method, ends: TransientEnds) {
    let queue = request.queue().filter(|name| !name.is_empty()).unwrap_or(b"amq.gen-1");
    journal.record(request, Method::QueueDeclareOk { queue, messages: 0, consumers: 0 }, ends);
}

fn after(requests: &[Method]) -> Journal {
    let mut journal = Journal::default();
    requests.iter().for_each(|&request| grant(&mut journal, request, TransientEnds::default()));
    journal
}

#[track_caller]
fn assert_replays(journal: &Journal, expected: &[Method]) {
    let entries: Vec<_> = journal.entries().collect();
    assert_eq!(entries.iter().filter_map(|entry| journal.request_for(entry)).collect::<Vec<_>>(), expected);
}

#[test]
fn it_keeps_what_a_broker_would_forget_in_an_order_that_can_be_declared() {
    let (auto_delete, lasting) = (declare("auto", flag::DURABLE | flag::QUEUE_AUTO_DELETE), flag::DURABLE);
    let journal = after(&[
        auto_delete,
        declare("durable", lasting),
        declare("looked-for", flag::PASSIVE),
        exchange("kept", lasting),
        bind("durable", "kept", "k"),
        exchange("transient", 0),
        bind("durable", "transient", "k"),
    ]);
    assert_replays(&journal, &[exchange("transient", 0), auto_delete, bind("durable", "transient", "k")]);
}

#[test]
fn a_delete_takes_the_bindings_at_both_ends_along() {
    let mut journal =
        after(&[exchange("a", 0), exchange("b", 0), declare("q", 0), bind_exchange("a", "b"), bind("q", "a", "")]);
    grant(&mut journal, Method::ExchangeDelete { ticket: 0, exchange: b"a", flags: 0 }, TransientEnds::default());
    assert_replays(&journal, &[exchange("b", 0), declare("q", 0)]);
}

#[test]
fn an_auto_delete_queue_goes_with_its_last_consumer_and_auto_delete_exchanges_follow() {
    let auto = flag::EXCHANGE_AUTO_DELETE;
    let queue = declare("q", flag::QUEUE_AUTO_DELETE);
    let mut journal =
        after(&[exchange("a", auto), exchange("b", auto), queue, bind_exchange("a", "b"), bind("q", "a", "")]);
    (0..2).for_each(|_| journal.consumer_started(b"q"));
    journal.consumer_ended(b"q");
    assert_eq!(journal.entries().count(), 5);
    journal.consumer_ended(b"q");
    assert_eq!((journal.entries().count(), journal.charge.bytes()), (0, 0));
}

#[test]
fn a_declare_that_differs_replaces_the_entry_and_keeps_its_bindings() {
    let first = [exchange("x", 0), declare("q", 0), bind("q", "x", "k")];
    let journal = after(&[&first[..], &[exchange("x", flag::DURABLE), declare("q", flag::QUEUE_AUTO_DELETE)]].concat());
    assert_replays(&journal, &[declare("q", flag::QUEUE_AUTO_DELETE), bind("q", "x", "k")]);
    assert!(after(&[declare("q", 0), declare("q", EXCLUSIVE)]).traits(b"q").exclusive);
}

#[test]
fn a_server_named_queue_is_looked_for_and_else_comes_back_under_a_new_name() {
    let mut journal = after(&[declare("", 0), bind("amq.gen-1", "x", "amq.gen-1")]);
    assert_replays(&journal, &[declare("amq.gen-1", flag::PASSIVE), bind("amq.gen-1", "x", "amq.gen-1")]);
    assert!(journal.lose_server_named(b"amq.gen-1") && !journal.lose_server_named(b"amq.gen-1"));
    assert_eq!(journal.request_for(&Entry::Queue(b"amq.gen-1"[..].into())), Some(declare("", 0)));
    journal.redeclared(b"amq.gen-1", b"amq.gen-2");
    let (old_key, new_key) = (bind("amq.gen-2", "x", "amq.gen-1"), bind("amq.gen-2", "x", "amq.gen-2"));
    assert_replays(&journal, &[declare("amq.gen-2", flag::PASSIVE), old_key, new_key]);
    assert_eq!(journal.client_name(b"amq.gen-2"), Some(&b"amq.gen-1"[..]));
    journal.forget_queue(b"amq.gen-1");
    assert!(!journal.has_renames());
}

#[test]
fn a_client_that_has_left_gets_back_only_what_would_have_outlived_it() {
    let mut journal = after(&[declare("own", EXCLUSIVE), bind("own", "x", ""), declare("", 0), declare("shared", 0)]);
    journal.abandon_own_queues();
    assert_replays(&journal, &[declare("shared", 0)]);
    assert!(journal.traits(b"own").exclusive);
}

#[test]
fn bindings_of_other_clients_queues_make_way_and_are_kept_only_while_used() {
    let (mut journal, foreign) = (Journal::default(), TransientEnds { exchange: false, queue: true });
    (0..MOST_FOREIGN + 1).for_each(|number| grant(&mut journal, bind(&number.to_string(), "x", ""), foreign));
    assert_eq!((journal.entries().count(), journal.has_overflowed()), (MOST_FOREIGN, false));
    journal.prune_foreign(|queue| queue == b"0" || queue == b"1");
    assert_replays(&journal, &[bind("1", "x", "")]);
}

#[test]
fn what_another_client_removed_does_not_come_back() {
    let mut journal = after(&[exchange("x", 0), declare("q", 0), bind("q", "x", "")]);
    journal.prune_removed(|entry| matches!(entry, Entry::Exchange(_)));
    assert_replays(&journal, &[declare("q", 0)]);
}

#[test]
fn past_its_size_it_says_that_it_is_incomplete() {
    let mut journal = Journal::default();
    let names = (0..MOST_BYTES / entry::ENTRY_BYTES).map(|number| number.to_string());
    names.for_each(|name| grant(&mut journal, declare(&name, 0), TransientEnds::default()));
    assert!(journal.has_overflowed() && journal.charge.bytes() <= MOST_BYTES);
}

proptest! {
    #[test]
    fn nothing_stays_counted_once_all_is_deleted(steps in prop::collection::vec((0..6u8, 0..3usize, 0..3usize, 0..16u8), 0..60)) {
        let (mut journal, names) = (Journal::default(), ["a", "b", "c"]);
        for (kind, first, second, flags) in steps {
            let (first, second) = (names[first], names[second]);
            let request = match kind {
                0 => declare(first, flags),
                1 => exchange(first, flags),
                2 | 3 => bind(first, second, ""),
                4 => bind_exchange(first, second),
                _ => unbind(first, second, ""),
            };
            grant(&mut journal, request, TransientEnds { exchange: flags == 1, queue: flags < 8 });
        }
        for name in names.map(str::as_bytes) {
            journal.forget_queue(name);
            journal.forget_exchange(name);
        }
        prop_assert_eq!((journal.entries().count(), journal.bindings.foreign().len(), journal.charge.bytes()), (0, 0, 0));
    }
}
