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
    let (text, encoding, _) = encoding_rs::UTF_8.decode(&bytes);
    // Tools leave a second byte-order mark at the start, and `echo >>` half a UTF-16 unit at the end.
    let text = text.strip_suffix('\u{fffd}').filter(|_| encoding != encoding_rs::UTF_8).unwrap_or(&text);
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    // A replacement character does no harm in a comment, but in a name it would silently match nothing.
    let garbled = |line: &str| line.split(['#', ';']).next().unwrap_or(line).contains(['\0', '\u{fffd}']);
    if let Some(index) = text.lines().position(garbled) {
        bail!("line {} is not UTF-8 text", index + 1);
    }
    Ok(text)
}
