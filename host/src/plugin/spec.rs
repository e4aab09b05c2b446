//! Which plugins run, in what order and within what limits.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::load::bundled;
use crate::config::units::{Size, Span};

const MIB: u64 = 1 << 20;
/// Leaves room for a garbage collection in a JavaScript or Python guest.
const DEFAULT_DEADLINE: Duration = Duration::from_millis(250);
/// A JavaScript guest grows to 128 MiB before it collects garbage.
const DEFAULT_MEMORY: u64 = 256 * MIB;
const DEFAULT_STORE_SIZE: u64 = 16 * MIB;
const MAX_NAME_LEN: usize = 64;

/// One `[[plugin]]` table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PluginTable {
    pub name: Option<String>,
    pub path: Option<PathBuf>,
    pub enabled: Option<bool>,
    pub on_error: Option<OnError>,
    pub mode: Option<Mode>,
    pub config: Option<toml::Table>,
    pub deadline: Option<Span>,
    pub memory: Option<Size>,
    pub store_size: Option<Size>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum OnError {
    /// Fail the operation that the plugin could not judge
    Refuse,
    /// Let it pass
    Skip,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Verdicts and actions take effect
    Enforce,
    /// They are only counted and logged
    Shadow,
}

impl OnError {
    pub fn name(self) -> &'static str {
        if self == Self::Refuse { "refuse" } else { "skip" }
    }
}

impl Mode {
    pub fn name(self) -> &'static str {
        if self == Self::Enforce { "enforce" } else { "shadow" }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Bundled(&'static str),
    File(PathBuf),
}

impl Source {
    pub fn bundled(name: &str) -> Result<Self> {
        let names: Vec<_> = bundled::ALL.iter().map(|plugin| plugin.name).collect();
        match names.iter().find(|&&known| known == name) {
            Some(name) => Ok(Self::Bundled(name)),
            None => bail!("no bundled plugin is named {name:?}; give its path, or one of: {}", names.join(", ")),
        }
    }

