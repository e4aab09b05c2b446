//! Durations and sizes as people write them.

use std::fmt;
use std::time::Duration;

use serde::de::{Deserialize, Deserializer, Error, Unexpected, Visitor};

use super::de::SCALAR;
use crate::Millis;

/// A duration: `"250ms"`, `"1.5s"`, `"1h 30m"`, or a number of seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

impl Span {
    pub const fn from_millis(millis: Millis) -> Self {
        Self(Duration::from_millis(millis))
    }

    /// Rounded up.
    pub fn millis(self) -> Millis {
        crate::clock::millis(self.0)
    }
}

/// Prints as `1h 30m` or `2s 500ms`.
impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (mut rest, mut space) = (self.millis(), "");
        for (name, unit) in [("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)] {
            if rest >= unit || (unit == 1 && space.is_empty()) {
                write!(f, "{space}{}{name}", rest / unit)?;
                (rest, space) = (rest % unit, " ");
            }
        }
        Ok(())
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parse = |text: &str| nanos(text.as_bytes()).map(|nanos| Self(Duration::from_nanos(nanos)));
        deserializer.deserialize_newtype_struct(SCALAR, Scalar("a duration such as \"500ms\" or \"10m\"", parse))
    }
}

const SECOND: u64 = 1_000_000_000;

/// Each unit's spellings, and its length in nanoseconds.
const UNITS: [(&[&str], u64); 8] = [
    (&["ns", "nsec", "nanos"], 1),
    (&["us", "µs", "usec", "micros"], 1000),
    (&["ms", "msec", "millis", "millisecond", "milliseconds"], 1_000_000),
    (&["s", "sec", "secs", "second", "seconds"], SECOND),
    (&["m", "min", "mins", "minute", "minutes"], 60 * SECOND),
    (&["h", "hr", "hrs", "hour", "hours"], 3600 * SECOND),
    (&["d", "day", "days"], 86_400 * SECOND),
    (&["w", "week", "weeks"], 604_800 * SECOND),
];

/// The `humantime` crate would be a quarter of the code of the plugins that compile at every cold start.
fn nanos(mut text: &[u8]) -> Option<u64> {
    let mut total = None;
    loop {
        let number = take(&mut text, |byte| byte.is_ascii_digit() || byte == b'.');
        let name = take(&mut text, |byte| byte.is_ascii_alphabetic() || !byte.is_ascii());
        let unit =
            match UNITS.iter().find(|(names, _)| names.iter().any(|known| known.as_bytes().eq_ignore_ascii_case(name)))
            {
                Some(&(_, unit)) => unit,
                None if name.is_empty() && total.is_none() && text.is_empty() => SECOND,
                None => return None,
            };
        total = Some(scale(number, unit)?.checked_add(total.unwrap_or(0))?);
        if text.is_empty() {
            return total;
        }
    }
}

/// The leading bytes that are `wanted`, without the spaces around them.
fn take<'a>(text: &mut &'a [u8], wanted: fn(u8) -> bool) -> &'a [u8] {
    let start = text.trim_ascii_start();
    let (head, rest) = start.split_at(start.iter().take_while(|&&byte| wanted(byte)).count());
    *text = rest.trim_ascii_start();
    head
}

/// A decimal number times `unit`.
fn scale(mut number: &[u8], mut unit: u64) -> Option<u64> {
    let whole = take(&mut number, |byte| byte != b'.');
    whole.first()?;
    let whole = whole.iter().try_fold(0u64, |sum, digit| sum.checked_mul(10)?.checked_add((digit - b'0').into()))?;
    let mut sum = whole.checked_mul(unit)?;
    for &digit in number.iter().skip(1) {
        unit /= 10;
        sum = sum.checked_add(u64::from(char::from(digit).to_digit(10)?) * unit)?;
    }
    Some(sum)
}

/// A size in bytes: `"64KiB"`, `"1.5 MB"`, or a number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parse = |text: &str| {
            let plain = text.trim().to_ascii_lowercase().replace('_', "").replace("bytes", "b");
            // The conversion saturates, so the largest value means an overflow.
            plain.parse::<bytesize::ByteSize>().ok().map(|size| Self(size.as_u64())).filter(|size| size.0 < u64::MAX)
        };
        deserializer.deserialize_newtype_struct(SCALAR, Scalar("a size such as \"64KiB\" or \"1MB\"", parse))
    }
}

/// What is expected, and its parser.
struct Scalar<F>(&'static str, F);

impl<'de, T, F: FnOnce(&str) -> Option<T>> Visitor<'de> for Scalar<F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        (self.1)(text).ok_or_else(|| E::invalid_value(Unexpected::Str(text), &self.0))
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    /// Reached where serde buffers the value first, as for `flatten` and `untagged`.
    fn visit_newtype_struct<D: Deserializer<'de>>(self, deserializer: D) -> Result<T, D::Error> {
        deserializer.deserialize_any(self)
    }
}
