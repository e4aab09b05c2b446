//! A plugin's `config` table, read through serde.
//!
//! An unknown key is an error, and every error names its key, as in `rules[1].size: expected ...`.
//! Enums are read from strings, or from tables with one key.

mod de;
mod list;
mod parse;
mod pattern;
mod units;

pub use list::OneOrMany;
pub use pattern::{Pattern, Patterns};
pub use units::{Size, Span};

/// Reads settings as the proxy passes them.
pub fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, String> {
    let tree = serde_json::from_str(text).map_err(|_| "the settings are not valid JSON")?;
    T::deserialize(de::Setting(&tree)).map_err(de::Error::into_text)
}

#[cfg(test)]
mod tests;
