//! What may be a secret in a method or a table, which is kept from all that operators read.

use std::ops::Range;

use super::content::Properties;
use super::method::{Argument, Method};
use super::table::{Table, Value};

const SECRET_WORDS: [&str; 11] =
    ["pass", "pwd", "secret", "token", "auth", "credential", "cookie", "jwt", "apikey", "accesskey", "privatekey"];

pub(super) fn suggests_secret(name: &[u8]) -> bool {
    let letters = String::from_utf8_lossy(name).to_lowercase().replace(['-', '_', '.'], "");
    SECRET_WORDS.iter().any(|word| letters.contains(word))
}

/// Where `text` has the login of a URL.
pub(super) fn url_login(text: &[u8]) -> Option<Range<usize>> {
    let start = text.windows(3).position(|three| three == b"://")? + 3;
    Some(start..start + text[start..].iter().rposition(|&byte| byte == b'@')?)
}

/// A copy of checked bytes in which the secrets are overwritten. Every length and type stays.
pub struct Masked<'a> {
    original: &'a [u8],
    copy: Vec<u8>,
}

impl<'a> Masked<'a> {
    pub fn table(entries: &'a [u8]) -> Vec<u8> {
        Self::with(entries, |masked| masked.hide_in_value(Value::Table(Table(entries)), &[], false))
    }

    pub fn method(payload: &'a [u8]) -> Vec<u8> {
        Self::with(payload, |masked| {
            for (_, argument) in Method::parse(payload).iter().flat_map(Method::arguments) {
                match argument {
                    Argument::Text(text) => masked.hide_in_value(Value::Text(text), &[], false),
                    Argument::Table(table) => masked.hide_in_value(Value::Table(table), &[], false),
                    Argument::Secret => masked.copy.truncate(4),
                    Argument::Number(_) => {}
                }
            }
        })
    }

    pub fn properties(bytes: &'a [u8]) -> Vec<u8> {
        let Ok(Properties { headers, reply_to, .. }) = Properties::parse(bytes) else {
            return Vec::new();
        };
        Self::with(bytes, |masked| {
            let values = [headers.map(Value::Table), reply_to.map(Value::Text)];
            values.into_iter().flatten().for_each(|value| masked.hide_in_value(value, &[], false));
        })
    }

    fn with(original: &'a [u8], hide: impl FnOnce(&mut Self)) -> Vec<u8> {
        let mut masked = Self { original, copy: original.into() };
        hide(&mut masked);
        masked.copy
    }

    fn hide_in_value(&mut self, value: Value, encoded: &[u8], is_secret: bool) {
        match value {
            Value::Table(table) => table.entries().for_each(|entry| {
                self.hide_in_value(entry.value, entry.encoded, is_secret || suggests_secret(entry.name));
            }),
            Value::Array(bytes) => {
                Value::elements(bytes).for_each(|(value, encoded)| self.hide_in_value(value, encoded, is_secret));
            }
            Value::Text(text) | Value::Bytes(text) if is_secret => self.fill(text, b'*'),
            Value::Text(text) | Value::Bytes(text) => {
                url_login(text).into_iter().for_each(|login| self.fill(&text[login], b'*'))
            }
            Value::Int(_) | Value::Float(_) | Value::Decimal(..) if is_secret => self.fill(&encoded[1..], 0),
            _ => {}
        }
    }

    /// `part` lies within the original.
    fn fill(&mut self, part: &[u8], with: u8) {
        let start = part.as_ptr().addr().wrapping_sub(self.original.as_ptr().addr());
        self.copy.iter_mut().skip(start).take(part.len()).for_each(|byte| *byte = with);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::TableBuilder;

    fn table(word: &[u8], number: i64, login: &str) -> TableBuilder {
        let mut array = Vec::new();
        Value::Text(format!("amqp://{login}@host").as_bytes()).encode(&mut array);
        let inner = TableBuilder::default().with("name", Value::Text(word));
        TableBuilder::default()
            .with("X-Api-Key", Value::Text(word))
            .with("credentials", Value::Table(inner.table()))
            .with("passcode", Value::Int(number))
            .with("uris", Value::Array(&array))
            .with("authentication_failure_close", Value::Bool(true))
            .with("plain", Value::Text(b"hunter2"))
    }

    #[test]
    fn secrets_go_at_any_depth_and_the_rest_stays() {
        let (clear, hidden) = (table(b"hunter2", 1234, "me:p@ss"), table(b"*******", 0, "*******"));
        assert_eq!(Masked::table(clear.table().0), hidden.table().0);
        let properties = |headers| Properties { headers: Some(headers), ..Properties::default() }.to_vec();
        assert_eq!(Masked::properties(&properties(clear.table())), properties(hidden.table()));
        let declare = |arguments| Method::QueueDeclare { ticket: 0, queue: b"q", flags: 0, arguments }.to_vec();
        assert_eq!(Masked::method(&declare(clear.table())), declare(hidden.table()));
    }
}
