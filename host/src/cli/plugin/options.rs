//! How the commands name a plugin and give its settings.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;

use crate::admin::plugins::LoadRequest;
use crate::config::units::{Size, Span};
use crate::config::values::OneOrMany;
use crate::plugin::{Files, Grant, HttpTable, Origin, Pin, PluginTable, Secret, Secrets, Source};

#[derive(clap::Args)]
pub struct Options {
    /// A .wasm file, an https:// or oci:// address, or the name of a bundled plugin
    #[arg(value_name = "FILE")]
    file: PathBuf,
    /// The SHA-256 that the file must have. An address needs it
    #[arg(long, value_name = "DIGEST")]
    sha256: Option<Pin>,
    /// Where USER:PASSWORD for the address is: 'env = "NAME"' or 'file = "PATH"'
    #[arg(long, value_name = "PLACE")]
    credentials: Option<String>,
    /// The plugin's settings, as TOML ('max = 10') or as a JSON object
    #[arg(long, value_name = "SETTINGS")]
    config: Option<String>,
    /// Settings that are read from a variable or a file, as TOML ('key.file = "PATH"')
    #[arg(long, value_name = "PLACES")]
    secrets: Option<String>,
    /// Settings that are read from a file and are no secret, as TOML ('schema = "PATH"')
    #[arg(long, value_name = "PATHS")]
    files: Option<String>,
    /// What it may do beyond judging events. Only a running proxy asks for this
    #[arg(long, value_name = "GRANT", value_delimiter = ',')]
    grant: Vec<Grant>,
    /// A host that it may send HTTP requests to, as https://NAME; may be repeated
    #[arg(long = "http-host", value_name = "HOST")]
    http_hosts: Vec<Origin>,
    /// The CPU time that one call may take [default: 250ms]
    #[arg(long, value_name = "DURATION")]
    deadline: Option<Span>,
    /// Further time for each MiB that a call is given [default: four deadlines]
    #[arg(long, value_name = "DURATION")]
    deadline_per_mib: Option<Span>,
    /// The memory of each instance [default: 256MiB]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// The size of the plugin's store [default: 16MiB]
    #[arg(long, value_name = "SIZE")]
    store_size: Option<Size>,
}

impl Options {
    pub fn request(&self) -> Result<LoadRequest> {
        self.request_for(&self.file, self.sha256.clone(), None)
    }

    pub fn request_with(&self, config: &str) -> Result<LoadRequest> {
        self.request_for(&self.file, self.sha256.clone(), Some(config))
    }

    /// For another file with the same options, and perhaps settings of its own.
    pub fn request_for(&self, file: &Path, sha256: Option<Pin>, config: Option<&str>) -> Result<LoadRequest> {
        let here = Path::new("");
        let bundled = file.to_str().filter(|name| Source::bundled(name).is_ok() && !file.is_file());
        let credentials: Option<Secret> = parse("--credentials", self.credentials.as_deref())?;
        let (first, source) = (Source::at(&self.file, here)?, Source::at(file, here)?);
        // They are for the first file's server, if it has one.
        let credentials = credentials.filter(|_| match first {
            Source::Remote(_) => source.is_on_server_of(&first),
            _ => true,
        });
        let secrets: Option<Secrets> = parse("--secrets", self.secrets.as_deref())?;
        let files: Option<Files> = parse("--files", self.files.as_deref())?;
        let options = PluginTable {
            path: if bundled.is_some() { None } else { source.path() },
            sha256,
            credentials: credentials.map(|place| place.within(here)).transpose()?,
            config: config.or(self.config.as_deref()).map(|text| table("--config", text)).transpose()?,
            secrets: secrets.map(|places| places.within(here)).transpose()?,
            files: files.map(|paths| paths.within(here)).transpose()?,
            grant: (!self.grant.is_empty()).then(|| OneOrMany(self.grant.clone())),
            http: (!self.http_hosts.is_empty())
                .then(|| HttpTable { hosts: Some(OneOrMany(self.http_hosts.clone())), ..HttpTable::default() }),
            deadline: self.deadline,
            deadline_per_mib: self.deadline_per_mib,
            memory: self.memory,
            store_size: self.store_size,
            ..PluginTable::default()
        };
        Ok(LoadRequest { table: options, bundled: bundled.map(String::from), before: None, watch: false })
    }
}

fn parse<T: DeserializeOwned>(flag: &str, text: Option<&str>) -> Result<Option<T>> {
    let Some(text) = text else { return Ok(None) };
    table(flag, text)?.try_into().map(Some).map_err(|error| anyhow!("{flag}: {}", error.message()))
}

fn table(flag: &str, text: &str) -> Result<toml::Table> {
    if let Ok(object @ serde_json::Value::Object(_)) = serde_json::from_str(text) {
        return serde_json::from_value(object).map_err(|error| anyhow!("{flag} holds what TOML cannot: {error}"));
    }
    let is_inline_table = text.trim_start().starts_with('{');
    let parsed = if is_inline_table { text.trim().parse().and_then(toml::Value::try_into) } else { text.parse() };
    parsed.map_err(|error: toml::de::Error| anyhow!("{flag} is neither TOML nor a JSON object: {}", error.message()))
}
