//! Durations and sizes as people write them.

// The SDK's file, so that a plugin's settings and the proxy's are spelt alike.
#[path = "../../templates/rust/sdk/src/settings/parse.rs"]
mod parse;

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;
use std::time::Duration;

use serde::de::{self, Deserializer, Visitor};
use serde::{Serialize, Serializer};

/// Far beyond any real setting, and small enough that adding it to the clock cannot overflow.
pub const LONGEST: Duration = Duration::from_secs(3650 * 24 * 60 * 60);

/// A duration such as `"500ms"`, `"1m 30s"` or `"2 hours"`. A bare number counts seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span(pub Duration);

/// A size such as `"4MiB"`, `"128 kB"` or `"1Gi"`. A bare number counts bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

/// A duration, or none at all: `-1` (as in amqproxy) or `"never"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeout(pub Option<Duration>);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match parse::duration(text) {
            Some(span) if span <= LONGEST => Ok(Self(span)),
            Some(_) => Err(format!("{text:?} is longer than ten years")),
            None => Err(format!("{text:?} is not a duration; write one like 500ms, 30s, 5m or 1h")),
        }
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size = parse::size(text).map(Self);
        size.ok_or_else(|| format!("{text:?} is not a size; write one like 4096, 128KiB, 16MB or 1GiB"))
    }
}

impl FromStr for Timeout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let word = text.trim().to_lowercase();
        if matches!(&*word, "never" | "infinite") || word.parse::<i64>().is_ok_and(i64::is_negative) {
            return Ok(Self(None));
        }
        text.parse().map(|Span(span)| Self(Some(span)))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_duration(self.0).fmt(out)
    }
}

/// Reads a value through its `FromStr`, whether the file has it as a string, a number or a boolean.
pub(super) fn from_text<'de, D, T>(deserializer: D, expected: &'static str) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: fmt::Display>,
{
    struct Text<T>(&'static str, PhantomData<T>);

    impl<T: FromStr<Err: fmt::Display>> Visitor<'_> for Text<T> {
        type Value = T;

        fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
            out.write_str(self.0)
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(E::custom)
        }

        fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }

        fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }

        fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }

        fn visit_bool<E: de::Error>(self, flag: bool) -> Result<T, E> {
            self.visit_str(&flag.to_string())
        }
    }

    deserializer.deserialize_any(Text(expected, PhantomData))
}

macro_rules! deserialize_from_text {
    ($($kind:ty: $expected:literal),* $(,)?) => {$(
        impl<'de> serde::Deserialize<'de> for $kind {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $crate::config::units::from_text(deserializer, $expected)
            }
        }
    )*};
}
pub(super) use deserialize_from_text;

deserialize_from_text! {
    Span: "a duration such as \"30s\"",
    Size: "a size such as \"4MiB\"",
    Timeout: "a duration such as \"30s\", or \"never\"",
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Serialize for Size {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_in_their_usual_spellings() {
        let same = ["90", "90.0", "90s", " 90 s ", "90 Seconds", "1m30s", "1m 30s", "1.5m", "1.5M", "90000ms"];
        for text in same {
            assert_eq!(text.parse(), Ok(Span(Duration::from_secs(90))), "{text}");
        }
        for text in ["+90", "9e1", "90.", "9 0s", "90\u{a0}s", "0.025h", "1m 29.5s 500 milliseconds"] {
            assert_eq!(text.parse(), Ok(Span(Duration::from_secs(90))), "{text}");
        }
        assert_eq!("1y 1month 1wk".parse(), Ok(Span(Duration::from_secs(34_792_416))));
        for text in ["", "-1", "soon", "5 parsecs", "1,5s", "nan", "inf", "1e30", "11years"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_in_their_usual_spellings() {
        for text in ["4194304", "4_194_304", "4MiB", "4 mib", "4Mi", "4096KiB", "4194304 bytes"] {
            assert_eq!(text.parse(), Ok(Size(4 << 20)), "{text}");
        }
        assert_eq!("1.5 MB".parse(), Ok(Size(1_500_000)));
        for text in ["", "-1", "big", "4 MiBs", "1,5MB", "99999999999PB"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_negative_timeout_never_ends() {
        assert_eq!("-1".parse(), Ok(Timeout(None)));
        assert_eq!("0".parse(), Ok(Timeout(Some(Duration::ZERO))));
    }
}
