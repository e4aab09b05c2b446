//! Bodies in JSON, and their schemas.

use jsonschema::Validator;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

/// A path comes from the publisher's keys, and must leave room for the reason in a reply.
const LONGEST_PATH: usize = 100;

/// Builds nothing and does not recurse, so neither size nor depth can exhaust the plugin.
pub fn check(body: &[u8]) -> Result<(), String> {
    let text = std::str::from_utf8(body).map_err(|error| error.to_string())?;
    serde_json::from_str::<IgnoredAny>(text).map(drop).map_err(|error| error.to_string())
}

/// Written as a table, or as JSON in a string.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Schema(Validator);

impl TryFrom<Value> for Schema {
    type Error = String;

    fn try_from(given: Value) -> Result<Self, String> {
        let schema = match given {
            Value::String(text) => serde_json::from_str(&text).map_err(|error| match text.contains('{') {
                true => format!("it is not JSON: {error}"),
                false => r#"it is not JSON; a file is named by files.rules.N.schema = "PATH""#.into(),
            })?,
            table => table,
        };
        // Backtracking would let a publisher choose a text that takes a pattern for ever.
        let options = jsonschema::options()
            .should_validate_formats(true)
            .with_pattern_options(jsonschema::PatternOptions::regex());
        options.build(&schema).map(Self).map_err(|error| format!("at '{}': {error}", error.instance_path()))
    }
}

impl Schema {
    /// The error names the path that failed, and quotes no value of the body.
    pub fn check(&self, body: &Value) -> Result<(), String> {
        self.0.validate(body).map_err(|error| {
            let path: String = error.instance_path().as_str().chars().take(LONGEST_PATH).collect();
            format!(
                "the body fails the schema at '{}': {}",
                if path.is_empty() { "/" } else { &path },
                error.masked_with("it")
            )
        })
    }
}
