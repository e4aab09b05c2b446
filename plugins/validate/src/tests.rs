use amqplug_sdk::testing::{self, message, string_array};
use amqplug_sdk::{Binding, Field, Method, Properties, QueueDeclare, Value};

use super::*;

fn configure(rules: &str) -> Result<(Validate, Subscriptions), String> {
    testing::configure(&format!(r#"{{"rules": [{rules}]}}"#))
}

/// Why these rules reject the message; empty if they do not.
fn rejection(rules: &str, message: Message) -> String {
    match configure(rules).unwrap().0.on_publish(message) {
        MessageVerdict::Reject(rejection) => rejection.reply.text.replace("PRECONDITION_FAILED - ", ""),
        _ => String::new(),
    }
}

#[test]
fn every_rule_that_covers_a_message_applies() {
    let rules = r#"{"max_size": 4}, {"exchange": "x", "routing_key": "small.*", "max_size": 2},
                   {"vhost": "other", "max_size": 0}"#;
    assert_eq!(rejection(rules, message("x", "k", &[], b"1234")), "");
    assert_eq!(rejection(rules, message("y", "small.a", &[], b"123")), "");
    assert_eq!(rejection(rules, message("y", "k", &[], b"12345")), "the body has 5 bytes, and the limit is 4");
    assert_eq!(rejection(rules, message("x", "small.a", &[], b"123")), "the body has 3 bytes, and the limit is 2");
    assert_ne!(rejection(rules, message("x", "k", &[("BCC", string_array(&["small.a"]))], b"123")), "");
    assert_eq!(testing::metric("rejected_total", &[("reason", "size")]), 3.0);
}

#[test]
fn properties_and_headers_must_have_a_value() {
    let rules = r#"{"required_properties": ["message-id"], "required_headers": ["tenant"], "content_type": "text/*"}"#;
    for (id, tenant, content_type, expected) in [
        ("", "a".into(), "text/csv", "the property message_id is missing"),
        ("1", Value::Void, "text/csv", "the header tenant is missing"),
        ("1", "a".into(), "image/png", "the content type 'image/png' is not allowed"),
        ("1", "a".into(), "text/csv", ""),
    ] {
        let mut message = message("x", "k", &[("tenant", tenant)], b"");
        message.metadata.as_mut().unwrap().properties = Properties {
            message_id: Some(id.into()),
            content_type: Some(content_type.into()),
            ..Properties::default()
        };
        assert_eq!(rejection(rules, message), expected);
    }
}

#[test]
fn json_must_be_one_whole_value_in_utf8() {
    let deep = ["[".repeat(100_000), "]".repeat(100_000)].concat();
    for body in [r#" {"a": [1, -2.5e3, null, "é"]} "#, "7", &deep] {
        assert_eq!(rejection(r#"{"json": true}"#, message("", "", &[], body.as_bytes())), "");
    }
    for body in [&b""[..], b"{", b"{} {}", b"[1,]", b"{'a': 1}", b"NaN", b"01", b"\"\xff\"", b"\"\n\""] {
        assert!(
            rejection(r#"{"json": true}"#, message("", "", &[], body)).starts_with("the body is not JSON"),
            "{body:?}"
        );
    }
}

#[test]
fn only_the_parts_that_rules_need_are_asked_for() {
    let parts = |rules| configure(rules).unwrap().1.publishes.unwrap();
    assert_eq!(parts(r#"{"max_size": "1MB"}"#), MessageParts::ROUTE);
    assert_eq!(parts(r#"{"max_size": "1MB", "routing_key": "a"}"#), MessageParts::PROPERTIES);
    assert!(parts(r#"{"json": true}"#).body);
}

#[test]
fn bad_settings_name_their_key() {
    for (rule, error) in [
        (r#"{"exchange": "x"}"#, "rules[0]: expected at least one of"),
        (r#"{"required_properties": ["id"]}"#, "rules[0].required_properties[0]: unknown property `id`"),
        (r#"{"size": 1}"#, "rules[0]: unknown setting `size`"),
    ] {
        assert!(configure(rule).err().unwrap().starts_with(error), "{rule}");
    }
}

#[test]
fn a_schema_quotes_no_value_of_the_body() {
    let rules = r#"{"schema": {"properties": {"card": {"type": "integer"}}}}"#;
    let why = rejection(rules, message("x", "k", &[], br#"{"card": "4111"}"#));
    assert_eq!(why, r#"the body fails the schema at '/card': it is not of type "integer""#);
}

#[test]
fn dead_letters_may_return_to_a_rule_that_has_seen_them() {
    let is_refused = |rule: &str| {
        let (passive, durable, exclusive, auto_delete) = (false, true, false, false);
        let arguments = vec![Field::new("x-dead-letter-exchange", "orders")];
        let declare = QueueDeclare { queue: "later".into(), passive, durable, exclusive, auto_delete, arguments };
        let mut validate = configure(&format!(r#"{{{rule} "json": true}}"#)).unwrap().0;
        validate.on_method(testing::method(Method::QueueDeclare(declare))) != MethodVerdict::Forward
    };
    let rules =
        [r#""exchange": "orders","#, "", r#""exchange": "orders", "queue": "later","#, r#""exchange": "other","#];
    assert_eq!(rules.map(is_refused), [true, false, false, false]);
}

#[test]
fn a_queue_is_not_bound_to_an_exchange_that_is_covered_in_part() {
    let is_refused = |keys: &str| {
        let binding =
            Binding { destination: "q".into(), source: "x".into(), routing_key: "#".into(), arguments: vec![] };
        let rule = format!(r#"{{"queue": "q", "exchange": "x", "routing_key": "{keys}", "json": true}}"#);
        configure(&rule).unwrap().0.on_method(testing::method(Method::QueueBind(binding))) != MethodVerdict::Forward
    };
    assert_eq!(["eu.*", "*"].map(is_refused), [true, false]);
}
