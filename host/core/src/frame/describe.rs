//! Methods as text, for people.

use super::method::{Argument, Method};
use super::secrets::{suggests_secret, url_login};
use super::table::{Table, Value};

/// The arguments that say something, as names and values. Secrets are masked, and so are the
/// values in a table whose names suggest one. The text is not escaped for terminals.
pub fn describe(method: &Method) -> Vec<(&'static str, String)> {
    let shown = method.arguments().into_iter().filter(|(name, _)| !matches!(*name, "ticket" | "reserved"));
    shown
        .filter_map(|(name, argument)| {
            let text = match argument {
                Argument::Number(number) => number.to_string(),
                Argument::Text(text) => describe_text(text),
                Argument::Table(Table([])) => return None,
                Argument::Table(table) => describe_table(table),
                Argument::Secret => MASK.into(),
            };
            Some((name, text))
        })
        .collect()
}

const MASK: &str = "***";

/// With the login of a URL masked.
fn describe_text(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy;
    match url_login(bytes) {
        Some(login) => format!("{}{MASK}{}", text(&bytes[..login.start]), text(&bytes[login.end..])),
        None => text(bytes).into_owned(),
    }
}

fn describe_table(table: Table) -> String {
    let entries = table.entries().map(|entry| {
        let name = String::from_utf8_lossy(entry.name);

        let value = match entry.value {
            _ if suggests_secret(entry.name) => MASK.into(),
            Value::Void => "void".into(),
            Value::Bool(flag) => flag.to_string(),
            Value::Int(number) => number.to_string(),
            Value::Float(number) => number.to_string(),
            Value::Decimal(scale, digits) => format!("{digits}e-{scale}"),
            Value::Timestamp(seconds) => seconds.to_string(),
            Value::Text(text) => describe_text(text),
            Value::Bytes(bytes) => format!("<{} bytes>", bytes.len()),
            Value::Table(_) => "{..}".into(),
            Value::Array(_) => "[..]".into(),
        };
        format!("{name}={value}")
    });
    format!("{{{}}}", entries.collect::<Vec<_>>().join(", "))
}
