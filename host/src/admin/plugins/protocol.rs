//! What the `plugin` commands and a running proxy say to each other.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::list::PluginList;
use super::prepare::Running;
use crate::plugin::{Grant, Mode, OnError, PluginSpec, PluginTable, Source, name_of_file};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PluginRequest {
    List,
    /// The names of the configured plugins that do not run.
    ListUnloaded,
    Load(Box<LoadRequest>),
    Unload {
        name: String,
    },
    Rollback {
        name: String,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LoadRequest {
    /// Its path is absolute. Without one, `bundled` names the plugin.
    pub table: PluginTable,
    pub bundled: Option<String>,
    pub before: Option<String>,
    pub watch: bool,
}

impl LoadRequest {
    pub fn name(&self) -> String {
        let given = self.table.name.clone().or_else(|| self.bundled.clone());
        given.unwrap_or_else(|| name_of_file(self.table.path.as_deref().unwrap_or(Path::new(""))))
    }

    /// What the request leaves out is as in `earlier`.
    pub fn spec(&self, earlier: Option<&PluginSpec>) -> Result<PluginSpec> {
        let source = match &self.table.path {
            Some(path) => Source::at(path, Path::new(""))?,
            None => Source::bundled(self.bundled.as_deref().unwrap_or_default())?,
        };
        let mut spec = match earlier {
            Some(earlier) => earlier.moved_to(source),
            None => PluginSpec::new(&self.name(), source)?,
        };
        spec.watch |= self.watch;
        spec.with(&self.table, Path::new(""))
    }
}

/// The field names are part of `--json` output. Settings are left out, as they may hold secrets.
#[derive(Debug, Serialize, Deserialize)]
pub struct PluginReport {
    pub name: String,
    /// A path, an address, or `bundled:NAME`.
    pub source: String,
    pub sha256: String,
    /// Of the version that a rollback would bring back.
    pub previous_sha256: Option<String>,
    pub mode: Mode,
    pub on_error: OnError,
    pub watched: bool,
    pub age_seconds: u64,
    pub subscriptions: Vec<String>,
    pub calls: u64,
    pub faults: u64,
    pub last_fault: Option<String>,
    pub store_bytes: u64,
    #[serde(default)]
    pub last_backtrace: Vec<String>,
    /// One entry for each limit on its clients.
    #[serde(default)]
    pub scope: Vec<String>,
    pub instead_of: Option<String>,
    #[serde(default)]
    pub pinned: bool,
    /// With `http ORIGIN` for each host that it may call.
    #[serde(default)]
    pub grants: Vec<String>,
    /// A command has made it differ from the configuration.
    #[serde(default)]
    pub by_hand: bool,
    #[serde(default)]
    pub configured: bool,
    #[serde(default)]
    pub call_seconds: f64,
    #[serde(default)]
    pub verdicts: BTreeMap<String, u64>,
}

impl PluginReport {
    pub(super) fn of(plugin: &Running, list: &PluginList) -> Self {
        let (last_fault, last_backtrace) =
            plugin.version.shared.last_fault().map(|fault| (fault.text, fault.backtrace)).unzip();
        let (spec, shared) = (&plugin.version.spec, &plugin.version.shared);
        Self {
            name: spec.name.clone(),
            source: spec.source.to_string(),
            sha256: plugin.version.code.digest.clone(),
            previous_sha256: plugin.previous.as_ref().map(|version| version.code.digest.clone()),
            mode: spec.mode,
            on_error: spec.on_error,
            watched: spec.watch && matches!(spec.source, Source::File(_)),
            age_seconds: plugin.since.elapsed().as_secs(),
            subscriptions: plugin.subscribed.describe(),
            calls: shared.calls(),
            faults: shared.faults(),
            last_fault,
            last_backtrace: last_backtrace.unwrap_or_default(),
            scope: spec.scope.describe(),
            instead_of: spec.instead_of.clone(),
            pinned: spec.sha256.is_some(),
            grants: (Grant::ALL.into_iter())
                .filter(|grant| spec.grants.contains(grant) || plugin.version.code.imports_interface(grant.name()))
                .map(|grant| grant.name().into())
                .chain(spec.http.hosts.iter().map(|host| format!("http {}", host.as_str())))
                .collect(),
            by_hand: list.by_hand.contains(&spec.name),
            configured: list.in_file(&spec.name).is_some(),
            store_bytes: shared.store_bytes(),
            call_seconds: shared.time_spent().as_secs_f64(),
            verdicts: shared.verdicts(),
        }
    }

    pub fn short_digest(&self) -> &str {
        short(&self.sha256)
    }
}

pub(super) fn short(digest: &str) -> &str {
    digest.get(..12).unwrap_or(digest)
}
