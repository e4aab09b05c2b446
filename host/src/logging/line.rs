//! One log line, and how it is written.

use std::borrow::Cow;
use std::fmt::{self, Write};
use std::time::SystemTime;

use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::{Event, Level};

use super::Format;

/// In bytes, for the message and for each value.
const LONGEST_TEXT: usize = 4096;

pub struct Line {
    time: SystemTime,
    pub level: Level,
    message: String,
    fields: Vec<(&'static str, Value)>,
}

/// Spells out the characters that could start a new line, drive a terminal or reorder its text.
pub fn escape(text: &str) -> Cow<'_, str> {
    escape_with(text, |character, out| out.extend(character.escape_default()))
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

/// Compact JSON that is safe on a terminal too: serde_json leaves all but the ASCII controls as they are.
pub fn json_text(value: &Value) -> String {
    escape_with(&value.to_string(), |character, out| *out += &format!("\\u{:04x}", u32::from(character))).into_owned()
}

impl Line {
    pub fn of(event: &Event) -> Self {
        let mut line = Self { level: *event.metadata().level(), ..Self::warning("") };
        event.record(&mut line);
        line
    }

    pub fn warning(message: &str) -> Self {
        Self { time: SystemTime::now(), level: Level::WARN, message: message.into(), fields: Vec::new() }
    }

    pub fn with_count(mut self, name: &'static str, count: u64) -> Self {
        self.fields.push((name, count.into()));
        self
    }

    pub fn plugin(&self) -> Option<String> {
        self.fields.iter().find(|(name, _)| *name == "plugin").map(|(_, value)| value.to_string())
    }

    pub fn render(&self, format: Format) -> String {
        let time = humantime::format_rfc3339_millis(self.time.max(SystemTime::UNIX_EPOCH));
        let mut out = match format {
            Format::Text => format!("{time} {:5} {}", self.level, escape(&self.message)),
            Format::Json => {
                let (level, message) = (self.level.as_str().to_lowercase(), json_text(&self.message.as_str().into()));
                format!(r#"{{"time":"{time}","level":"{level}","message":{message}"#)
            }
        };
        let is_word =
            |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_graphic() && !b"\"=\\".contains(&b));
        for (name, value) in &self.fields {
            // Writing to a String cannot fail.
            let _ = match (format, value) {
                (Format::Text, Value::String(text)) if is_word(text) => write!(out, " {name}={text}"),
                (Format::Text, _) => write!(out, " {name}={}", json_text(value)),
                (Format::Json, _) => write!(out, r#","{name}":{}"#, json_text(value)),
            };
        }
        out + if format == Format::Json { "}\n" } else { "\n" }
    }
}

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, text: &str) {
        let kept = &text[..text.floor_char_boundary(LONGEST_TEXT)];
        let text = if kept.len() < text.len() { format!("{kept}...") } else { kept.into() };
        match field.name() {
            "message" => self.message = text,
            name => self.fields.push((name, text.into())),
        }
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.fields.push((field.name(), value.into()));
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.fields.push((field.name(), value.into()));
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.fields.push((field.name(), value.into()));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.fields.push((field.name(), value.into()));
    }
}
