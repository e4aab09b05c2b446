use amqplug_sdk::testing;

use super::*;

fn load(rules: &str) -> RateLimit {
    testing::load(&format!(r#"{{"rules": [{rules}]}}"#))
}

/// How long a publish of this size is held.
fn publish(plugin: &mut RateLimit, client: u64, size: u64) -> Millis {
    match plugin.on_publish(Message { client, size, ..testing::message("", "q", &[], b"") }) {
        MessageVerdict::Forward => 0,
        MessageVerdict::Hold(wait) => wait,
        other => panic!("unexpected {other:?}"),
    }
}

#[test]
fn a_burst_passes_and_the_rest_is_spaced_out_across_workers() {
    let mut workers = [load(r#"{"messages": 4}"#), load(r#"{"messages": 4}"#)];
    let waits: Vec<_> = (0..7).map(|n| publish(&mut workers[n % 2], 1, 0)).collect();
    assert_eq!(waits, [0, 0, 0, 0, 250, 500, 750]);
    assert_eq!(testing::metric("delayed_total", &[("limit", "messages")]), 3.0);

    testing::advance(Duration::from_secs(3600));
    let waits: Vec<_> = (0..5).map(|_| publish(&mut workers[0], 1, 0)).collect();
    assert_eq!(waits, [0, 0, 0, 0, 250], "an idle hour saves up no more than the burst");
}

#[test]
fn shadow_mode_runs_up_no_debt() {
    testing::set_shadow(true);
    let mut trial = load(r#"{"messages": 4}"#);
    let waits: Vec<_> = (0..7).map(|_| publish(&mut trial, 1, 0)).collect();
    assert_eq!(waits, [0, 0, 0, 0, 250, 250, 250]);
    testing::set_shadow(false);
    assert_eq!(publish(&mut load(r#"{"messages": 4}"#), 1, 0), 250);
}

#[test]
fn rounding_holds_up_does_not_lower_a_high_rate() {
    let mut plugin = load(r#"{"messages": 50000, "burst": "10ms"}"#);
    let mut elapsed = 0;
    for _ in 0..50_500 {
        let wait = publish(&mut plugin, 1, 0);
        testing::advance(Duration::from_millis(wait));
        elapsed += wait;
    }
    assert_eq!(elapsed, 1000);
}

#[test]
fn a_message_larger_than_the_burst_is_paid_for_afterwards() {
    let mut plugin = load(r#"{"bytes": "1KB", "messages": 1000}"#);
    assert_eq!([3000, 500].map(|size| publish(&mut plugin, 1, size)), [0, 2500]);
    assert_eq!(testing::metric("delay_milliseconds_total", &[("limit", "bytes")]), 2500.0);
}

#[test]
fn a_debt_outlives_a_swap_but_not_a_change_of_rate() {
    publish(&mut load(r#"{"bytes": 1}"#), 1, 100);
    assert_eq!(publish(&mut load(r#"{"bytes": 1}"#), 1, 1), 100_000);
    assert_eq!(publish(&mut load(r#"{"bytes": 1000}"#), 1, 1), 0);
}

#[test]
fn budgets_are_kept_per_user_or_per_vhost() {
    for (id, user, vhost) in [(1, "a", "eu"), (2, "b", "eu"), (3, "a", "us"), (4, "admin", "other")] {
        testing::connect(Client { user: user.into(), vhost: vhost.into(), ..testing::client(id) });
    }
    for (per, expected) in [("user", [0, 0, 1000, 0]), ("vhost", [0, 1000, 0, 0]), ("rule", [0, 1000, 2000, 0])] {
        let mut plugin = load(&format!(r#"{{"vhost": ["eu", "us"], "per": "{per}", "messages": 1}}"#));
        assert_eq!([1, 2, 3, 4].map(|client| publish(&mut plugin, client, 0)), expected, "per {per}");
        testing::advance(Duration::from_secs(10));
    }
}

#[test]
fn a_flood_of_logins_leaves_a_bounded_debt() {
    let mut plugin = load(r#"{"connections": 1}"#);
    let verdicts: Vec<_> = (0..1000).map(|_| plugin.login(testing::client(1))).collect();
    assert_eq!(verdicts[..2], [LoginVerdict::Allow, LoginVerdict::Delay(1000)]);
    assert_eq!(verdicts[999], LoginVerdict::Delay(5000));
    testing::advance(Duration::from_secs(6));
    assert_eq!(plugin.login(testing::client(1)), LoginVerdict::Allow);
}

#[test]
fn a_full_store_stops_no_traffic() {
    testing::limit_store(0);
    let mut plugin = load(r#"{"messages": 1}"#);
    assert_eq!([1, 1, 1].map(|client| publish(&mut plugin, client, 0)), [0; 3]);
    assert_eq!((testing::metric("store_full_total", &[]), testing::take_log().len()), (3.0, 1));
}

#[test]
fn bad_settings_name_their_key() {
    for (rule, error) in [
        (r#"{"messages": 0}"#, "rules[0].messages: must be above 0"),
        (r#"{"user": "a"}"#, "rules[0]: expected at least one of"),
        (r#"{"bytes": 1, "burst": 0}"#, "rules[0].burst"),
        (r#"{"message": 1}"#, "rules[0]: unknown setting `message`"),
    ] {
        let found = testing::configure::<RateLimit>(&format!(r#"{{"rules": [{rule}]}}"#)).err().unwrap();
        assert!(found.starts_with(error), "{found}");
    }
}
