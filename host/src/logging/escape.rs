//! Keeps text from clients and plugins from acting on a terminal or a log.

use std::borrow::Cow;

use serde_json::Value;

/// Spells out the characters that could start a new line, drive a terminal or reorder its text.
pub fn escape(text: &str) -> Cow<'_, str> {
    escape_with(text, |character, out| out.extend(character.escape_default()))
}

/// Compact JSON that is safe on a terminal too.
pub fn json_text(value: &Value) -> String {
    escape_json(&value.to_string()).into_owned()
}

/// serde_json leaves all but the ASCII controls as they are.
pub(super) fn escape_json(json: &str) -> Cow<'_, str> {
    escape_with(json, |character, out| *out += &format!("\\u{:04x}", u32::from(character)))
}

fn escape_with(text: &str, spell: impl Fn(char, &mut String)) -> Cow<'_, str> {
    let acts = |c: char| {
        c.is_control()
            || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    if !text.contains(acts) {
        return text.into();
    }
    let mut out = String::new();
    for character in text.chars() {
        if acts(character) { spell(character, &mut out) } else { out.push(character) }
    }
    out.into()
}
