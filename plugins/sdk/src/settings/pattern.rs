//! Patterns for names.

use serde::de::{Deserialize, Deserializer};

use super::OneOrMany;

/// A name in which `*` stands for any run of characters, dots included. Nothing else is special.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern(String);

impl Pattern {
    pub fn new(pattern: impl Into<String>) -> Self {
        Self(pattern.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn matches(&self, name: &str) -> bool {
        let (mut pattern, mut name) = (self.0.as_bytes(), name.as_bytes());
        // Only the latest star ever needs to take more, so the work is bounded by pattern times name.
        let mut retry: Option<(&[u8], &[u8])> = None;
        loop {
            (pattern, name) = match (pattern, name, retry) {
                ([b'*'], _, _) | ([], [], _) => return true,
                ([b'*', after @ ..], _, _) => {
                    retry = Some((after, name));
                    (after, name)
                }
                ([wanted, pattern @ ..], [found, name @ ..], _) if wanted == found => (pattern, name),
                (_, _, Some((after, [_, name @ ..]))) => {
                    retry = Some((after, name));
                    (after, name)
                }
                _ => return false,
            };
        }
    }
}

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self)
    }
}

/// One [`Pattern`], or a list of which any may match. The default matches everything.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Patterns(pub Vec<Pattern>);

impl Patterns {
    pub fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| pattern.matches(name))
    }
}

impl Default for Patterns {
    fn default() -> Self {
        Self(vec![Pattern::new("*")])
    }
}

impl<'de> Deserialize<'de> for Patterns {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        OneOrMany::deserialize(deserializer).map(|patterns| Self(patterns.0))
    }
}
