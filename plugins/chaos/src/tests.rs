use amqplug_sdk::testing::{self, message};

use super::*;

fn configure(rule: &str) -> Result<(Chaos, Subscriptions), String> {
    testing::configure(&format!(r#"{{"seed": 1, "rules": [{{{rule}}}]}}"#))
}

#[test]
fn delays_are_spread_up_to_their_limit() {
    let mut chaos = configure(r#""action": "delay", "probability": 1, "max_delay": "100ms""#).unwrap().0;
    let delay = |_| if let MessageVerdict::Hold(it) = chaos.on_publish(message("x", "k", &[], b"")) { it } else { 0 };
    let delays: Vec<_> = (0..1000).map(delay).collect();
    assert_eq!((delays.iter().min(), delays.iter().max()), (Some(&1), Some(&100)));
}

#[test]
fn only_a_publisher_that_is_told_is_nacked() {
    let mut chaos = configure(r#""action": "nack", "probability": 1"#).unwrap().0;
    let nacked = [ChannelMode::Plain, ChannelMode::Transaction, ChannelMode::Confirm].map(|mode| {
        testing::set_mode(mode);
        matches!(chaos.on_publish(message("x", "k", &[], b"")), MessageVerdict::Reject(_))
    });
    assert_eq!(nacked, [false, false, true]);
}

#[test]
fn bad_settings_name_their_key() {
    for (rule, error) in [
        (r#""action": "nack", "probability": 5"#, "rules[0].probability"),
        (r#""action": "nack", "probability": 1, "max_delay": "1s""#, "rules[0].max_delay"),
        (r#""action": "nack", "probability": 1, "queue": "q""#, "rules[0]: it can never match"),
    ] {
        assert!(configure(rule).err().unwrap().starts_with(error), "{rule}");
    }
}
