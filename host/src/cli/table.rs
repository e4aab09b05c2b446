//! Text for terminals. Every cell is escaped, since most come from clients.

use std::io::Write;

use crate::logging::escape;

/// So that one long name does not push every row's other columns off the screen.
const WIDEST_PADDING: usize = 48;

/// Columns under their headings. An empty cell shows as `-`.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    columns(&headings, rows.into_iter().map(Vec::from))
}

/// Each row has as many cells as there are headings.
pub fn columns(headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let headings: Vec<_> = headings.iter().map(|heading| heading.to_string()).collect();
    let count = headings.len();
    let rows: Vec<_> = [headings].into_iter().chain(rows.map(|row| row.iter().map(|it| cell(it)).collect())).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..count).map(|column| width(column).min(WIDEST_PADDING)).collect();
    let mut text = String::new();
    for row in &rows {
        let cells: Vec<_> = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}")).collect();
        text += cells.join("  ").trim_end();
        text.push('\n');
    }
    text
}

pub fn cell(text: &str) -> String {
    if text.is_empty() { "-".into() } else { escape(text).into_owned() }
}

/// Unlike `print!`, does not panic when the reader has left.
pub fn print(text: &str) -> anyhow::Result<()> {
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

pub fn optional(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// In its two largest units.
pub fn age(seconds: u64) -> String {
    match seconds {
        0..60 => format!("{seconds}s"),
        60..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        3600..86400 => format!("{}h{}m", seconds / 3600, seconds % 3600 / 60),
        _ => format!("{}d{}h", seconds / 86400, seconds % 86400 / 3600),
    }
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string().replace(' ', "")
}

/// For the value of `name=value`, which must not pass for further fields.
pub fn word(text: &str) -> String {
    if text.is_empty() || text.contains([' ', '=', '"']) { format!("{text:?}") } else { text.into() }
}
