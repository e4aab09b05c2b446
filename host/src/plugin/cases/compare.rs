//! Holds an outcome against a case's `expect`. Only what the case names is compared.

use serde_json::Value as Json;

use crate::config::units::Span;
use crate::plugin::spec::to_json;

const LONGEST_SHOWN: usize = 400;

pub fn mismatches(expect: &toml::Table, outcome: &Json, log: &[String]) -> Vec<String> {
    let mut found = Vec::new();
    if outcome["verdict"] == "fault" && !expect.contains_key("verdict") {
        found.push("the plugin faulted".into());
    }
    for (key, wanted) in expect {
        let wanted = to_json(wanted);
        match key.as_str() {
            "log" => {
                let missing = strings(&wanted).filter(|part| !log.iter().any(|line| line.contains(part)));
                found.extend(missing.map(|part| format!("log: no line contains {part:?}")));
            }
            "without_headers" => {
                let present = strings(&wanted).filter(|name| outcome["headers"].get(name).is_some());
                found.extend(present.map(|name| format!("headers.{name}: expected none")));
            }
            _ => compare(key, &wanted, outcome.get(key), &mut found),
        }
    }
    found
}

/// One value or an array of them, as text.
fn strings(value: &Json) -> impl Iterator<Item = String> {
    let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    values.iter().map(|value| value.as_str().map_or_else(|| value.to_string(), String::from))
}

fn compare(path: &str, wanted: &Json, got: Option<&Json>, found: &mut Vec<String>) {
    let is_same = match (wanted, got) {
        (Json::Object(wanted), Some(Json::Object(got))) => {
            wanted.iter().for_each(|(key, wanted)| compare(&format!("{path}.{key}"), wanted, got.get(key), found));
            true
        }
        (Json::Array(wanted), Some(Json::Array(got))) if wanted.len() == got.len() => {
            for (index, (wanted, got)) in wanted.iter().zip(got).enumerate() {
                compare(&format!("{path}[{index}]"), wanted, Some(got), found);
            }
            true
        }
        (Json::String(wanted), Some(Json::String(got))) => same_text(path, wanted, got),
        (Json::Number(wanted), Some(Json::Number(got))) if wanted.is_f64() || got.is_f64() => {
            wanted.as_f64() == got.as_f64()
        }
        // A counter that was never raised stands at zero.
        (_, None) if path.starts_with("metrics.") => *wanted == 0,
        _ => Some(wanted) == got,
    };
    if !is_same {
        found.push(format!("{path}: expected {}, got {}", brief(wanted), got.map_or_else(|| "nothing".into(), brief)));
    }
}

fn same_text(path: &str, wanted: &str, got: &str) -> bool {
    let key = ["actions[", "calls["]
        .iter()
        .find_map(|list| path.strip_prefix(list))
        .and_then(|rest| rest.split_once("]."))
        .map_or(path, |(_, key)| key);
    match key {
        "text" => got.contains(wanted),
        "verdict" | "action" => wanted.replace('_', "-") == got,
        "duration" | "after" | "give_up_after" => {
            wanted.parse::<Span>().is_ok_and(|span| got.parse().ok() == Some(span))
        }
        _ => wanted == got,
    }
}

pub fn brief(value: &Json) -> String {
    let text = value.to_string();
    let kept = &text[..text.floor_char_boundary(LONGEST_SHOWN)];
    if kept.len() < text.len() { format!("{kept}...") } else { text }
}
