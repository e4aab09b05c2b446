//! Patterns for names.

use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};

use super::de::ONE_OR_MANY;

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
        deserializer.deserialize_newtype_struct(ONE_OR_MANY, PatternsVisitor)
    }
}

struct PatternsVisitor;

impl<'de> Visitor<'de> for PatternsVisitor {
    type Value = Patterns;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a pattern or a list of patterns")
    }

    fn visit_str<E: Error>(self, pattern: &str) -> Result<Patterns, E> {
        Ok(Patterns(vec![Pattern::new(pattern)]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Patterns, A::Error> {
        let mut patterns = Vec::new();
        while let Some(pattern) = items.next_element()? {
            patterns.push(pattern);
        }
        // A rule that can never match is a mistake, and in a rule that denies, a dangerous one.
        if patterns.is_empty() { Err(Error::custom("expected at least one pattern")) } else { Ok(Patterns(patterns)) }
    }

    /// Reached where serde buffers the value first, as for `flatten` and `untagged`.
    fn visit_newtype_struct<D: Deserializer<'de>>(self, deserializer: D) -> Result<Patterns, D::Error> {
        deserializer.deserialize_any(self)
    }
}
