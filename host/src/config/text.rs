//! A file's text, however an editor saved it.

use std::io::Read;
use std::path::Path;

use anyhow::{bail, ensure};

const LARGEST: u64 = 4 << 20;

/// The text without a byte-order mark, and with `\n` between lines.
pub fn read(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(LARGEST + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= LARGEST, "it is larger than 4 MiB");
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(&bytes).into_owned(),
    };
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    // Another encoding does no harm in a comment.
    let garbled = |line: &str| line.split(['#', ';']).next().unwrap_or(line).contains(['\0', '\u{fffd}']);
    if let Some(index) = text.lines().position(garbled) {
        bail!("line {} is not UTF-8 text", index + 1);
    }
    Ok(text)
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
}
