use amqplug_sdk::ConsumerRef;
use amqplug_sdk::testing::{self, Action};

use super::*;

const ONE_SECOND: &str = r#"{"stalled_after": "1s"}"#;

const CANCELLING: &str = r#"{"stalled_after": "1s", "action": "cancel"}"#;

fn stalled(id: u64) -> Consumer {
    Consumer { unacked: 5, stalled_for: 1000, ..testing::consumer(id, "jobs") }
}

/// What one tick does about these consumers, as the action and its client.
fn tick(reaper: &mut Reaper, consumers: impl IntoIterator<Item = Consumer>) -> Vec<(&'static str, u64)> {
    tick_holders(reaper, consumers.into_iter().map(Holder::from))
}

fn tick_holders(reaper: &mut Reaper, holders: impl IntoIterator<Item = Holder>) -> Vec<(&'static str, u64)> {
    testing::set_holders(holders);
    reaper.tick();
    let summary = |action| match action {
        Action::CancelConsumer { consumer, .. } => ("cancel", consumer.client),
        Action::CloseChannel { client, .. } => ("channel", client),
        Action::CloseClient { client, .. } => ("connection", client),
        other => panic!("unexpected {other:?}"),
    };
    testing::take_actions().into_iter().map(summary).collect()
}

fn logged() -> f64 {
    testing::metric("reaped_total", &[("action", "log")])
}

#[test]
fn only_active_consumers_past_the_limit_are_reaped_and_only_once() {
    let mut reaper = testing::load(ONE_SECOND);
    let consumers = [
        testing::consumer(1, "idle"),
        Consumer { stalled_for: 999, ..stalled(2) },
        Consumer { state: ConsumerState::Waiting, ..stalled(3) },
        Consumer { state: ConsumerState::Ending, ..stalled(4) },
        stalled(5),
    ];
    assert_eq!(tick(&mut reaper, consumers.clone()), [("channel", 5)]);
    assert_eq!(tick(&mut reaper, consumers), []);
    assert_eq!(testing::metric("reaped_total", &[("action", "close_channel")]), 1.0);
}

#[test]
fn where_a_cancel_cannot_work_more_is_closed() {
    let consumers = [
        Consumer { not_reading: true, ..stalled(1) },
        Consumer { transactional: true, ..stalled(2) },
        Consumer { cancel_notify: false, ..stalled(3) },
    ];
    let holders = consumers
        .map(Holder::from)
        .into_iter()
        .chain([Holder { consuming: false, ..stalled(4).into() }, stalled(5).into()]);
    let done = tick_holders(&mut testing::load(CANCELLING), holders);
    assert_eq!(done, [("connection", 1), ("channel", 2), ("channel", 3), ("channel", 4), ("cancel", 5)]);
}

#[test]
fn a_timeout_of_its_own_replaces_the_general_limit_and_only_lengthens_a_rules() {
    let json = r#"{"stalled_after": "5s", "queues": [{"pattern": "slow", "stalled_after": "1h"}]}"#;
    let holder = |id, queue: &str, stalled_for, timeout| Holder {
        timeout: Some(timeout),
        ..Consumer { queue: queue.into(), stalled_for, ..stalled(id) }.into()
    };
    let holders = [holder(1, "jobs", 9000, 10_000), holder(2, "jobs", 1000, 1000), holder(3, "slow", 9000, 1000)];
    assert_eq!(tick_holders(&mut testing::load(json), holders), [("channel", 2)]);
}

