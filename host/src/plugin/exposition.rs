//! The plugins' part of `/metrics`, gathered at each scrape.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use prometheus::core::{Collector, Desc};
use prometheus::proto::MetricFamily;

use super::shared::{SharedState, lock};
use super::spec::Mode;
use super::stats::{Action, Cause, Event, Stats, Verdict};
use crate::families::{Families, Reading};

type Kind = (&'static str, &'static str);

const CALLS: Kind = ("amqplug_plugins_calls_total", "Calls into a plugin");
const SECONDS: Kind = ("amqplug_plugins_call_seconds_total", "Time spent in a plugin; quick calls are sampled");
const VERDICTS: Kind = ("amqplug_plugins_verdicts_total", "Verdicts that a plugin gave");
const ACTIONS: Kind = ("amqplug_plugins_actions_total", "Actions that a plugin asked for");
const FAULTS: Kind = ("amqplug_plugins_faults_total", "Calls into a plugin that failed");
const SKIPPED: Kind = ("amqplug_plugins_skipped_total", "Events left to on_error because a plugin keeps failing");
const DROPPED: Kind =
    ("amqplug_plugins_dropped_updates_total", "A plugin's metric updates that broke a rule or its cap");
const STORE: Kind = ("amqplug_plugins_store_bytes", "The size of a plugin's store");

#[derive(Clone)]
pub struct Exposition {
    plugins: Arc<Mutex<Vec<Arc<SharedState>>>>,
    description: Desc,
}

impl Exposition {
    pub fn new() -> prometheus::Result<Self> {
        let description = Desc::new(CALLS.0.into(), CALLS.1.into(), Vec::new(), HashMap::new())?;
        Ok(Self { plugins: Arc::default(), description })
    }

    pub fn show(&self, plugins: Vec<Arc<SharedState>>) {
        *lock(&self.plugins) = plugins;
    }
}

impl Collector for Exposition {
    fn desc(&self) -> Vec<&Desc> {
        vec![&self.description]
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let mut families = Families::default();
        let plugins = lock(&self.plugins).clone();
        for shared in &plugins {
            add_counts(&mut families, shared);
            add_series(&mut families, shared);
        }
        families.finish()
    }
}

fn add_counts(families: &mut Families, shared: &SharedState) {
    let total = |count: &dyn Fn(&Stats) -> u64| shared.stats.iter().map(|stats| count(stats)).sum::<u64>() as f64;
    let plugin = ("plugin", shared.name.as_str());
    let mut count = |(name, help): Kind, labels: &[(&str, &str)], value: f64, show_zero: bool| {
        if show_zero || value > 0.0 {
            families.add(name, help, labels.iter().copied(), Reading::Counter(value));
        }
    };
    for (index, event) in Event::NAMES.iter().enumerate() {
        count(CALLS, &[("event", event), plugin], total(&|stats| stats.calls[index].get()), false);
    }
    for (way, mode) in [Mode::Enforce, Mode::Shadow].map(|mode| (mode as usize, mode.name())) {
        for (index, verdict) in Verdict::NAMES.iter().enumerate() {
            let given = total(&|stats| stats.verdicts[way][index].get());
            count(VERDICTS, &[("mode", mode), plugin, ("verdict", verdict)], given, false);
        }
        for (index, action) in Action::NAMES.iter().enumerate() {
            let asked = total(&|stats| stats.actions[way][index].get());
            count(ACTIONS, &[("action", action), ("mode", mode), plugin], asked, false);
        }
    }
    // An alert on a rate misses a series that starts at 1, so these start at 0.
    for (index, cause) in Cause::NAMES.iter().enumerate() {
        count(FAULTS, &[("cause", cause), plugin], total(&|stats| stats.faults[index].get()), true);
    }
    count(SECONDS, &[plugin], total(&|stats| stats.nanos.get()) / 1e9, true);
    count(SKIPPED, &[plugin], total(&|stats| stats.skipped.get()), true);
    count(DROPPED, &[plugin], lock(&shared.series).dropped as f64, true);
    families.add(STORE.0, STORE.1, [plugin].into_iter(), Reading::Gauge(shared.store_bytes() as f64));
}

fn add_series(families: &mut Families, shared: &SharedState) {
    let help = format!("Reported by the plugin {}", shared.name);
    let series = lock(&shared.series).snapshot();
    for (name, family) in series {
        let name = format!("amqplug_plugin_{}_{name}", shared.name.replace('-', "_"));
        // Plugin `a` with `b_c` and plugin `a-b` with `c` make one name. The earlier plugin keeps it.
        if !families.has(&name) {
            for (labels, reading) in family.readings() {
                families.add(&name, &help, labels, reading);
            }
        }
    }
}
