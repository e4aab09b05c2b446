//! Loads plugins and swaps them on the running workers.
//!
//! Every change has two phases. The new versions are compiled and started off the data path, where
//! any failure ends the change; only then does each worker switch, between two of its events.

mod handover;
mod list;
mod prepare;
mod protocol;
mod watch;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use amqplug_core::history::{Event, Kind};
use anyhow::Result;
use prometheus::Registry;
use serde_json::Value;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use crate::logging::history;
use crate::net::WorkerHandle;
use crate::plugin::order::{self, Outline};
use crate::plugin::{Chain, Clock, Exposition, Loader, Mode, PluginSpec, SharedState};
pub use handover::{Handover, Predecessor};
use list::PluginList;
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

impl PluginAdmin {
    /// Blocks until the plugins are compiled and configured. Returns a chain for each worker.
    pub fn start(
        specs: Vec<PluginSpec>,
        workers: usize,
        registry: &Registry,
        epoch: Instant,
        predecessor: Option<(Predecessor, Handover)>,
    ) -> Result<(Self, Vec<Chain>)> {
        let (predecessor, handover) = predecessor.unzip();
        let Handover { stores, by_hand } = handover.unwrap_or_default();
        let by_hand = by_hand.into_iter().map(|plugin| plugin.into_step()).collect::<Result<Vec<_>>>()?;
        let names = by_hand.iter().map(|(step, _)| step.spec().name.clone()).collect();
        let steps = list::merge(specs.iter().cloned().map(Step::Load).collect(), by_hand);
        let inherited: Vec<_> = stores
            .into_iter()
            .map(|(name, snapshot)| {
                let shared = SharedState::new(&name, workers, Clock::Running(epoch));
                shared.inherit(snapshot, false);
                shared
            })
            .collect();

        let preparer = Preparer { loader: Loader::new()?, workers, epoch };
        let Change { running, entries } = preparer.prepare(steps, &[], &inherited, false)?;
        if let Some(predecessor) = predecessor {
            let heirs = inherited.iter().map(|shared| (shared.name().into(), Arc::downgrade(shared))).collect();
            std::thread::Builder::new().name("handover".into()).spawn(move || predecessor.outlive(heirs))?;
        }
        let mut list = PluginList { running, configured: specs, by_hand: names };
        list.forget_what_is_as_configured();

        let exposition = Exposition::new()?;
        registry.register(Box::new(exposition.clone()))?;
        let admin = Self(Arc::new(Inner {
            preparer,
            exposition,
            workers: OnceLock::new(),
            changing: tokio::sync::Mutex::default(),
            list: Mutex::default(),
            changed: Notify::new(),
        }));
        admin.publish(list);
        Ok((admin, entries.into_iter().map(Chain::new).collect()))
    }

    /// Where the order of the chain lets one plugin defeat another.
    pub fn warnings(&self) -> Vec<String> {
        let list = self.list();
        let enforced = list.running.iter().filter(|plugin| plugin.version.spec.mode == Mode::Enforce);
        order::warnings(&enforced.map(|plugin| Outline::of(&plugin.version, &plugin.subscribed)).collect::<Vec<_>>())
    }

    /// Must run inside a runtime, where it starts watching files.
    pub fn attach(&self, workers: Vec<WorkerHandle<Chain>>) {
        if self.0.workers.set(workers).is_ok() {
            self.list().running.iter().for_each(|plugin| announce("loaded", plugin));
            self.warn_of_differences();
            tokio::spawn(watch::run(self.clone()));
        }
    }

    /// Answers with the chain as it is afterwards.
    pub async fn handle(&self, request: PluginRequest) -> Result<Value> {
        match request {
            PluginRequest::List => {}
            PluginRequest::ListUnloaded => return Ok(self.list().unloaded().into()),
            PluginRequest::Load(request) => self.change(move |list| list.plan_load(&request)).await?,
            PluginRequest::Unload { name } => self.change(move |list| list.plan_unload(&name)).await?,
            PluginRequest::Rollback { name } => self.change(move |list| list.plan_rollback(&name)).await?,
        }
        Ok(serde_json::to_value(self.reports())?)
    }

    pub fn reports(&self) -> Vec<PluginReport> {
        let list = self.list().clone();
        list.running.iter().map(|plugin| PluginReport::of(plugin, &list)).collect()
    }

    /// Some plugin can keep a client connected when its link goes.
    pub fn can_recover(&self) -> bool {
        self.list().running.iter().any(|plugin| plugin.subscribed.links && plugin.version.spec.mode == Mode::Enforce)
    }

    pub fn enforces(&self, bundled: &str) -> bool {
        let is_it =
            |spec: &PluginSpec| spec.mode == Mode::Enforce && spec.source.to_string() == format!("bundled:{bundled}");
        self.list().running.iter().any(|plugin| is_it(&plugin.version.spec))
    }

    /// Makes the chain what `specs` say, or changes nothing. Plugins that are as they were run on, and
    /// so, unless `reset`, do those that were loaded by hand, whose names it returns.
    pub async fn reload(&self, specs: Vec<PluginSpec>, reset: bool) -> Result<Vec<String>> {
        self.change(move |list| Ok(list.plan_reload(specs, reset))).await?;
        self.warn_of_differences();
        Ok(self.list().by_hand.iter().cloned().collect())
    }

    pub async fn handover(&self) -> Result<Handover> {
        let list = self.list().clone();
        Ok(spawn_blocking(move || Handover::of(&list)).await?)
    }

    /// Runs as a task of its own, so that a caller who gives up cannot leave the workers disagreeing.
    async fn change(&self, plan: impl FnOnce(&mut PluginList) -> Result<Vec<Step>> + Send + 'static) -> Result<()> {
        let admin = self.clone();
        let task = tokio::spawn(async move {
            let _turn = admin.0.changing.lock().await;
            let (before, inner) = (admin.list().clone(), admin.0.clone());
            let mut after = before.clone();
            let prepare = move || {
                let Change { running, entries } =
                    inner.preparer.prepare(plan(&mut after)?, &after.running, &[], true)?;
                after.running = running;
                after.forget_what_is_as_configured();
                anyhow::Ok((after, entries))
            };
            let (after, entries) = spawn_blocking(prepare).await??;

            let mut retired = Vec::new();
            for (worker, entries) in admin.0.workers.get().into_iter().flatten().zip(entries) {
                retired.push(worker.run(|core| core.change_policy(|chain| chain.rearrange(entries))).await);
            }
            announce_difference(&before.running, &after.running);
            admin.publish(after);
            // Unmapping a large guest takes a while.
            Ok(spawn_blocking(|| drop((retired, before))).await?)
        });
        task.await?
    }

    fn publish(&self, list: PluginList) {
        self.0.exposition.show(list.running.iter().map(|plugin| plugin.version.shared.clone()).collect());
        *self.list() = list;
        self.0.changed.notify_one();
    }

    fn warn_of_differences(&self) {
        for plugin in &self.list().by_hand {
            warn!(plugin, "it stays as it was loaded by hand, which is not as the configuration has it");
        }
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
    let (spec, digest) = (&plugin.version.spec, protocol::short(&plugin.version.code.digest));
    info!(plugin = spec.name, source = spec.source.to_string(), digest, mode = spec.mode.name(), "{what} a plugin");
    let reason = format!("{what}: {} ({digest}), mode {}", spec.source, spec.mode.name());
    history::record(Event::new(Kind::Plugin, &reason).of_plugin(&spec.name));
}
