use amqplug_sdk::testing::{self, Request, message, take_requests};

use super::*;

fn retry() -> Retry {
    testing::load(r#"{"rules": [{"queue": "*", "delays": ["1s", "2s"], "on_reject": "retry"}]}"#)
}

fn mark(retry: &mut Retry, queue: &str, headers: &[(&str, amqplug_sdk::Value)]) -> Option<Vec<u8>> {
    let delivery =
        Delivery { queue: queue.into(), consumer_tag: None, delivery_tag: 1, redelivered: false, no_ack: false };
    retry.on_delivery(message("x", "k", headers, b""), delivery);
    if let Some(Request::Mark { note, .. }) = take_requests().pop() { Some(note) } else { None }
}

/// What the broker is told of a requeued delivery whose copy comes to `result`. None if no copy is made.
fn requeue(retry: &mut Retry, result: CallResult) -> Option<Disposition> {
    settle(retry, Disposition::Requeue, result)
}

fn settle(retry: &mut Retry, disposition: Disposition, result: CallResult) -> Option<Disposition> {
    testing::set_resumed(None);
    let note = mark(retry, "q", &[]).unwrap();
    let settlement = Settlement { client: 1, channel: 1, note, disposition, transactional: false };
    retry.on_settlement(settlement.clone());
    let Request::Publish(context, _) = take_requests().pop()? else { panic!("no copy") };
    retry.on_result(context, result);
    let Some(Request::Resume { note, .. }) = take_requests().pop() else { panic!("not resumed") };
    testing::set_resumed(Some(&note));
    Some(retry.on_settlement(settlement))
}

#[test]
fn only_a_confirmed_copy_has_the_original_acked() {
    let mut retry = retry();
    assert_eq!(requeue(&mut retry, CallResult::Done), Some(Disposition::Ack));
    for failure in [Failure::Nacked, Failure::Busy] {
        assert_eq!(requeue(&mut retry, CallResult::Failed(failure)), Some(Disposition::Requeue));
    }
}

#[test]
fn no_copies_are_made_for_a_while_after_a_timeout() {
    let mut retry = retry();
    assert_eq!(requeue(&mut retry, CallResult::Failed(Failure::TimedOut)), Some(Disposition::Requeue));
    assert_eq!(requeue(&mut retry, CallResult::Done), None);
    testing::advance(PAUSE_AFTER_TIMEOUT);
    assert_eq!(requeue(&mut retry, CallResult::Done), Some(Disposition::Ack));
}

#[test]
fn what_cannot_be_moved_is_left_to_the_broker() {
    let mut retry = retry();
    for queue in ["q.parked", "amq.gen-1", "amqplug.retry.v1.q.1000ms", &"q".repeat(221)] {
        assert_eq!(mark(&mut retry, queue, &[]), None, "{queue}");
    }
    assert_eq!(mark(&mut retry, "q", &[("x-stream-offset", 1.into())]), None);
    testing::set_mode(ChannelMode::Transaction);
    assert_eq!(mark(&mut retry, "q", &[]), None);
}

#[test]
fn the_delays_come_in_turn_and_again_after_parking() {
    let retry = retry();
    let (rule, wait) = (retry.0.rule_for(1, "q").unwrap(), Destination::Wait);
    assert_eq!(
        [1, 2, 3, 4].map(|tries| rule.destination(tries)),
        [wait(1000), wait(2000), Destination::Parked, wait(1000)]
    );
}

#[test]
fn bad_settings_name_their_key() {
    for (rule, key) in
        [(r#""delays": ["1s", 0]"#, "rules[0].delays[1]"), (r#""delays": [], "on_reject": "x""#, "rules[0].on_reject")]
    {
        let json = format!(r#"{{"rules": [{{"queue": "q", {rule}}}]}}"#);
        assert!(testing::configure::<Retry>(&json).err().unwrap().starts_with(key), "{json}");
    }
}

#[test]
fn a_reject_stands_only_if_its_own_queue_is_locked() {
    let outcomes = ["q", "other"].map(|queue| {
        let reply = Reply::new(405, format!("cannot obtain exclusive access to locked queue '{queue}' in vhost '/'"));
        settle(&mut retry(), Disposition::Discard, CallResult::Failed(Failure::Refused(reply)))
    });
    assert_eq!(outcomes, [Some(Disposition::Discard), Some(Disposition::Requeue)]);
}

#[test]
fn a_copy_fits_unless_a_property_that_has_grown_must_be_passed_on() {
    let fits = |expiration: Option<&str>| {
        let mut message = message("x", "k", &[], b"");
        let properties = &mut message.metadata.as_mut().unwrap().properties;
        (properties.correlation_id, properties.expiration) =
            (Some("\u{fffd}".repeat(100)), expiration.map(String::from));
        Copy::new(&FORMAT.of_delivery(&message), "q".into()).fits()
    };
    assert_eq!([None, Some("5")].map(fits), [true, false]);
}
