use amqplug_sdk::testing::{self, Action};
use amqplug_sdk::views::Consumer;
use amqplug_sdk::{Cause, Exposure, Reply};

use super::*;

fn closed(code: u16, text: &str) -> Cause {
    Cause::Closed(Reply::new(code, text))
}

/// Client 1 has nothing at risk, and client 2 has unconfirmed publishes.
fn loss(cause: Cause) -> Loss {
    let safe = Exposure {
        client: 1,
        unconfirmed: 0,
        awaiting_confirm: 3,
        unacked: 2,
        consumers: 1,
        transactions: 0,
        held: false,
    };
    Loss {
        upstream: "a:5672".into(),
        user: "app".into(),
        vhost: "/".into(),
        cause,
        clients: vec![safe, Exposure { client: 2, unconfirmed: 1, ..safe }],
    }
}

fn failure(cause: Cause, attempt: u32) -> DialFailure {
    DialFailure {
        upstream: "a:5672".into(),
        candidates: vec!["a:5672".into()],
        user: None,
        vhost: None,
        cause,
        attempt,
        held: 1,
    }
}

#[test]
fn clients_are_held_unless_publishes_may_be_lost() {
    let mut plugin: Reconnect = testing::load("{}");
    let shutdown = closed(320, "CONNECTION_FORCED - broker forced connection closure with reason 'shutdown'");
    for cause in
        [shutdown, closed(541, "INTERNAL_ERROR"), Cause::Dropped("reset".into()), Cause::Silent, Cause::Drained]
    {
        let recovery = plugin.lost(loss(cause)).unwrap();
        assert_eq!((recovery.hold, recovery.give_up_after), (vec![1], 60_000));
    }
    assert_eq!(testing::metric("clients_closed_total", &[("reason", "unconfirmed")]), 5.0);

    let mut plugin: Reconnect = testing::load(r#"{"keep_unconfirmed": true, "give_up_after": "2s"}"#);
    let recovery = plugin.lost(loss(Cause::Silent)).unwrap();
    assert_eq!((recovery.hold, recovery.give_up_after), (vec![1, 2], 2000));
}

#[test]
fn the_terms_follow_the_settings() {
    let terms = |json| testing::load::<Reconnect>(json).choose_terms(testing::client(1)).unwrap();
    let usual = Terms { resend_confirmed: true, resend_unconfirmed: false, reattach: true, redeclare_durable: true };
    let opposite =
        Terms { resend_confirmed: false, resend_unconfirmed: true, reattach: false, redeclare_durable: false };
    let json = r#"{"in_doubt": "nack", "resend_unconfirmed": true, "reattach": false, "redeclare": "transient"}"#;
    assert_eq!([terms("{}"), terms(json)], [usual, opposite]);
    assert_eq!(testing::load::<Reconnect>(json).lost(loss(Cause::Silent)).unwrap().hold, [1, 2]);
}

#[test]
fn a_client_lost_twice_is_counted_once() {
    let (mut plugin, mut again) = (testing::load::<Reconnect>("{}"), loss(Cause::Silent));
    again.clients[0].held = true;
    plugin.lost(loss(Cause::Silent));
    assert_eq!(plugin.lost(again).unwrap().hold, [1]);
    assert_eq!(testing::metric("clients_held_total", &[]), 1.0);
}

#[test]
fn a_deleted_user_or_vhost_holds_nobody() {
    let mut plugin: Reconnect = testing::load("{}");
    for text in ["CONNECTION_FORCED - user 'u' is deleted", "CONNECTION_FORCED - vhost 'v' is deleted"] {
        assert!(plugin.lost(loss(closed(320, text))).unwrap().hold.is_empty());
    }
}

#[test]
fn only_a_lasting_refusal_ends_the_dials() {
    let mut plugin: Reconnect = testing::load("{}");
    for (cause, lasting) in [
        (closed(403, "ACCESS_REFUSED - Login was refused using authentication mechanism PLAIN"), true),
        (closed(530, "NOT_ALLOWED - vhost v not found"), true),
        (closed(530, "NOT_ALLOWED - access to vhost 'v' refused for user 'u'"), true),
        (closed(530, "NOT_ALLOWED - access to vhost 'v' refused for user 'u': connection limit (1) is reached"), false),
        (closed(541, "INTERNAL_ERROR - access to vhost 'v' refused for user 'u': vhost 'v' is down"), false),
        (closed(320, "CONNECTION_FORCED - Node was put into maintenance mode"), false),
        (Cause::Dropped("connection refused".into()), false),
    ] {
        assert_eq!(plugin.dial_failed(failure(cause.clone(), 1)) == DialVerdict::GiveUp, lasting, "{cause:?}");
    }
}

#[test]
fn backoff_doubles_up_to_its_ceiling_with_jitter() {
    let plugin: Reconnect = testing::load("{}");
    for (attempt, ceiling) in [(1, 50), (2, 100), (4, 400), (5, 500), (u32::MAX, 500)] {
        let waits: Vec<_> = (0..50).map(|_| plugin.backoff(attempt)).collect();
        assert!(waits.iter().all(|wait| (ceiling / 2..=ceiling).contains(wait)), "{waits:?}");
        assert!(waits.iter().any(|&wait| wait != waits[0]));
    }
}

#[test]
fn an_outage_logs_a_few_lines_across_workers() {
    let mut workers: [Reconnect; 2] = [testing::load("{}"), testing::load("{}")];
    for client in 0..500 {
        let worker = &mut workers[client as usize % 2];
        worker.lost(loss(Cause::Silent));
        worker.dial_failed(failure(Cause::Silent, 1));
        worker.restored(Restoration { client, pause: 10, consumers: 1, consumers_lost: 0 });
    }
    assert_eq!(testing::take_log().len(), 2);
    testing::advance(QUIET_AFTER_EVENT);
    workers[0].lost(loss(Cause::Silent));
    assert_eq!(testing::take_log().len(), 1);
}

#[test]
fn resubscribing_takes_every_held_consumer_in_turn() {
    assert_eq!(testing::configure::<Reconnect>("{}").unwrap().1, Subscriptions::new().links());
    let mut plugin: Reconnect = testing::load(r#"{"resubscribe": true}"#);
    let held = |id| Consumer { state: ConsumerState::Held, ..testing::consumer(id, "q") };
    assert_eq!(
        plugin.on_cancel(CancelEvent { consumer: held(1).handle, queue: "q".into() }),
        CancelVerdict::Hold(60_000)
    );
    testing::set_consumers((1..=300).map(held).chain([testing::consumer(301, "q")]));
    plugin.tick();
    plugin.tick();
    let expected: Vec<_> = (1..=300).map(|id| Action::ResubscribeConsumer { consumer: held(id).handle }).collect();
    assert_eq!(testing::take_actions(), expected);
    plugin.tick();
    assert_eq!(testing::take_actions()[0], expected[0]);
}

#[test]
fn bad_settings_name_their_key() {
    for (json, key) in [
        (r#"{"give_up": "1s"}"#, "give_up"),
        (r#"{"give_up_after": 0}"#, "give_up_after"),
        (r#"{"backoff_min": "0s"}"#, "backoff_min"),
        (r#"{"backoff_min": "2s"}"#, "backoff_max"),
        (r#"{"in_doubt": "drop"}"#, "in_doubt"),
        (r#"{"rules": [{"queue": "a"}]}"#, "action"),
        (r#"{"rules": [{"queues": "a", "action": "tell"}]}"#, "queues"),
    ] {
        assert!(testing::configure::<Reconnect>(json).err().unwrap().contains(key), "{json}");
    }
}
