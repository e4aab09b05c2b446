//! Durations and sizes as people write them.

use std::fmt;
use std::time::Duration;

use serde::de::{Deserialize, Deserializer, Error, Unexpected, Visitor};

use super::de::SCALAR;
use super::parse;
use crate::Millis;

/// Some 584 years, so that sums of milliseconds cannot overflow.
const LONGEST: Duration = Duration::from_nanos(u64::MAX);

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
        let scalar = Scalar("a duration such as \"500ms\" or \"10m\"", parse::duration);
        let span = deserializer.deserialize_newtype_struct(SCALAR, scalar)?;
        if span <= LONGEST { Ok(Self(span)) } else { Err(Error::custom("longer than 584 years")) }
    }
}

/// A size in bytes: `"64KiB"`, `"1.5 MB"`, or a number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parse = |text: &str| parse::size(text).map(Self);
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