#[test]
fn the_legacy_setting_cancels_and_sees_only_consumers() {
    let holders = [
        Holder { consuming: false, ..stalled(1).into() },
        Holder { timeout: Some(60_000), ..stalled(2).into() },
        Consumer { auto_delete: true, ..stalled(3) }.into(),
    ];
    assert_eq!(
        tick_holders(&mut testing::load(r#"{"stalled_after": "1s", "legacy": true}"#), holders),
        [("cancel", 2)]
    );
}

#[test]
fn only_its_own_rule_leaves_a_queue_to_expire() {
    let own_rule = r#"{"stalled_after": "1s", "queues": [{"pattern": "jobs", "action": "cancel"}]}"#;
    let expiring = || [Holder { expires: true, ..stalled(1).into() }];
    let done = [ONE_SECOND, CANCELLING, own_rule].map(|json| tick_holders(&mut testing::load(json), expiring()));
    assert_eq!(done, [vec![], vec![], vec![("cancel", 1)]]);
}

#[test]
fn fragile_queues_are_only_logged_unless_an_action_is_set() {
    let consumers = [
        Consumer { stream: true, ..stalled(1) },
        Consumer { auto_delete: true, ..stalled(2) },
        Consumer { exclusive: true, not_reading: true, ..stalled(3) },
    ];
    assert_eq!(tick(&mut testing::load(ONE_SECOND), consumers.clone()), []);
    assert_eq!(logged(), 3.0);
    let mut insistent = testing::load(CANCELLING);
    assert_eq!(tick(&mut insistent, consumers), [("cancel", 1), ("cancel", 2), ("connection", 3)]);
}

#[test]
fn a_close_waits_until_it_would_delete_no_other_queue() {
    let beside = |id, client, channel| Consumer {
        handle: ConsumerRef { client, channel, tag: "other".into() },
        ..testing::consumer(id, "other")
    };
    let dead = [
        Consumer { not_reading: true, ..stalled(1) },
        Consumer { transactional: true, ..stalled(2) },
        Consumer { transactional: true, ..stalled(3) },
        stalled(4),
    ];
    let healthy = [
        Consumer { exclusive: true, ..beside(11, 1, 2) },
        Consumer { auto_delete: true, ..beside(12, 2, 1) },
        Consumer { auto_delete: true, ..beside(13, 3, 2) },
        Consumer { auto_delete: true, ..beside(14, 4, 1) },
    ];
    let mut reaper = testing::load(ONE_SECOND);
    assert_eq!(tick(&mut reaper, dead.iter().cloned().chain(healthy)), [("channel", 3)]);
    assert_eq!(tick(&mut reaper, dead), [("connection", 1), ("channel", 2), ("channel", 4)]);
}

#[test]
fn a_logged_consumer_is_logged_again_only_after_progress() {
    let mut reaper = testing::load(r#"{"stalled_after": "1s", "action": "log"}"#);
    for state in [ConsumerState::Active, ConsumerState::Waiting, ConsumerState::Active] {
        tick(&mut reaper, [Consumer { state, ..stalled(1) }]);
    }
    assert_eq!((logged(), testing::take_log().len()), (1.0, 1));
    tick(&mut reaper, [Consumer { settled: 1, ..stalled(1) }]);
    assert_eq!(logged(), 2.0);
    tick(&mut reaper, []);
    assert!(reaper.last_sweep.is_empty() && reaper.this_sweep.is_empty());
}

#[test]
fn the_first_matching_queue_rule_decides() {
    let json = r#"{"action": "close-connection", "queues": [
        {"pattern": "jobs.slow"}, {"pattern": "jobs.*", "stalled_after": "1s"},
        {"pattern": "mail", "stalled_after": "1s", "action": "cancel"}]}"#;
    let (mut reaper, subscriptions) = testing::configure::<Reaper>(json).unwrap();
    assert_eq!(subscriptions.tick_every, Some(250));
    let on = |id, queue: &str| Consumer { queue: queue.into(), ..stalled(id) };
    let consumers = [on(1, "jobs.slow"), on(2, "jobs.fast"), on(3, "mail"), on(4, "other")];
    assert_eq!(tick(&mut reaper, consumers), [("connection", 2), ("cancel", 3)]);
}

#[test]
fn a_crowd_is_reaped_over_several_ticks() {
    let mut reaper = testing::load(ONE_SECOND);
    let counts: Vec<_> = (0..6).map(|_| tick(&mut reaper, (1..=2500).map(stalled)).len()).collect();
    assert_eq!(counts, [1024, 1024, 452, 0, 0, 0]);
    assert_eq!(testing::take_log().len(), 3 * 11);
}

#[test]
fn the_default_ticks_rarely_and_zero_is_refused() {
    assert_eq!(testing::configure::<Reaper>("{}").unwrap().1.tick_every, Some(5000));
    let error = testing::configure::<Reaper>(r#"{"queues": [{"pattern": "a", "stalled_after": 0}]}"#).err().unwrap();
    assert_eq!(error, "stalled_after: must be above 0");
}
