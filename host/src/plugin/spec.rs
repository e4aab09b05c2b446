//! Which plugins run, in what order and within what limits.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::grants::{Grant, HttpGrant, HttpTable};
use super::load::bundled;
use super::scope::Scope;
use super::secrets::{Files, Secret, Secrets};
use super::source::{MAX_NAME_LEN, Pin, Source, name_of_file};
use crate::config::units::{Size, Span};
use crate::config::values::{OneOrMany, Percent};

const MIB: u64 = 1 << 20;
/// Leaves room for a garbage collection in a JavaScript or Python guest.
const DEFAULT_DEADLINE: Duration = Duration::from_millis(250);
/// A JavaScript guest grows to 128 MiB before it collects garbage.
const DEFAULT_MEMORY: u64 = 256 * MIB;
const DEFAULT_STORE_SIZE: u64 = 16 * MIB;
/// Unless it is set, each MiB that a call is given adds this many deadlines.
const DEADLINES_PER_MIB: u32 = 4;
/// A worker that stood still for longer would miss its heartbeats.
const MAX_EXTRA_TIME: Duration = Duration::from_secs(5);

/// One `[[plugin]]` table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PluginTable {
    pub name: Option<String>,
    pub path: Option<PathBuf>,
    // A running proxy of an earlier release refuses the keys that it does not know.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<Pin>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credentials: Option<Secret>,
    pub enabled: Option<bool>,
    pub on_error: Option<OnError>,
    pub mode: Option<Mode>,
    pub config: Option<toml::Table>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secrets: Option<Secrets>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub files: Option<Files>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub users: Option<OneOrMany<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vhosts: Option<OneOrMany<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub percent: Option<Percent>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instead_of: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grant: Option<OneOrMany<Grant>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub http: Option<HttpTable>,
    pub deadline: Option<Span>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline_per_mib: Option<Span>,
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

