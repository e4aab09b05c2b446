use std::collections::BTreeMap;

use serde::Deserialize;

use super::*;

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct Example {
    name: String,
    ratio: f64,
    offset: i8,
    rules: Vec<Rule>,
    labels: BTreeMap<String, bool>,
}

#[derive(Debug, Deserialize, PartialEq)]
struct Rule {
    queue: Patterns,
    after: Option<Span>,
    mode: Option<Mode>,
}

#[derive(Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Log,
    Limit(u8),
}

#[test]
fn every_json_type_is_read() {
    let example: Example = from_json(
        r#" { "name": "é\u00e9\ud83d\ude00\n\"", "ratio": -1.5e2, "offset": -3, "labels": {"a": true},
              "rules": [{"queue": "a", "mode": "log", "after": null}, {"queue": ["b", "c"], "mode": {"limit": 2}}] } "#,
    )
    .unwrap();
    assert_eq!((example.name.as_str(), example.ratio, example.offset), ("éé😀\n\"", -150.0, -3));
    assert!(example.labels["a"]);
    assert_eq!(example.rules[0], Rule { queue: Patterns(vec![Pattern::new("a")]), after: None, mode: Some(Mode::Log) });
    assert_eq!((example.rules[1].queue.0.len(), &example.rules[1].mode), (2, &Some(Mode::Limit(2))));
}

#[test]
fn errors_name_the_key() {
    for (json, error) in [
        (r#"{"nmae": 1}"#, "unknown setting `nmae`; expected one of: name, ratio, offset, rules, labels"),
        (r#"{"name": 1}"#, "name: expected a string"),
        (r#"{"offset": 300}"#, "offset: out of range; expected i8"),
        (r#"{"rules": [{}]}"#, "rules[0]: the setting `queue` is missing"),
        (r#"{"rules": [{"queue": []}]}"#, "rules[0].queue: expected at least one item"),
        (r#"{"rules": [{"mode": "x"}]}"#, "rules[0].mode: unknown value `x`; expected one of: log, limit"),
        (
            r#"{"rules": [{"after": "soon"}]}"#,
            r#"rules[0].after: expected a duration such as "500ms" or "10m", found `soon`"#,
        ),
    ] {
        assert_eq!(from_json::<Example>(json).unwrap_err(), error);
    }
    assert_eq!(from_json::<()>("{}"), Ok(()));
    assert_eq!(from_json::<()>(r#"{"a": 1}"#).unwrap_err(), "unknown setting `a`; expected none");
}

#[test]
fn broken_json_is_refused() {
    let deep = "[".repeat(100_000);
    for json in ["", "{", r#"{"name" "a"}"#, r#"{"name": "a",}"#, "{} x", r#"{"name": "\ud83d"}"#, "[1 2]", &deep] {
        assert_eq!(from_json::<Example>(json).unwrap_err(), "the settings are not valid JSON");
    }
}

#[test]
fn durations_and_sizes_have_their_usual_spellings() {
    for (json, millis) in
        [(r#""250ms""#, 250), (r#""1.5s""#, 1500), (r#""1h 30m""#, 5_400_000), ("2", 2000), ("0.5", 500)]
    {
        assert_eq!(from_json::<Span>(json).unwrap().millis(), millis, "{json}");
    }
    for (json, bytes) in [(r#""64KiB""#, 65_536), (r#""1.5 MB""#, 1_500_000), ("512", 512)] {
        assert_eq!(from_json(json), Ok(Size(bytes)), "{json}");
    }
    for text in ["1h 30", "1.2.3s", "s", "1s!", "99999999999999999999s", "9999999w"] {
        assert!(from_json::<Span>(&format!("{text:?}")).is_err(), "{text}");
    }
    for json in ["-1", "true", r#""""#, r#""5 parsecs""#] {
        assert!(from_json::<Span>(json).is_err() && from_json::<Size>(json).is_err(), "{json}");
    }
}

#[test]
fn the_sdk_types_work_inside_flatten() {
    #[derive(Deserialize)]
    struct Outer {
        #[serde(flatten)]
        rule: Rule,
    }
    let outer: Outer = from_json(r#"{"queue": "a*", "after": 3}"#).unwrap();
    assert!(outer.rule.queue.matches("ab"));
    assert_eq!(outer.rule.after, Some(Span::from_millis(3000)));
}

#[test]
fn a_star_matches_any_run() {
    for (pattern, name, matches) in [
        ("", "", true),
        ("", "a", false),
        ("*", "", true),
        ("a", "ab", false),
        ("a.*", "a.b.c", true),
        ("*.eu", "x.eu.eu", true),
        ("*.eu", "x.eu.us", false),
        ("a*b*c", "abbcbc", true),
        ("a*a", "a", false),
        ("a**", "a", true),
        ("a?", "ab", false),
        ("*é", "café", true),
    ] {
        assert_eq!(Pattern::new(pattern).matches(name), matches, "{pattern} on {name}");
    }
}

#[test]
fn a_span_prints_as_it_would_be_written() {
    for text in ["0ms", "250ms", "1m", "2s 500ms", "26h 3s"] {
        assert_eq!(from_json::<Span>(&format!("{text:?}")).unwrap().to_string(), text);
    }
}
