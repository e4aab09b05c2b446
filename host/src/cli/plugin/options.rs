//! How the commands name a plugin and give its settings.

use std::path::PathBuf;

use anyhow::{Result, anyhow};

use crate::admin::plugins::LoadRequest;
use crate::config::units::{Size, Span};
use crate::plugin::{PluginTable, Source};

#[derive(clap::Args)]
pub struct Options {
    /// A .wasm file, or the name of a bundled plugin
    #[arg(value_name = "FILE")]
    file: PathBuf,

    /// The plugin's settings, as TOML ('max = 10') or as a JSON object
    #[arg(long, value_name = "SETTINGS")]
    config: Option<String>,

    /// The CPU time that one call may take [default: 250ms]
    #[arg(long, value_name = "DURATION")]
    deadline: Option<Span>,

    /// The memory of each instance [default: 256MiB]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,

    /// The size of the plugin's store [default: 16MiB]
    #[arg(long, value_name = "SIZE")]
    store_size: Option<Size>,
}

impl Options {
    pub fn request(&self) -> Result<LoadRequest> {
        let bundled = self.file.to_str().filter(|name| Source::bundled(name).is_ok() && !self.file.is_file());
        let table = PluginTable {
            path: bundled.is_none().then(|| std::path::absolute(&self.file)).transpose()?,
            config: self.config.as_deref().map(settings).transpose()?,
            deadline: self.deadline,
            memory: self.memory,
            store_size: self.store_size,
            ..PluginTable::default()
        };
        Ok(LoadRequest { table, bundled: bundled.map(String::from), before: None, watch: false })
    }
}

fn settings(text: &str) -> Result<toml::Table> {
    if let Ok(object @ serde_json::Value::Object(_)) = serde_json::from_str(text) {
        return serde_json::from_value(object).map_err(|error| anyhow!("--config holds what TOML cannot: {error}"));
    }
    let is_inline_table = text.trim_start().starts_with('{');
    let parsed = if is_inline_table { text.trim().parse().and_then(toml::Value::try_into) } else { text.parse() };
    parsed.map_err(|error: toml::de::Error| anyhow!("--config is neither TOML nor a JSON object: {}", error.message()))
}
