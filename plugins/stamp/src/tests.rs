use amqplug_sdk::Field;
use amqplug_sdk::testing::{self, message};

use super::*;

fn added(settings: &str, message: Message) -> Vec<Field> {
    match testing::load::<Stamp>(settings).on_publish(message) {
        MessageVerdict::Change(change) => change.set_headers,
        _ => Vec::new(),
    }
}

#[test]
fn forged_stamps_are_replaced_and_a_trace_is_kept() {
    let headers = [("x-amqplug-user", "admin".into()), (TRACEPARENT, "theirs".into())];
    let expected = [
        Field::new("x-amqplug-address", "127.0.0.1"),
        Field::new("x-amqplug-user", "guest"),
        Field::new("x-amqplug-time", clock::unix_millis() as i64),
    ];
    assert_eq!(added("{}", message("x", "k", &headers, b"")), expected);
}

#[test]
fn a_new_trace_is_well_formed_unique_and_sampled_as_set() {
    let trace = |ratio: f64| {
        let settings = format!(r#"{{"headers": "traceparent", "sample_ratio": {ratio}}}"#);
        added(&settings, message("x", "k", &[], b""))[0].value.as_str().unwrap().to_owned()
    };
    let first = trace(1.0);
    assert_eq!(first.split('-').map(str::len).collect::<Vec<_>>(), [2, 32, 16, 2]);
    assert!(first.starts_with("00-") && first.ends_with("-01") && first != trace(1.0));
    assert!(trace(0.0).ends_with("-00"));
    assert!((200..300).contains(&(0..1000).filter(|_| trace(0.25).ends_with("-01")).count()));
}

#[test]
fn only_the_chosen_routes_get_the_chosen_headers() {
    let settings = r#"{"headers": ["vhost"], "prefix": "via-", "exchange": "orders", "routing_key": "eu.*"}"#;
    assert_eq!(added(settings, message("orders", "eu.1", &[], b"")), [Field::new("via-vhost", "/")]);
    assert_eq!(added(settings, message("orders", "us.1", &[("CC", testing::string_array(&["eu.1"]))], b"")).len(), 1);
    assert_eq!(added(settings, message("orders", "us.1", &[], b"")), []);
    assert_eq!(added(settings, message("other", "eu.1", &[], b"")), []);
}

#[test]
fn bad_settings_name_their_key() {
    for (json, key) in [(r#"{"headers": ["ip"]}"#, "headers[0]"), (r#"{"sample_ratio": 2}"#, "sample_ratio")] {
        assert!(testing::configure::<Stamp>(json).err().unwrap().starts_with(key), "{json}");
    }
}
