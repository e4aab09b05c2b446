//! The first phase of a change: all that is slow or can fail.

use std::sync::Arc;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::plugin::{
    ChainEntry, Clock, Code, Fingerprint, Loader, PluginSpec, Settings, SharedState, Slot, Source, Subscribed, Version,
};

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
    /// A new version only if the file, the spec or a secret differs from what runs.
    Refresh(PluginSpec),
    Restore(Arc<Version>),
}

impl Step {
    pub fn spec(&self) -> &PluginSpec {
        match self {
            Self::Keep(plugin) => &plugin.version.spec,
            Self::Load(spec) | Self::Refresh(spec) => spec,
            Self::Restore(version) => &version.spec,
        }
    }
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
    /// A plugin that is not running takes the state of its name from `inherited`.
    pub fn prepare(
        &self,
        steps: Vec<Step>,
        running: &[Running],
        inherited: &[Arc<SharedState>],
        under_traffic: bool,
    ) -> Result<Change> {
        ensure!(steps.len() <= MAX_PLUGINS, "there can be {MAX_PLUGINS} plugins at most");
        check_names(&steps.iter().map(Step::spec).collect::<Vec<_>>())?;
        let mut change = Change { running: Vec::new(), entries: (0..self.workers).map(|_| Vec::new()).collect() };
        for batch in steps.chunks(PARALLEL_LOADS) {
            let outcomes: Vec<Result<Prepared>> = thread::scope(|scope| {
                let begin = |step| {
                    thread::Builder::new()
                        .spawn_scoped(scope, move || self.prepare_step(step, running, inherited, under_traffic))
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
        change.running.iter().for_each(|plugin| plugin.version.accept());
        Ok(change)
    }

    fn prepare_step(
        &self,
        step: &Step,
        running: &[Running],
        inherited: &[Arc<SharedState>],
        under_traffic: bool,
    ) -> Result<Prepared> {
        if let Step::Keep(plugin) = step {
            return Ok(((**plugin).clone(), Vec::new()));
        }
        let spec = step.spec();
        let old = running.iter().find(|plugin| plugin.name() == spec.name);
        let prepare = || {
            // Taken first, so that a write during the load counts as a further change.
            let fingerprint = Fingerprint::of(&spec.source);
            // What runs already needs neither its server nor the cache.
            let fetched = old.map(|old| &old.version).filter(|old| {
                matches!(spec.source, Source::Remote(_))
                    && (&old.spec.source, &old.spec.sha256) == (&spec.source, &spec.sha256)
            });
            let (settings, code) = match (step, fetched) {
                (Step::Restore(version), _) => (version.settings.clone(), version.code.clone()),
                (_, Some(old)) => (Settings::of(spec)?, old.code.clone()),
                _ => (Settings::of(spec)?, self.loader.load(spec, &compiled(running), under_traffic)?),
            };
            spec.check_grants(&code)?;
            let is_same =
                |old: &Version| old.spec == *spec && old.settings == settings && old.code.digest == code.digest;
            if let Some(old) = old.filter(|old| matches!(step, Step::Refresh(_)) && is_same(&old.version)) {
                return Ok((Running { fingerprint, ..old.clone() }, Vec::new()));
            }
            let known =
                old.map(|old| &old.version.shared).or(inherited.iter().find(|shared| shared.name() == spec.name));
            let shared = known
                .cloned()
                .unwrap_or_else(|| SharedState::new(&spec.name, self.workers, Clock::Running(self.epoch)));
            self.start(Version::new(spec.clone(), settings, code, shared), old, fingerprint)
        };
        prepare().with_context(|| format!("plugin {}", spec.name))
    }

    fn start(
        &self,
        version: Arc<Version>,
        old: Option<&Running>,
        fingerprint: Option<Fingerprint>,
    ) -> Result<Prepared> {
        let slots = (0..self.workers).map(|worker| Slot::start(&version, worker)).collect::<Result<Vec<_>>>()?;
        let subscribed = slots.first().context("there is no worker")?.subscribed.clone();
        let previous = old.map(|old| old.version.clone());
        Ok((Running { version, previous, subscribed, since: Instant::now(), fingerprint }, slots))
    }
}

fn check_names(chain: &[&PluginSpec]) -> Result<()> {
    for (place, PluginSpec { name, instead_of, .. }) in chain.iter().enumerate() {
        if let Some(other) = chain[..place].iter().find(|other| other.name.replace('-', "_") == name.replace('-', "_"))
        {
            bail!("the plugins {} and {name} would have the same names for their metrics", other.name);
        }
        if let Some(other) = instead_of {
            ensure!(other != name, "{name} cannot run instead of itself");
            let found = chain.iter().find(|spec| spec.name == *other);
            let found = found.with_context(|| {
                format!(
                    "{name} runs instead of {other:?}, which would not be in the chain; remove or unload {name} first"
                )
            })?;
            ensure!(found.instead_of.is_none(), "{name} cannot run instead of {other}, which has an instead_of itself");
        }
    }
    Ok(())
}

fn compiled(running: &[Running]) -> Vec<Arc<Code>> {
    let versions = running.iter().flat_map(|plugin| [&plugin.version].into_iter().chain(&plugin.previous));
    versions.map(|version| version.code.clone()).collect()
}