    pub fn is_on_by_default(&self) -> bool {
        bundled::ALL.iter().any(|plugin| plugin.on_by_default && *self == Self::Bundled(plugin.name))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Bundled(name) => write!(f, "bundled:{name}"),
            Self::File(path) => path.display().fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PluginSpec {
    pub name: String,
    pub source: Source,
    pub on_error: OnError,
    pub mode: Mode,
    /// A JSON object.
    pub settings: String,
    pub deadline: Duration,
    pub memory: u64,
    pub store_size: u64,
    pub watch: bool,
}

impl PluginSpec {
    pub fn new(name: &str, source: Source) -> Result<Self> {
        let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        ensure!(
            (1..=MAX_NAME_LEN).contains(&name.len()) && name.bytes().all(legal),
            "the plugin name {name:?} must be 1 to {MAX_NAME_LEN} letters, digits, '-' or '_'"
        );
        Ok(Self {
            name: name.into(),
            on_error: if source.is_on_by_default() { OnError::Skip } else { OnError::Refuse },
            source,
            mode: Mode::Enforce,
            settings: "{}".into(),
            deadline: DEFAULT_DEADLINE,
            memory: DEFAULT_MEMORY,
            store_size: DEFAULT_STORE_SIZE,
            watch: false,
        })
    }

    /// The plugin that `table` describes, with its path taken from `folder`.
    pub fn from_table(table: &PluginTable, folder: &Path) -> Result<Self> {
        let spec = match (&table.name, &table.path) {
            (name, Some(path)) => {
                let whole = std::path::absolute(folder.join(path)).context("a plugin's path is empty")?;
                Self::new(&name.clone().unwrap_or_else(|| name_of_file(path)), Source::File(whole))?
            }
            (Some(name), None) => Self::new(name, Source::bundled(name)?)?,
            (None, None) => bail!("a [[plugin]] table needs a name or a path"),
        };
        spec.with(table)
    }

    /// Takes over the options that `table` sets.
    pub fn with(mut self, table: &PluginTable) -> Result<Self> {
        self.on_error = table.on_error.unwrap_or(self.on_error);
        self.mode = table.mode.unwrap_or(self.mode);
        self.deadline = table.deadline.map_or(self.deadline, |span| span.0);
        self.memory = table.memory.map_or(self.memory, |size| size.0);
        self.store_size = table.store_size.map_or(self.store_size, |size| size.0);
        if let Some(config) = &table.config {
            self.settings = to_json(&toml::Value::Table(config.clone())).to_string();
        }
        let (name, deadlines) = (&self.name, Duration::from_millis(1)..=Duration::from_secs(60));
        ensure!(deadlines.contains(&self.deadline), "plugin {name}: deadline must be between 1ms and 60s");
        ensure!((64 << 10..=4096 * MIB).contains(&self.memory), "plugin {name}: memory must be between 64KiB and 4GiB");
        Ok(self)
    }
}

/// The file's name up to its first dot, with `-` for whatever a plugin's name may not hold.
pub fn name_of_file(path: &Path) -> String {
    let file = path.file_name().unwrap_or_default().to_string_lossy();
    let stem = file.trim_start_matches('.').chars().take_while(|&letter| letter != '.');
    stem.map(|letter| if letter.is_ascii_alphanumeric() || letter == '_' { letter } else { '-' })
        .take(MAX_NAME_LEN)
        .collect()
}

/// Dates become strings; serde would wrap them in a private marker.
pub(super) fn to_json(value: &toml::Value) -> serde_json::Value {
    match value {
        toml::Value::String(text) => text.as_str().into(),
        toml::Value::Integer(number) => (*number).into(),
        toml::Value::Float(number) => (*number).into(),
        toml::Value::Boolean(flag) => (*flag).into(),
        toml::Value::Datetime(moment) => moment.to_string().into(),
        toml::Value::Array(values) => values.iter().map(to_json).collect(),
        toml::Value::Table(table) => table.iter().map(|(key, value)| (key.clone(), to_json(value))).collect(),
    }
}

/// The chain: the tables in order, then the files given as flags, then the default plugins that
/// neither names. The defaults come last so that any other plugin can overrule them.
pub fn resolve(
    tables: &[PluginTable],
    config_dir: &Path,
    flag_files: &[PathBuf],
    watch: bool,
) -> Result<Vec<PluginSpec>> {
    let mut chain: Vec<(PluginSpec, bool)> = Vec::new();
    for table in tables {
        let spec = PluginSpec::from_table(table, config_dir)?;
        ensure!(chain.iter().all(|(other, _)| other.name != spec.name), "two plugins are named {}", spec.name);
        chain.push((spec, table.enabled.unwrap_or(true)));
    }
    let mut flagged = Vec::new();
    for file in flag_files {
        let table = PluginTable { path: Some(file.clone()), ..PluginTable::default() };
        let spec = PluginSpec::from_table(&table, Path::new(""))?;
        ensure!(!flagged.contains(&spec.name), "two plugins are named {}", spec.name);
        flagged.push(spec.name.clone());
        match chain.iter_mut().find(|(other, _)| other.name == spec.name) {
            Some((configured, enabled)) => (configured.source, *enabled) = (spec.source, true),
            None => chain.push((spec, true)),
        }
    }
    for plugin in bundled::ALL.iter().filter(|plugin| plugin.on_by_default) {
        if chain.iter().all(|(other, _)| other.name != plugin.name) {
            chain.push((PluginSpec::new(plugin.name, Source::Bundled(plugin.name))?, true));
        }
    }
    Ok(chain.into_iter().filter(|(_, enabled)| *enabled).map(|(spec, _)| PluginSpec { watch, ..spec }).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chain(tables: &[&str], flags: &[&str]) -> Result<Vec<PluginSpec>> {
        let tables: Vec<_> = tables.iter().map(|table| toml::from_str(table).unwrap()).collect();
        resolve(&tables, Path::new("/etc/amqplug"), &flags.iter().map(PathBuf::from).collect::<Vec<_>>(), false)
    }

    #[test]
    fn defaults_come_last_unless_a_table_places_them() {
        let tables = ["name = 'reconnect'", "path = 'my.filter.wasm'", "name = 'close-dedup'\nenabled = false"];
        let specs = chain(&tables, &["/tmp/flag.wasm"]).unwrap();
        let names: Vec<_> = specs.iter().map(|spec| &spec.name).collect();
        assert_eq!(names, ["reconnect", "my", "flag", "consumer-reaper"]);
        assert_eq!(specs[1].source, Source::File("/etc/amqplug/my.filter.wasm".into()));
        assert_eq!((specs[0].on_error, specs[1].on_error), (OnError::Skip, OnError::Refuse));
    }

    #[test]
    fn a_flag_replaces_the_file_of_its_table_and_keeps_the_rest() {
        let specs = chain(&["path = 'f.wasm'\nconfig = { since = 2024-01-02 }"], &["/new/f.wasm"]).unwrap();
        assert_eq!(specs[0].source, Source::File("/new/f.wasm".into()));
        assert_eq!(specs[0].settings, r#"{"since":"2024-01-02"}"#);
    }

    #[test]
    fn mistakes_are_named() {
        for (tables, expected) in [
            (&["enabled = true"][..], "needs a name or a path"),
            (&["name = 'recnnect'"], "one of: close-dedup, reconnect"),
            (&["name = 'stamp'", "path = 'stamp.wasm'"], "two plugins are named stamp"),
            (&["name = 'a b'\npath = 'f.wasm'"], "letters, digits"),
            (&["name = 'stamp'\ndeadline = '0s'"], "between 1ms and 60s"),
        ] {
            let error = chain(tables, &[]).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
