use amqplug_sdk::testing::{self, Request, message, take_requests};

use super::*;

fn plugin() -> Deduplicate {
    testing::set_mode(ChannelMode::Confirm);
    testing::load(r#"{"header": "id", "window": "1s", "max_wait": "5s"}"#)
}

fn publish(plugin: &mut Deduplicate, id: &str) -> Option<Request> {
    plugin.on_publish(message("x", "k", &[("id", id.into())], b""));
    take_requests().pop()
}

fn finish(plugin: &mut Deduplicate, mark: Option<Request>, outcome: Outcome) {
    let Some(Request::Mark { note, .. }) = mark else { panic!("{mark:?} is no mark") };
    plugin.on_outcome(Report { client: 1, note, outcome, elapsed_micros: 0 });
}

#[test]
fn an_id_counts_from_its_confirm_until_the_window_ends() {
    let mut plugin = plugin();
    for outcome in [Outcome::Nacked, Outcome::Returned, Outcome::Lost, Outcome::Confirmed] {
        let mark = publish(&mut plugin, "a");
        assert!(matches!(publish(&mut plugin, "a"), Some(Request::Wait(_))));
        finish(&mut plugin, mark, outcome);
    }
    assert_eq!(publish(&mut plugin, "a"), Some(Request::Absorb));
    testing::advance(Duration::from_secs(1));
    assert!(matches!(publish(&mut plugin, "a"), Some(Request::Mark { .. })));
}

#[test]
fn a_late_failure_does_not_undo_another_publishs_confirm() {
    let mut plugin = plugin();
    let slow = publish(&mut plugin, "a");
    testing::advance(Duration::from_secs(5));
    let second = publish(&mut plugin, "a");
    finish(&mut plugin, second, Outcome::Confirmed);
    finish(&mut plugin, slow, Outcome::Nacked);
    assert_eq!(publish(&mut plugin, "a"), Some(Request::Absorb));
}

#[test]
fn an_id_that_may_stand_for_another_is_not_checked() {
    let mut plugin = plugin();
    assert_eq!(["", "a\u{fffd}"].map(|id| publish(&mut plugin, id)), [None, None]);
}

#[test]
fn bad_settings_name_their_key() {
    for (json, key) in [(r#"{"window": 0}"#, "window"), (r#"{"header": ""}"#, "header")] {
        assert!(testing::configure::<Deduplicate>(json).err().unwrap().starts_with(key), "{json}");
    }
}
