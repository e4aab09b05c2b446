use amqplug_sdk::settings::from_json;
use amqplug_sdk::{Field, Reply, testing};

use super::Decision::{Keep, Tell, Wait};
use super::*;

fn holding(queue: &str, deliveries: u64) -> Holding {
    Holding { queue: queue.into(), deliveries, exclusive: false, auto_delete: false, single_active_consumer: false }
}

fn stake(holdings: &[Holding]) -> Stake {
    Stake {
        planned: false,
        holdings: holdings.into(),
        uncopied_confirmed: 0,
        uncopied_unconfirmed: 0,
        untracked_deliveries: 0,
        unrepeatable: 0,
        unrecorded_topology: false,
        request_age: None,
    }
}

fn gone(holdings: &[Holding], waited: Millis, idle_for: Millis) -> Setback {
    Setback::DeliveriesGone(Gone { holdings: holdings.into(), waited, idle_for })
}

fn refused(item: Item, code: u16, waited: Millis) -> Setback {
    Setback::Refused(Refusal { item, name: "jobs".into(), reply: Reply::new(code, ""), waited })
}

fn decision(json: &str, product: &str, setback: Setback) -> Decision {
    let client = Client { properties: vec![Field::new("product", product)], ..testing::client(1) };
    decide(&from_json(json).unwrap(), &client, &setback)
}

#[test]
fn what_cannot_be_made_good_is_told_unless_a_setting_takes_the_risk() {
    const HOLD: &str = r#"{"rules": [{"action": "hold"}]}"#;
    let nothing = || stake(&[holding("jobs", 10)]);
    let unread = stake(&[Holding { exclusive: true, ..holding("news", 10) }]);
    assert_eq!(decision("{}", "", Setback::LinkLost(nothing())), Keep);
    for (stake, reason, setting) in [
        (Stake { uncopied_confirmed: 1, ..nothing() }, "unconfirmed", r#"{"in_doubt": "nack"}"#),
        (Stake { uncopied_unconfirmed: 1, ..nothing() }, "unconfirmed", r#"{"keep_unconfirmed": true}"#),
        (Stake { untracked_deliveries: 1, ..nothing() }, "deliveries", r#"{"reattach": false}"#),
        (Stake { unrepeatable: 1, ..nothing() }, "outcome", HOLD),
        (Stake { planned: true, ..unread }, "backlog", HOLD),
        (Stake { request_age: Some(1000), ..nothing() }, "reply", r#"{"reply_timeout": "1s"}"#),
        (Stake { unrecorded_topology: true, ..nothing() }, "topology", r#"{"redeclare": "transient"}"#),
    ] {
        let decisions = ["{}", setting].map(|json| decision(json, "", Setback::LinkLost(stake.clone())));
        assert_eq!(decisions, [Tell(reason), Keep], "{setting}");
    }
}

#[test]
fn a_library_that_drops_its_work_is_told_if_it_has_any_to_drop() {
    let exclusive = Holding { exclusive: true, ..holding("own", 9) };
    for (product, holding, expected) in [
        ("py-amqp", holding("celery", 1), Tell("library")),
        ("py-amqp", holding("celery", 0), Keep),
        ("py-amqp", exclusive, Keep),
        ("Bunny", holding("jobs", 1), Keep),
        ("AMQPLib", holding("jobs", 2), Tell("library")),
        ("amqplib", holding("jobs", 2), Keep),
        ("Pika Python Client Library", holding("default.DQ", 1), Tell("library")),
    ] {
        assert_eq!(decision("{}", product, Setback::LinkLost(stake(&[holding]))), expected, "{product}");
    }
}

#[test]
fn only_a_client_that_sits_on_several_deliveries_is_told_of_them() {
    let active = Holding { single_active_consumer: true, ..holding("jobs", 1) };
    for (setback, expected) in [
        (gone(&[holding("jobs", 5)], 0, 0), Wait(250)),
        (gone(&[holding("jobs", 5)], 60_000, 1000), Wait(2000)),
        (gone(&[holding("jobs", 1), holding("mail", 1)], 3000, 3000), Tell("deliveries")),
        (gone(&[holding("jobs", 1)], 60_000, 60_000), Keep),
        (gone(&[active], 250, 0), Tell("deliveries")),
    ] {
        assert_eq!(decision("{}", "", setback), expected);
    }
}

#[test]
fn only_a_binding_with_a_missing_end_is_tried_for_longer() {
    let refusals =
        [(Item::Binding, 404, 2000), (Item::Binding, 404, 12_000), (Item::Binding, 403, 2000), (Item::Queue, 405, 0)];
    let decisions = refusals.map(|(item, code, waited)| decision("{}", "", refused(item, code, waited)));
    assert_eq!(decisions, [Wait(10_000), Tell("not_restored"), Tell("not_restored"), Tell("not_restored")]);
}

#[test]
fn the_first_rule_that_matches_decides() {
    let json = r#"{"rules": [{"user": "other", "action": "tell"}, {"vhost": "other", "action": "tell"},
        {"product": "py-*", "action": "hold"}, {"queue": ["locks.*", "jobs"], "action": "tell"}]}"#;
    let lost = |queue| Setback::LinkLost(stake(&[holding(queue, 1)]));
    assert_eq!(decision(json, "py-amqp", lost("locks.a")), Keep);
    assert_eq!(decision(json, "py-amqp", refused(Item::Consumer, 404, 2000)), Keep);
    assert_eq!(decision(json, "", lost("locks.a")), Tell("rule"));
    assert_eq!(decision(json, "", lost("mail")), Keep);
    let unsent = Setback::LinkLost(Stake { uncopied_confirmed: 1, ..stake(&[]) });
    assert_eq!(decision(json, "py-amqp", unsent), Tell("unconfirmed"));
}

#[test]
fn a_rule_tells_of_a_drain_only_if_that_takes_a_queue_away() {
    let drained = |holding| Setback::LinkLost(Stake { planned: true, ..stake(&[holding]) });
    let lock = Holding { exclusive: true, ..holding("lock", 0) };
    let decisions =
        [holding("jobs", 0), lock].map(|it| decision(r#"{"rules": [{"action": "tell"}]}"#, "", drained(it)));
    assert_eq!(decisions, [Keep, Tell("rule")]);
}
