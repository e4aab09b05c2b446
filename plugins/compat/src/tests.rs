use amqplug_sdk::testing::{self, Request, method};
use amqplug_sdk::{Client, Field, Reply};

use super::*;

const TO_QUORUM: &str = r#"{"rules": [{"queue": "q", "type": "quorum"}]}"#;

fn transient() -> QueueDeclare {
    let (passive, durable, exclusive, auto_delete) = (false, false, false, false);
    QueueDeclare { queue: "q".into(), passive, durable, exclusive, auto_delete, arguments: Vec::new() }
}

/// The declare that reaches the broker, if each try is refused for the next of these arguments.
fn sent(settings: &str, declare: QueueDeclare, differences: &[&str]) -> QueueDeclare {
    let (mut compat, mut differences) = (testing::load::<Compat>(settings), differences.iter());
    testing::set_resumed(None);
    loop {
        let verdict = compat.on_method(method(Method::QueueDeclare(declare.clone())));
        let Some(Request::DeclareQueue(context, _)) = testing::take_requests().pop() else {
            assert_eq!(differences.next(), None);
            return if let MethodVerdict::Replace(Method::QueueDeclare(form)) = verdict { form } else { declare };
        };
        let refusal = |name| Reply::new(406, format!("PRECONDITION_FAILED - inequivalent arg '{name}' for queue 'q'"));
        let result = differences.next().map(|name| CallResult::Failed(Failure::Refused(refusal(name))));
        compat.on_result(context, result.unwrap_or(CallResult::Done));
        let Some(Request::Resume { note, .. }) = testing::take_requests().pop() else { panic!("not resumed") };
        testing::set_resumed(Some(&note));
    }
}

#[test]
fn the_first_form_that_fits_is_sent_and_remembered_for_a_while() {
    let kind = |differences| {
        let form = sent(TO_QUORUM, transient(), differences);
        Field::find(&form.arguments, "x-queue-type").and_then(|it| it.as_str().map(String::from))
    };
    assert_eq!(kind(&["x-queue-type", "durable"]), None);
    assert_eq!(kind(&[]), None);
    testing::advance(TRUST_FORM);
    assert_eq!(kind(&["x-queue-type"]).as_deref(), Some("classic"));
    testing::advance(TRUST_FORM);
    assert_eq!(kind(&[]).as_deref(), Some("quorum"));
}

#[test]
fn only_an_expiry_that_the_plugin_supplied_may_differ() {
    assert!(sent("{}", transient(), &["x-expires"]).passive);
    assert!(!sent("{}", transient(), &[]).passive);
    let own = QueueDeclare { arguments: vec![Field::new("x-expires", 5000)], ..transient() };
    assert_eq!(sent("{}", own.clone(), &["x-expires"]), own);
}

#[test]
fn what_rabbitmq_4_takes_is_left_alone() {
    for declare in [
        QueueDeclare { exclusive: true, ..transient() },
        QueueDeclare { passive: true, ..transient() },
        QueueDeclare { durable: true, arguments: vec![Field::new("x-max-priority", 5)], ..transient() },
    ] {
        assert_eq!(sent(TO_QUORUM, declare.clone(), &[]), declare);
    }
}

#[test]
fn bad_settings_name_their_key() {
    for (json, key) in
        [(r#"{"expires": 0}"#, "expires"), (r#"{"rules": [{"queue": "q", "type": "x"}]}"#, "rules[0].type")]
    {
        assert!(testing::configure::<Compat>(json).err().unwrap().starts_with(key), "{json}");
    }
}

#[test]
fn celerys_global_prefetch_is_kept_unless_its_queues_may_be_quorum_queues() {
    testing::connect(Client { properties: vec![Field::new("product", "py-amqp")], ..testing::client(1) });
    let is_kept = |settings| {
        let qos = Method::BasicQos(Qos { prefetch: 4, global: true });
        testing::load::<Compat>(settings).on_method(method(qos)) == MethodVerdict::Forward
    };
    assert_eq!(["{}", TO_QUORUM, r#"{"keep_global_qos": ""}"#].map(is_kept), [true, false, false]);
}

#[test]
fn a_quorum_queue_gets_the_master_locator_by_its_new_name() {
    for (old, new) in [("min-masters", "balanced"), ("client-local", "client-local")] {
        let declare = QueueDeclare { arguments: vec![Field::new("x-queue-master-locator", old)], ..transient() };
        let arguments = sent(TO_QUORUM, declare, &[]).arguments;
        let locators = ["x-queue-master-locator", "x-queue-leader-locator"].map(|name| Field::find(&arguments, name));
        assert_eq!(locators, [None, Some(&new.into())]);
    }
}

#[test]
fn the_audit_finds_a_body_over_rabbitmq_4s_limit() {
    let mut compat = testing::load::<Compat>("{}");
    let labels = [
        ("feature", "large_message"),
        ("user", "guest"),
        ("vhost", "/"),
        ("product", "unknown"),
        ("version", "unknown"),
    ];
    let counts = [16 << 20, (16 << 20) + 1].map(|size| {
        compat.on_publish(Message { size, ..testing::message("x", "k", &[], b"") });
        testing::metric("uses_total", &labels)
    });
    assert_eq!(counts, [0.0, 1.0]);
}
