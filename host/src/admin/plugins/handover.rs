//! What a process passes to the one that replaces it: the stores, and the plugins that were loaded by hand.
//!
//! The stores pass twice, when the successor starts and when the predecessor ends. Processes of
//! different versions exchange these types, so they can only gain optional fields.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::list::{Place, PluginList};
use super::prepare::Step;
use crate::admin::control::{Connection, Request};
use crate::plugin::{PluginSpec, PluginTable, SharedState, Snapshot, Source, current_digest};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default, Serialize, Deserialize)]
pub struct Handover {
    pub(super) stores: HashMap<String, Snapshot>,
    pub(super) by_hand: Vec<ByHand>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ByHand {
    table: PluginTable,
    bundled: Option<String>,
    watch: bool,
    sha256: String,
    place: Place,
}

impl Handover {
    pub fn stores_only(self) -> Self {
        Self { by_hand: Vec::new(), ..self }
    }

    pub(super) fn of(list: &PluginList) -> Self {
        let stores = list.running.iter().map(|plugin| (plugin.name().into(), plugin.version.shared.snapshot()));
        let placed = list.running.iter().zip(list.places()).filter(|(plugin, _)| list.by_hand.contains(plugin.name()));
        let by_hand = placed.map(|(plugin, place)| {
            let spec = &plugin.version.spec;
            let bundled = if let Source::Bundled(name) = spec.source { Some(name.into()) } else { None };
            ByHand {
                table: spec.to_table(),
                bundled,
                watch: spec.watch,
                sha256: plugin.version.code.digest.clone(),
                place,
            }
        });
        Self { stores: stores.collect(), by_hand: by_hand.collect() }
    }
}

impl ByHand {
    pub(super) fn into_step(self) -> Result<(Step, Place)> {
        let name = self.table.name.as_deref().unwrap_or_default();
        let spec = self.spec(name).with_context(|| {
            format!(
                "cannot take over the plugin {name}, which was loaded by hand; load or unload it in the running \
                 proxy, or run `amqplug reload --reset-plugins` there"
            )
        })?;
        Ok((Step::Load(spec), self.place))
    }

    fn spec(&self, name: &str) -> Result<PluginSpec> {
        let mut spec = match &self.bundled {
            Some(bundled) => PluginSpec::new(name, Source::bundled(bundled)?)?.with(&self.table, Path::new("/"))?,
            None => PluginSpec::from_table(&self.table, Path::new("/"))?,
        };
        let is_same = self.bundled.is_some() || current_digest(&spec).as_ref() == Some(&self.sha256);
        anyhow::ensure!(is_same, "{} is gone, or is not the version that runs", spec.source);
        spec.watch = self.watch;
        Ok(spec)
    }
}

/// The process that this one replaces.
pub struct Predecessor(Connection);

impl Predecessor {
    /// None if nothing runs there. One that hangs must be replaceable, so that is only a warning.
    pub fn ask(control: &Path) -> Option<(Self, Handover)> {
        let mut connection = Connection::open(control).ok()?;
        let answer = connection.call(&Request::Handover, TIMEOUT).and_then(|reply| Ok(serde_json::from_value(reply)?));
        match answer {
            Ok(handover) => Some((Self(connection), handover)),
            Err(error) => {
                warn!(
                    "starting with empty stores and only the configured plugins, since the running proxy passed on nothing: {error:#}"
                );
                None
            }
        }
    }

    /// Blocks until it has ended, and takes what it wrote meanwhile.
    pub(super) fn outlive(mut self, heirs: Vec<(String, Weak<SharedState>)>) {
        let last = self.0.next_reply().ok().flatten().and_then(|reply| serde_json::from_value::<Handover>(reply).ok());
        let mut stores = last.unwrap_or_default().stores;
        for (name, heir) in heirs {
            let Some(heir): Option<Arc<SharedState>> = heir.upgrade() else { continue };
            match stores.remove(&name) {
                Some(snapshot) => heir.inherit(snapshot, true),
                None => heir.stop_inheriting(),
            }
        }
    }
}
