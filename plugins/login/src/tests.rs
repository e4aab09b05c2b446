use amqplug_sdk::testing::{self, Request, take_requests};

use super::*;

const RULES: &str = r#""rules": [{"broker_user": "b", "broker_password": "p"}]"#;

fn with_file(text: &str) -> Login {
    testing::load(&format!(r#"{{"passwords": "{text}", {RULES}}}"#))
}

/// Whether a hash was checked, always with a match, and whether the client was then admitted.
fn log_in(login: &mut Login, password: &str) -> (bool, bool) {
    testing::set_resumed(None);
    testing::set_password(password);
    login.login(testing::client(1));
    let mapped = Some(Request::UseLogin("b".into(), b"p".into()));
    match take_requests().pop() {
        Some(Request::Verify(context, ..)) => login.on_result(context, CallResult::Done),
        other => return (false, other == mapped),
    }
    let Some(Request::Resume { note, .. }) = take_requests().pop() else { panic!("not resumed") };
    testing::set_resumed(Some(&note));
    login.login(testing::client(1));
    (true, take_requests().pop() == mapped)
}

#[test]
fn the_cache_holds_for_one_password_one_hash_and_a_minute() {
    let mut login = with_file("guest:$2y$a");
    assert_eq!(
        ["a", "a", "b"].map(|password| log_in(&mut login, password)),
        [(true, true), (false, true), (true, true)]
    );
    assert_eq!(log_in(&mut with_file("guest:$2y$b"), "a"), (true, true));
    testing::advance(Duration::from_secs(60));
    assert_eq!(log_in(&mut login, "a"), (true, true));
}

#[test]
fn an_unknown_user_is_checked_too_and_refused_even_at_a_match() {
    assert_eq!(log_in(&mut with_file("other:$2y$a"), "a"), (true, false));
    assert_eq!(log_in(&mut with_file("# nobody"), "a"), (false, false));
}

#[test]
fn bad_settings_name_their_key() {
    for (json, error) in [
        (format!("{{{RULES}}}"), "give either"),
        (r#"{"passwords": "a:$2y$"}"#.into(), "rules:"),
        (r#"{"url": "ftp://a"}"#.into(), "url:"),
        (r#"{"url": "https://a", "timeout": "2m"}"#.into(), "timeout:"),
    ] {
        assert!(testing::configure::<Login>(&json).err().unwrap().starts_with(error), "{json}");
    }
}
