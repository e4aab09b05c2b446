//! Loads plugins and swaps them on the running workers.
//!
//! Every change has two phases. The new versions are compiled and started off the data path, where
//! any failure ends the change; only then does each worker switch, between two of its events.

mod prepare;
mod protocol;
mod watch;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result};
use prometheus::Registry;
use serde_json::Value;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tracing::info;

use crate::net::WorkerHandle;
use crate::plugin::{Chain, Exposition, Loader, PluginSpec};
use prepare::{Change, Preparer, Running, Step};
pub use protocol::{LoadRequest, PluginReport, PluginRequest};

#[derive(Clone)]
pub struct PluginAdmin(Arc<Inner>);

struct Inner {
    preparer: Preparer,
    exposition: Exposition,
    workers: OnceLock<Vec<WorkerHandle<Chain>>>,
    /// Held through a whole change, while `list` stays free for those who only look.
    changing: tokio::sync::Mutex<()>,
    list: Mutex<PluginList>,
    changed: Notify,
}

#[derive(Clone, Default)]
struct PluginList {
    running: Vec<Running>,
    /// What the configuration asks for.
    configured: Vec<PluginSpec>,
}

impl PluginList {
    fn find(&self, name: &str) -> Result<usize> {
        self.running.iter().position(|plugin| plugin.name() == name).with_context(|| {
            let names: Vec<_> = self.running.iter().map(Running::name).collect();
            format!(
                "no plugin is named {name:?}; loaded: {}",
                if names.is_empty() { "none".into() } else { names.join(", ") }
            )
        })
    }

    fn keep_all(&self) -> Vec<Step> {
        self.running.iter().map(|plugin| Step::Keep(Box::new(plugin.clone()))).collect()
    }

    fn plan_load(&self, request: &LoadRequest) -> Result<Vec<Step>> {
        let name = request.name();
        let place = self.find(&name).ok();
        let earlier = place.map(|place| &self.running[place].version.spec);
        let mut spec = request.spec(earlier.or_else(|| self.configured.iter().find(|spec| spec.name == name)))?;
        spec.watch |= self.configured.iter().any(|spec| spec.watch);

        let mut steps = self.keep_all();
        let place = match (&request.before, place) {
            (Some(other), _) => self.find(other)?,
            (None, Some(place)) => place,
            (None, None) if spec.source.is_on_by_default() => steps.len(),
            (None, None) => {
                let is_default = |plugin: &&Running| plugin.version.spec.source.is_on_by_default();
                steps.len() - self.running.iter().rev().take_while(is_default).count()
            }
        };
        steps.insert(place, Step::Load(spec));
        steps.retain(|step| !matches!(step, Step::Keep(plugin) if plugin.name() == name));
        Ok(steps)
    }
}

impl PluginAdmin {
    /// Blocks until the plugins are compiled and configured. Returns a chain for each worker.
    pub fn start(
        specs: Vec<PluginSpec>,
        workers: usize,
        registry: &Registry,
        epoch: Instant,
    ) -> Result<(Self, Vec<Chain>)> {
        let preparer = Preparer { loader: Loader::new()?, workers, epoch };
        let Change { running, entries } =
            preparer.prepare(specs.iter().cloned().map(Step::Load).collect(), &[], false)?;
        let exposition = Exposition::new()?;
        registry.register(Box::new(exposition.clone()))?;
        let admin = Self(Arc::new(Inner {
            preparer,
            exposition,
            workers: OnceLock::new(),
            changing: tokio::sync::Mutex::default(),
            list: Mutex::new(PluginList { running: Vec::new(), configured: specs }),
            changed: Notify::new(),
        }));
        admin.publish(running);
        Ok((admin, entries.into_iter().map(Chain::new).collect()))
    }

    /// Must run inside a runtime, where it starts watching files.
    pub fn attach(&self, workers: Vec<WorkerHandle<Chain>>) {
        if self.0.workers.set(workers).is_ok() {
            self.list().running.iter().for_each(|plugin| announce("loaded", plugin));
            tokio::spawn(watch::run(self.clone()));
        }
    }

    /// Answers with the chain as it is afterwards.
    pub async fn handle(&self, request: PluginRequest) -> Result<Value> {
        match request {
            PluginRequest::List => {}
            PluginRequest::Load(request) => self.change(move |list| list.plan_load(&request)).await?,
            PluginRequest::Unload { name } => {
                self.change(move |list| {
                    let mut steps = list.keep_all();
                    steps.remove(list.find(&name)?);
                    Ok(steps)
                })
                .await?;
            }
            PluginRequest::Rollback { name } => {
                self.change(move |list| {
                    let (place, mut steps) = (list.find(&name)?, list.keep_all());
                    let previous = list.running[place].previous.clone();
                    steps[place] = Step::Restore(previous.with_context(|| format!("{name} has no earlier version"))?);
                    Ok(steps)
                })
                .await?;
            }
        }
        Ok(serde_json::to_value(self.list().running.iter().map(PluginReport::of).collect::<Vec<_>>())?)
    }

    /// Makes the chain what `specs` say, or changes nothing. Plugins that are as they were run on.
    pub async fn reload(&self, specs: Vec<PluginSpec>) -> Result<()> {
        let steps = specs.iter().cloned().map(Step::Refresh).collect();
        self.change(|_| Ok(steps)).await?;
        self.list().configured = specs;
        Ok(())
    }

    /// Runs as a task of its own, so that a caller who gives up cannot leave the workers disagreeing.
    async fn change(&self, plan: impl FnOnce(&PluginList) -> Result<Vec<Step>> + Send + 'static) -> Result<()> {
        let admin = self.clone();
        let task = tokio::spawn(async move {
            let _turn = admin.0.changing.lock().await;
            let (before, inner) = (admin.list().clone(), admin.0.clone());
            let (steps, running) = (plan(&before)?, before.running.clone());
            let change = spawn_blocking(move || inner.preparer.prepare(steps, &running, true)).await??;
            let mut retired = Vec::new();
            for (worker, entries) in admin.0.workers.get().into_iter().flatten().zip(change.entries) {
                retired.push(worker.run(|core| core.change_policy(|chain| chain.rearrange(entries))).await);
            }
            announce_difference(&before.running, &change.running);
            admin.publish(change.running);
            // Unmapping a large guest takes a while.
            Ok(spawn_blocking(|| drop((retired, before))).await?)
        });
        task.await?
    }

    fn publish(&self, running: Vec<Running>) {
        self.0.exposition.show(running.iter().map(|plugin| plugin.version.shared.clone()).collect());
        self.list().running = running;
        self.0.changed.notify_one();
    }

    fn list(&self) -> MutexGuard<'_, PluginList> {
        self.0.list.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn announce_difference(before: &[Running], after: &[Running]) {
    for plugin in after {
        match before.iter().find(|old| old.name() == plugin.name()) {
            Some(old) if Arc::ptr_eq(&old.version, &plugin.version) => {}
            Some(_) => announce("swapped", plugin),
            None => announce("loaded", plugin),
        }
    }
    for old in before.iter().filter(|old| after.iter().all(|plugin| plugin.name() != old.name())) {
        announce("unloaded", old);
    }
}

fn announce(what: &str, plugin: &Running) {
    let report = PluginReport::of(plugin);
    let (source, digest, mode) = (&report.source, report.short_digest(), report.mode.name());
    info!(plugin = report.name, source, digest, mode, "{what} a plugin");
}
