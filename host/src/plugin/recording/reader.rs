//! Reads a recording, a line at a time.

use std::io::{BufRead, Read};

use anyhow::{Context, Result, anyhow, ensure};

use super::format::{Header, Line};

const LONGEST_LINE: u64 = 64 << 20;

pub struct Reader<R> {
    input: R,
    /// Of the line that was read last.
    pub number: u64,
    /// The file ends within a line, as when its writer was killed.
    pub is_cut_short: bool,
}

impl<R: BufRead> Reader<R> {
    pub fn open(input: R) -> Result<(Self, Header)> {
        let mut reader = Self { input, number: 0, is_cut_short: false };
        let header = reader.next_text()?.and_then(|text| serde_json::from_str::<serde_json::Value>(&text).ok());
        let header = header.filter(|header| header["amqplug_recording"].is_u64());
        let header = header.context("it is not a recording; `amqplug plugin record` makes one")?;
        let version = &header["amqplug_recording"];
        ensure!(
            *version == Header::VERSION,
            "it is of format {version}, and this amqplug reads format {}",
            Header::VERSION
        );
        Ok((reader, serde_json::from_value(header).context("line 1")?))
    }

    pub fn next_line(&mut self) -> Result<Option<Line>> {
        let Some(text) = self.next_text()? else { return Ok(None) };
        match serde_json::from_str::<Line>(&text) {
            Err(error) if error.is_eof() && !text.ends_with('\n') => {
                self.is_cut_short = true;
                Ok(None)
            }
            line => {
                let line =
                    line.map_err(|error| anyhow!("{}", error.to_string().replace(" at line 1 column ", " at column ")));
                line.and_then(|line| line.event.check().map(|()| Some(line)))
                    .with_context(|| format!("line {}", self.number))
            }
        }
    }

    fn next_text(&mut self) -> Result<Option<String>> {
        loop {
            let mut bytes = Vec::new();
            let length = (&mut self.input).take(LONGEST_LINE).read_until(b'\n', &mut bytes)?;
            self.number += 1;
            ensure!((length as u64) < LONGEST_LINE, "line {} is longer than {} MiB", self.number, LONGEST_LINE >> 20);
            let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
            if length == 0 || !text.trim().is_empty() {
                return Ok((length > 0).then(|| text.into_owned()));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = r#"{"amqplug_recording":1,"started":0,"bodies":false}"#;

    fn read(text: &str) -> Result<(usize, bool)> {
        let (mut reader, _) = Reader::open(text.as_bytes())?;
        let lines = std::iter::from_fn(|| reader.next_line().transpose()).collect::<Result<Vec<_>>>()?;
        Ok((lines.len(), reader.is_cut_short))
    }

    #[test]
    fn an_edited_or_cut_file_gives_its_whole_lines() {
        let line = r#"{"at":1,"client":1,"event":"login"}"#;
        assert_eq!(read(&format!("\u{feff}{HEADER}\r\n\r\n{line}\r\n{line}")).unwrap(), (2, false));
        assert_eq!(read(&format!("{HEADER}\n{line}\n{}", &line[..20])).unwrap(), (1, true));
    }

    #[test]
    fn mistakes_are_named() {
        let method =
            r#"{"at":1,"event":{"method":{"channel":1,"direction":"to_broker","prefetch":0,"payload":"ADI="}}}"#;
        for (text, reason) in [
            (String::new(), "not a recording"),
            (r#"{"amqplug_recording":2}"#.into(), "of format 2"),
            (format!("{HEADER}\n\n{{\"at\":1,\n"), "line 3"),
            (format!("{HEADER}\n{method}\n"), "line 2: its AMQP is malformed"),
        ] {
            let error = format!("{:#}", read(&text).unwrap_err());
            assert!(error.contains(reason), "{error}");
        }
    }
}
