//! What the `plugin` commands and a running proxy say to each other.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::prepare::Running;
use crate::plugin::{Mode, OnError, PluginSpec, PluginTable, Source, name_of_file};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PluginRequest {
    List,
    Load(Box<LoadRequest>),
    Unload { name: String },
    Rollback { name: String },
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
            Some(path) => Source::File(path.clone()),
            None => Source::bundled(self.bundled.as_deref().unwrap_or_default())?,
        };
        let mut spec = match earlier {
            Some(earlier) => PluginSpec { source, ..earlier.clone() },
            None => PluginSpec::new(&self.name(), source)?,
        };
        spec.watch |= self.watch;
        spec.with(&self.table)
    }
}

/// The field names are part of `--json` output. Settings are left out, as they may hold secrets.
#[derive(Debug, Serialize, Deserialize)]
pub struct PluginReport {
    pub name: String,
    /// A path, or `bundled:NAME`.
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
}

impl PluginReport {
    pub(super) fn of(plugin: &Running) -> Self {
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
            last_fault: shared.last_fault(),
            store_bytes: shared.store_bytes(),
        }
    }

    pub fn short_digest(&self) -> &str {
        self.sha256.get(..12).unwrap_or(&self.sha256)
    }
}
