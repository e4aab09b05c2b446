//! tracing-subscriber's lines, with the time and level that the manual promises, and values that are cut and escaped.

use std::fmt;
use std::time::SystemTime;

use serde_json::{Map, Value, json};
use tracing::field::{Field, Visit};
use tracing::{Event, Level};
use tracing_subscriber::Registry;
use tracing_subscriber::field::RecordFields;
use tracing_subscriber::fmt::format::{self, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};

use super::Format;
use super::escape::{escape, escape_json, json_text};

/// In bytes, for the message and for each value.
const LONGEST_TEXT: usize = 4096;

/// Lacks its end, so that a count can be added.
pub struct Line {
    format: Format,
    text: String,
}

impl Line {
    pub fn of(event: &Event, context: &FmtContext<Registry, TextFields>, format: Format) -> Result<Self, fmt::Error> {
        let (formatter, mut body) = (format::format().without_time().with_target(false), String::new());
        let writer = Writer::new(&mut body);
        match format {
            Format::Text => formatter.format_event(context, writer, event)?,
            Format::Json => {
                formatter.json().flatten_event(true).with_level(false).format_event(context, writer, event)?;
                body = clip_json(body).map_err(|_| fmt::Error)?;
            }
        }
        Ok(Self::new(*event.metadata().level(), body.trim_ascii(), format))
    }

    /// For the log's own report, which cannot go through the queue that it is about.
    pub fn warning(message: &str, format: Format) -> Self {
        let body = match format {
            Format::Text => format!("WARN {message}"),
            Format::Json => json!({ "message": message }).to_string(),
        };
        Self::new(Level::WARN, &body, format)
    }

    /// The JSON formatter cannot be told to write `time`, or a level in lower case.
    fn new(level: Level, body: &str, format: Format) -> Self {
        let time = humantime::format_rfc3339_millis(SystemTime::now().max(SystemTime::UNIX_EPOCH));
        let text = match format {
            Format::Text => format!("{time} {}", escape(body)),
            Format::Json => {
                let (level, fields) = (level.as_str().to_lowercase(), escape_json(body.trim_matches(['{', '}'])));
                format!(r#"{{"time":"{time}","level":"{level}",{fields}"#)
            }
        };
        Self { format, text }
    }

    pub fn with_count(mut self, name: &str, count: u64) -> Self {
        self.text += &match self.format {
            Format::Text => format!(" {name}={count}"),
            Format::Json => format!(r#","{name}":{count}"#),
        };
        self
    }

    pub fn finish(self) -> String {
        self.text + if self.format == Format::Json { "}\n" } else { "\n" }
    }
}

/// The default leaves a value given with `%` unquoted, so that a user's name could pass for further fields.
pub struct TextFields;

impl FormatFields<'_> for TextFields {
    fn format_fields<R: RecordFields>(&self, mut writer: Writer, fields: R) -> fmt::Result {
        let mut parts = Vec::new();
        fields.record(&mut AsText(|name: &str, text: &str| {
            let is_word = !text.is_empty() && text.bytes().all(|b| b.is_ascii_graphic() && !b"\"=\\".contains(&b));
            parts.push(match name {
                "message" => clip(text),
                _ if is_word => format!("{name}={}", clip(text)),
                _ => format!("{name}={}", json_text(&clip(text).into())),
            });
        }));
        writer.write_str(&parts.join(" "))
    }
}

/// Passes each field's name and text to a function.
pub struct AsText<F>(pub F);

impl<F: FnMut(&str, &str)> Visit for AsText<F> {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, text: &str) {
        self.0(field.name(), text);
    }
}

fn clip(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(LONGEST_TEXT)];
    if kept.len() < text.len() { format!("{kept}...") } else { kept.into() }
}

fn clip_json(object: String) -> serde_json::Result<String> {
    if object.len() <= LONGEST_TEXT {
        return Ok(object);
    }
    let mut fields: Map<String, Value> = serde_json::from_str(&object)?;
    for value in fields.values_mut() {
        if let Value::String(text) = value {
            *text = clip(text);
        }
    }
    serde_json::to_string(&fields)
}
