//! The first phase of a change: all that is slow or can fail.

use std::sync::Arc;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::plugin::{ChainEntry, Clock, Code, Fingerprint, Loader, PluginSpec, SharedState, Slot, Subscribed, Version};

const MAX_PLUGINS: usize = 64;
/// Each compiler uses every core by itself; this only overlaps their serial parts.
const PARALLEL_LOADS: usize = 4;

/// A plugin in the chain.
#[derive(Clone)]
pub struct Running {
    pub version: Arc<Version>,
    pub previous: Option<Arc<Version>>,
    pub subscribed: Subscribed,
    pub since: Instant,
    /// Its file, as it was when last read.
    pub fingerprint: Option<Fingerprint>,
}

impl Running {
    pub fn name(&self) -> &str {
        &self.version.spec.name
    }
}

/// What a change does at one place in the chain.
pub enum Step {
    Keep(Box<Running>),
    /// A new version, even of the same file.
    Load(PluginSpec),
    /// A new version only if the file or the spec differs from what runs.
    Refresh(PluginSpec),
    Restore(Arc<Version>),
}

pub struct Change {
    pub running: Vec<Running>,
    /// For each worker.
    pub entries: Vec<Vec<ChainEntry>>,
}

pub struct Preparer {
    pub loader: Loader,
    pub workers: usize,
    pub epoch: Instant,
}

/// A plugin, with a slot for each worker unless it is running already.
type Prepared = (Running, Vec<Slot>);

impl Preparer {
    pub fn prepare(&self, steps: Vec<Step>, running: &[Running], under_traffic: bool) -> Result<Change> {
        ensure!(steps.len() <= MAX_PLUGINS, "there can be {MAX_PLUGINS} plugins at most");
        let mut change = Change { running: Vec::new(), entries: (0..self.workers).map(|_| Vec::new()).collect() };
        for batch in steps.chunks(PARALLEL_LOADS) {
            let outcomes: Vec<Result<Prepared>> = thread::scope(|scope| {
                let begin = |step| {
                    thread::Builder::new().spawn_scoped(scope, move || self.prepare_step(step, running, under_traffic))
                };
                let threads: Vec<_> = batch.iter().map(begin).collect();
                threads
                    .into_iter()
                    .map(|thread| thread?.join().map_err(|_| anyhow!("loading a plugin failed"))?)
                    .collect()
            });
            for outcome in outcomes {
                let (plugin, slots) = outcome?;
                let mut slots = slots.into_iter().map(Box::new);
                for entries in &mut change.entries {
                    entries.push(slots.next().map_or_else(|| ChainEntry::Kept(plugin.name().into()), ChainEntry::New));
                }
                change.running.push(plugin);
            }
        }
        for (place, plugin) in change.running.iter().enumerate() {
            let collides = |other: &&Running| other.name().replace('-', "_") == plugin.name().replace('-', "_");
            if let Some(other) = change.running[..place].iter().find(collides) {
                bail!("the plugins {} and {} would have the same names for their metrics", other.name(), plugin.name());
            }
        }
        Ok(change)
    }

    fn prepare_step(&self, step: &Step, running: &[Running], under_traffic: bool) -> Result<Prepared> {
        let spec = match step {
            Step::Keep(plugin) => return Ok(((**plugin).clone(), Vec::new())),
            Step::Load(spec) | Step::Refresh(spec) => spec,
            Step::Restore(version) => &version.spec,
        };
        let old = running.iter().find(|plugin| plugin.name() == spec.name);
        // Taken first, so that a write during the load counts as a further change.
        let fingerprint = Fingerprint::of(&spec.source);
        let code = match step {
            Step::Restore(version) => Ok(version.code.clone()),
            _ => self.loader.load(&spec.source, &compiled(running), under_traffic),
        };
        let prepared = code.and_then(|code| match (step, old) {
            (Step::Refresh(_), Some(old)) if old.version.spec == *spec && old.version.code.digest == code.digest => {
                Ok((Running { fingerprint, ..old.clone() }, Vec::new()))
            }
            _ => self.start(spec, code, old, fingerprint),
        });
        prepared.with_context(|| format!("plugin {}", spec.name))
    }

    fn start(
        &self,
        spec: &PluginSpec,
        code: Arc<Code>,
        old: Option<&Running>,
        fingerprint: Option<Fingerprint>,
    ) -> Result<Prepared> {
        let previous = old.map(|old| old.version.clone());
        let shared = match &previous {
            Some(version) => version.shared.clone(),
            None => SharedState::new(&spec.name, self.workers, Clock::Running(self.epoch)),
        };
        let version = Version::new(spec.clone(), code, shared);
        let slots = (0..self.workers).map(|worker| Slot::start(&version, worker)).collect::<Result<Vec<_>>>()?;
        let subscribed = slots.first().context("there is no worker")?.subscribed.clone();
        Ok((Running { version, previous, subscribed, since: Instant::now(), fingerprint }, slots))
    }
}

fn compiled(running: &[Running]) -> Vec<Arc<Code>> {
    let versions = running.iter().flat_map(|plugin| [&plugin.version].into_iter().chain(&plugin.previous));
    versions.map(|version| version.code.clone()).collect()
}
