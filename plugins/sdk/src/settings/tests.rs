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
fn a_duration_that_overflows_is_refused() {
    let max = u64::MAX;
    for rest in ["1000ms", "500ms 500ms", "1000000000ns", "999999999ns 1ns", "0.5s 0.5s", "1s", "99999999999999999999y"]
    {
        for json in [format!(r#""{max}s {rest}""#), format!(r#""{rest} {max}s""#)] {
            assert_eq!(from_json::<Span>(&json).unwrap_err(), "longer than 584 years", "{json}");
        }
    }
}

#[test]
fn every_unit_of_time_is_read_in_either_case() {
    for (names, nanos) in [
        ("ns nsec nanos", 1),
        ("us µs usec micros", 1000),
        ("ms msec millis millisecond milliseconds", 1_000_000),
        ("s sec secs second seconds", 1_000_000_000),
        ("m min mins minute minutes", 60_000_000_000),
        ("h hr hrs hour hours", 3_600_000_000_000),
        ("d day days", 86_400_000_000_000),
        ("w wk wks week weeks", 604_800_000_000_000),
        ("month months", 2_630_016_000_000_000),
        ("y yr yrs year years", 31_557_600_000_000_000u64),
    ] {
        for name in names.split(' ').flat_map(|name| [name.to_owned(), name.to_ascii_uppercase()]) {
            for (number, thousandths) in
                [("2", 2000), (" 02 ", 2000), ("2.", 2000), ("2.0", 2000), ("1.5 ", 1500), ("0.333", 333)]
            {
                let span: Span = from_json(&format!(r#""{number}{name}""#)).unwrap();
                assert_eq!(span.0.as_nanos(), u128::from(nanos) * thousandths / 1000, "{number}{name}");
            }
        }
    }
}

#[test]
fn durations_add_up_and_keep_their_fractions() {
    for (json, nanos) in [
        (r#""1h30m""#, 5_400_000_000_000),
        (r#"" 1 h\t30 m ""#, 5_400_000_000_000),
        (r#""0.5s 1.5m 1s""#, 91_500_000_000),
        (r#""1 000 ms""#, 1_000_000_000),
        (r#""0.33333333333333333333333s""#, 333_333_333),
        (r#""18446744073709551615ns""#, u64::MAX),
        (r#""5.""#, 5_000_000_000),
        (r#"" 4.35 ""#, 4_350_000_000),
        (r#""0""#, 0),
        ("1e3", 1_000_000_000_000),
        ("0.000001", 1000),
    ] {
        assert_eq!(from_json::<Span>(json).map(|span| span.0.as_nanos()), Ok(nanos.into()), "{json}");
    }
    for text in [".s", "1h .5m", "1.5", "1.-5s", "1,5s", "1.5 parsecs"].map(|text| format!(r#""1s {text}""#)) {
        assert!(from_json::<Span>(&text).is_err(), "{text}");
    }
}

#[test]
fn every_unit_of_size_is_read_in_either_case() {
    for (prefix, power) in ["k", "M", "G", "T", "P", "E"].into_iter().zip(1..) {
        for (suffix, base) in [("", 1000u64), ("B", 1000), ("bytes", 1000), ("i", 1024), ("iB", 1024), ("iBytes", 1024)]
        {
            for (number, halves) in [("2", 4), (" 1_0 ", 20), ("1.5", 3), (".5", 1), ("2.", 4)] {
                let text = format!(r#""{number}{prefix}{suffix}""#);
                for text in [text.to_lowercase(), text.to_uppercase()] {
                    assert_eq!(from_json(&text), Ok(Size(base.pow(power) / 2 * halves)), "{text}");
                }
            }
        }
    }
    for json in ["512", r#""512""#, r#""+512""#, r#""512B""#, r#""5_12 bytes""#] {
        assert_eq!(from_json(json), Ok(Size(512)), "{json}");
    }
}

#[test]
fn numbers_keep_their_exact_value() {
    assert_eq!(from_json("18446744073709551615"), Ok(u64::MAX));
    assert_eq!(from_json("-9223372036854775808"), Ok(i64::MIN));
    assert_eq!(from_json("3"), Ok(3.0));
    for number in [0.1, 2.638344616030823e-256, 51.248178375505404, f64::MAX] {
        assert_eq!(from_json(&format!("{number:?}")), Ok(number));
    }
}

#[test]
fn rare_spellings_are_read() {
    assert_eq!(from_json("1.5e3"), Ok(Size(1500)));
    assert_eq!(from_json(r#""1\u212aB""#), Ok(Size(1000)));
    assert_eq!(from_json(r#""2000 microsec""#), Ok(Span::from_millis(2)));
    assert_eq!(from_json::<Example>(r#"{"offset": 1, "name": "", "offset": 2}"#).unwrap().offset, 2);
    assert!(from_json::<f64>("1e999").is_err());
}

#[test]
fn nesting_is_limited() {
    let nested = |depth| from_json::<serde::de::IgnoredAny>(&("[".repeat(depth) + &"]".repeat(depth)));
    assert!(nested(127).is_ok() && nested(10_000).is_err());
}

#[test]
fn no_settings_are_read_alike_without_the_parser() {
    for json in ["{}", " { } ", "null", r#"{"a":1}"#, r#"{"é b":{"c":"d"},"ü":2}"#] {
        assert_eq!(from_proxy::<()>(json), from_json(json), "{json}");
    }
}

#[test]
fn a_lone_item_stands_for_a_list() {
    assert_eq!(from_json("7"), Ok(vec![7]));
    assert_eq!(from_json::<Example>(r#"{"rules": {"queue": "a"}}"#).unwrap().rules.len(), 1);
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