#[derive(Clone, Debug, PartialEq)]
pub struct PluginSpec {
    pub name: String,
    pub source: Source,
    pub sha256: Option<Pin>,
    /// For the server that `source` is on.
    pub credentials: Option<Secret>,
    pub on_error: OnError,
    pub mode: Mode,
    pub config: toml::Table,
    pub secrets: Secrets,
    pub files: Files,
    pub scope: Scope,
    /// The plugin that is not asked about the clients in this one's scope.
    pub instead_of: Option<String>,
    pub grants: Vec<Grant>,
    pub http: HttpGrant,
    pub deadline: Duration,
    deadline_per_mib: Option<Duration>,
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
            sha256: None,
            credentials: None,
            config: toml::Table::new(),
            secrets: Secrets::default(),
            files: Files::default(),
            scope: Scope::default(),
            instead_of: None,
            grants: Vec::new(),
            http: HttpGrant::default(),
            deadline_per_mib: None,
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
                Self::new(&name.clone().unwrap_or_else(|| name_of_file(path)), Source::at(path, folder)?)?
            }
            (Some(name), None) => Self::new(name, Source::bundled(name)?)?,
            (None, None) => bail!("a [[plugin]] table needs a name or a path"),
        };
        spec.with(table, folder)
    }

    pub fn stands_in_for(&self, name: &str) -> bool {
        self.mode == Mode::Enforce && self.instead_of.as_deref() == Some(name)
    }

    /// The same plugin from elsewhere. A pin goes with its file, and credentials with their server.
    pub fn moved_to(&self, source: Source) -> Self {
        let sha256 = self.sha256.clone().filter(|_| source == self.source);
        let credentials = self.credentials.clone().filter(|_| source.is_on_server_of(&self.source));
        Self { source, sha256, credentials, ..self.clone() }
    }

    /// Takes over the options that `table` sets.
    pub fn with(mut self, table: &PluginTable, folder: &Path) -> Result<Self> {
        self.sha256 = table.sha256.clone().or(self.sha256);
        self.credentials = table.credentials.clone().or(self.credentials).map(|it| it.within(folder)).transpose()?;
        self.config = table.config.clone().unwrap_or(self.config);
        self.secrets = table.secrets.clone().unwrap_or(self.secrets).within(folder)?;
        self.files = table.files.clone().unwrap_or(self.files).within(folder)?;
        self.scope = Scope {
            users: table.users.clone().map_or(self.scope.users, |users| users.0),
            vhosts: table.vhosts.clone().map_or(self.scope.vhosts, |vhosts| vhosts.0),
            percent: table.percent.map_or(self.scope.percent, |percent| percent.0),
        };
        self.instead_of = table.instead_of.clone().or(self.instead_of).filter(|name| !name.is_empty());
        self.deadline_per_mib = table.deadline_per_mib.map(|span| span.0).or(self.deadline_per_mib);
        let granted = table.grant.as_ref().map_or(&self.grants, |grants| &grants.0);
        self.grants = Grant::ALL.into_iter().filter(|grant| granted.contains(grant)).collect();
        self.http =
            self.http.with(&table.http.clone().unwrap_or_default()).with_context(|| format!("plugin {}", self.name))?;
        self.on_error = table.on_error.unwrap_or(self.on_error);
        self.mode = table.mode.unwrap_or(self.mode);
        self.deadline = table.deadline.map_or(self.deadline, |span| span.0);
        self.memory = table.memory.map_or(self.memory, |size| size.0);
        self.store_size = table.store_size.map_or(self.store_size, |size| size.0);
        self.check().map_err(|error| error.context(format!("plugin {}", self.name)))?;
        Ok(self)
    }

    fn check(&self) -> Result<()> {
        let deadlines = Duration::from_millis(1)..=Duration::from_secs(60);
        ensure!(deadlines.contains(&self.deadline), "deadline must be between 1ms and 60s");
        ensure!((64 << 10..=4096 * MIB).contains(&self.memory), "memory must be between 64KiB and 4GiB");
        for (key, patterns) in [("users", &self.scope.users), ("vhosts", &self.scope.vhosts)] {
            ensure!(!patterns.is_empty(), "{key} is empty; leave it out for all, or set enabled = false for none");
        }
        let is_remote = matches!(self.source, Source::Remote(_));
        ensure!(self.sha256.is_some() || !is_remote, "an address needs sha256, the SHA-256 of the .wasm file");
        ensure!(self.credentials.is_none() || is_remote, "credentials are only for an https:// or oci:// address");
        Ok(())
    }

    /// Says what to add, if the code imports what this has not been granted.
    pub fn check_grants(&self, code: &super::Code) -> Result<()> {
        if let Some(interface) =
            ["broker", "http", "hashes"].into_iter().find(|interface| code.imports_interface(interface))
        {
            ensure!(
                code.exports.contains(&"results"),
                "it imports {interface} but does not export results, so each call would be a fault"
            );
        }
        // To name a bundled plugin is to grant what it is for. A file that takes its place inherits nothing by that.
        if let Source::Bundled(_) = self.source {
            return Ok(());
        }
        super::grants::check(|interface| code.imports_interface(interface), &self.grants, &self.http)
    }

    /// A table that sets every option as it is here.
    pub fn to_table(&self) -> PluginTable {
        PluginTable {
            name: Some(self.name.clone()),
            path: self.source.path(),
            sha256: self.sha256.clone(),
            credentials: self.credentials.clone(),
            enabled: None,
            on_error: Some(self.on_error),
            mode: Some(self.mode),
            config: Some(self.config.clone()),
            secrets: Some(self.secrets.clone()),
            files: Some(self.files.clone()).filter(|files| !files.is_empty()),
            users: Some(OneOrMany(self.scope.users.clone())),
            vhosts: Some(OneOrMany(self.scope.vhosts.clone())),
            percent: Some(Percent(self.scope.percent)),
            instead_of: self.instead_of.clone(),
            grant: Some(OneOrMany(self.grants.clone())),
            http: Some(self.http.to_table()),
            deadline: Some(Span(self.deadline)),
            deadline_per_mib: self.deadline_per_mib.map(Span),
            memory: Some(Size(self.memory)),
            store_size: Some(Size(self.store_size)),
        }
    }

    /// What a call gets beyond its deadline for being given this many bytes, in whole milliseconds.
    pub fn extra_time(&self, bytes: u64) -> Duration {
        let per_mib = self.deadline_per_mib.unwrap_or(self.deadline * DEADLINES_PER_MIB);
        let millis = per_mib.as_millis() * u128::from(bytes) / u128::from(MIB);
        Duration::from_millis(millis.min(MAX_EXTRA_TIME.as_millis()) as u64)
    }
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
            Some((configured, enabled)) => {
                // The pin stays: it is there to say which code may run.
                (configured.source, configured.credentials, *enabled) = (spec.source, None, true);
            }
            None => chain.push((spec, true)),
        }
    }
    for plugin in bundled::ALL.iter().filter(|plugin| plugin.on_by_default) {
        if chain.iter().all(|(other, _)| other.name != plugin.name) {
            chain.push((PluginSpec::new(plugin.name, Source::Bundled(plugin.name))?, true));
        }
    }
    chain.retain(|(_, enabled)| *enabled);
    chain.iter_mut().for_each(|(spec, _)| spec.watch = watch);
    Ok(chain.into_iter().map(|(spec, _)| spec).collect())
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
        assert_eq!(to_json(&specs[0].config.clone().into()).to_string(), r#"{"since":"2024-01-02"}"#);
    }

    #[test]
    fn a_spec_comes_back_whole_from_its_table() {
        let table = format!(
            "path = 'oci://a.test/f:1'\nsha256 = '{}'\ncredentials.env = 'A'\nconfig.at = 2024-01-02\nsecrets.k.file = 'k'\nfiles.a.b = 'f'\n\
             users = 'a'\nvhosts = ['b']\npercent = '5%'\ninstead_of = 'stamp'\ndeadline_per_mib = '2s'\nmode = 'shadow'\n\
             grant = 'names'\nhttp.hosts = 'a.test'",
            "0".repeat(64)
        );
        let spec = chain(&[&table], &[]).unwrap().remove(0);
        let sent: PluginTable = serde_json::from_str(&serde_json::to_string(&spec.to_table()).unwrap()).unwrap();
        assert_eq!(PluginSpec::from_table(&sent, Path::new("/")).unwrap(), spec);
    }

    #[test]
    fn a_call_gets_more_time_for_more_bytes_up_to_a_bound() {
        let millis = |table, bytes| chain(&[table], &[]).unwrap()[0].extra_time(bytes).as_millis();
        assert_eq!([100, MIB / 2, 100 * MIB].map(|bytes| millis("name = 'stamp'", bytes)), [0, 500, 5000]);
        assert_eq!(millis("name = 'stamp'\ndeadline_per_mib = 0", 100 * MIB), 0);
    }

    #[test]
    fn mistakes_are_named() {
        for (tables, expected) in [
            (&["enabled = true"][..], "needs a name or a path"),
            (&["name = 'recnnect'"], "one of: close-dedup, reconnect"),
            (&["name = 'stamp'", "path = 'stamp.wasm'"], "two plugins are named stamp"),
            (&["name = 'a b'\npath = 'f.wasm'"], "letters, digits"),
            (&["name = 'stamp'\ndeadline = '0s'"], "between 1ms and 60s"),
            (&["name = 'stamp'\nusers = []"], "plugin stamp: users is empty"),
            (&["path = 'https://a.test/f.wasm'"], "needs sha256"),
            (&["path = 'f.wasm'\ncredentials.env = 'A'"], "only for an https"),
        ] {
            let error = format!("{:#}", chain(tables, &[]).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }
}
