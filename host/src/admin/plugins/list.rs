//! The chain as it runs, beside the one that the configuration asks for, and the steps from one to the next.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::prepare::{Running, Step};
use super::protocol::LoadRequest;
use crate::plugin::{PluginSpec, Settings, current_digest};

#[derive(Clone, Default)]
pub struct PluginList {
    pub running: Vec<Running>,
    pub configured: Vec<PluginSpec>,
    /// The plugins that a command has made differ from the configuration. A reload leaves them alone.
    pub by_hand: BTreeSet<String>,
}

impl PluginList {
    pub fn find(&self, name: &str) -> Result<usize> {
        self.running.iter().position(|plugin| plugin.name() == name).with_context(|| {
            let names: Vec<_> = self.running.iter().map(Running::name).collect();
            format!(
                "no plugin is named {name:?}; loaded: {}",
                if names.is_empty() { "none".into() } else { names.join(", ") }
            )
        })
    }

    pub fn in_file(&self, name: &str) -> Option<&PluginSpec> {
        self.configured.iter().find(|spec| spec.name == name)
    }

    /// The configured plugins that a command has unloaded.
    pub fn unloaded(&self) -> Vec<&str> {
        self.configured.iter().map(|spec| &*spec.name).filter(|name| self.find(name).is_err()).collect()
    }

    fn keep_all(&self) -> Vec<Step> {
        self.running.iter().map(|plugin| Step::Keep(Box::new(plugin.clone()))).collect()
    }

    pub fn plan_load(&mut self, request: &LoadRequest) -> Result<Vec<Step>> {
        let name = request.name();
        let place = self.find(&name).ok();
        let earlier = place.map(|place| &self.running[place].version.spec);
        let mut spec = request.spec(earlier.or_else(|| self.in_file(&name)))?;
        // A pin in the configuration holds for its file, whatever has run in between.
        let pinned = self.in_file(&name).filter(|configured| configured.source.is_same_file(&spec.source));
        spec.sha256 = spec.sha256.or_else(|| pinned?.sha256.clone());
        spec.watch |= self.configured.iter().any(|spec| spec.watch);

        let mut steps = self.keep_all();
        let place = match (&request.before, place, spec.instead_of.as_deref().and_then(|other| self.find(other).ok())) {
            (Some(other), ..) => self.find(other)?,
            (None, Some(place), _) | (None, None, Some(place)) => place,
            _ if spec.source.is_on_by_default() => steps.len(),
            _ => {
                let is_default = |plugin: &&Running| plugin.version.spec.source.is_on_by_default();
                steps.len() - self.running.iter().rev().take_while(is_default).count()
            }
        };
        steps.insert(place, Step::Load(spec));
        steps.retain(|step| !matches!(step, Step::Keep(plugin) if plugin.name() == name));
        self.by_hand.insert(name);
        Ok(steps)
    }

    pub fn plan_unload(&self, name: &str) -> Result<Vec<Step>> {
        let mut steps = self.keep_all();
        steps.remove(self.find(name)?);
        Ok(steps)
    }

    pub fn plan_rollback(&mut self, name: &str) -> Result<Vec<Step>> {
        let (place, mut steps) = (self.find(name)?, self.keep_all());
        let previous = self.running[place].previous.clone();
        steps[place] = Step::Restore(previous.with_context(|| format!("{name} has no earlier version"))?);
        self.by_hand.insert(name.into());
        Ok(steps)
    }

    pub fn plan_refresh(&self, name: &str) -> Vec<Step> {
        let mut steps = self.keep_all();
        if let Ok(place) = self.find(name) {
            steps[place] = Step::Refresh(self.running[place].version.spec.clone());
        }
        steps
    }

    /// It reads files.
    pub fn plan_reload(&mut self, specs: Vec<PluginSpec>, reset: bool) -> Vec<Step> {
        let places = self.places();
        self.configured = specs;
        if reset {
            self.by_hand.clear();
        }
        self.forget_what_is_as_configured();
        let kept = self.running.iter().zip(places).filter(|(plugin, _)| self.by_hand.contains(plugin.name()));
        merge(
            self.configured.iter().cloned().map(Step::Refresh).collect(),
            kept.map(|(plugin, place)| (Step::Keep(Box::new(plugin.clone())), place)).collect(),
        )
    }

    /// Where each running plugin stands.
    pub fn places(&self) -> Vec<Place> {
        let running: Vec<_> = self.running.iter().map(Running::name).collect();
        let configured: Vec<_> = self.configured.iter().map(|spec| &*spec.name).collect();
        running.iter().map(|name| Place::of(name, &running, &configured)).collect()
    }

    /// It reads files.
    pub fn forget_what_is_as_configured(&mut self) {
        let differs = |(plugin, place): &(&Running, Place)| {
            let (spec, digest) = (&plugin.version.spec, &plugin.version.code.digest);
            let is_same = |wanted: &PluginSpec| {
                let mut wanted = wanted.clone();
                // A pin that the code meets is no difference.
                let (current, pin) = (current_digest(&wanted), spec.sha256.clone());
                (wanted.watch, wanted.sha256) = (spec.watch, pin);
                wanted == *spec
                    && current.as_ref() == Some(digest)
                    && Settings::of(&wanted).is_ok_and(|settings| settings == plugin.version.settings)
            };
            self.by_hand.contains(plugin.name())
                && !(place.is_as_configured && self.in_file(&spec.name).is_some_and(is_same))
        };
        self.by_hand =
            self.running.iter().zip(self.places()).filter(differs).map(|(plugin, _)| plugin.name().into()).collect();
    }
}

/// A plugin's place in the chain, in terms that hold when the configuration changes.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Place {
    is_as_configured: bool,
    /// The plugins after it, in order.
    before: Vec<String>,
}

impl Place {
    fn of(name: &str, running: &[&str], configured: &[&str]) -> Self {
        let ahead = |chain: &[&str]| -> BTreeSet<String> {
            let is_in_both = |other: &&&str| running.contains(other) && configured.contains(other);
            chain.iter().take_while(|other| **other != name).filter(is_in_both).map(|other| other.to_string()).collect()
        };
        Self {
            is_as_configured: configured.contains(&name) && ahead(running) == ahead(configured),
            before: running.iter().skip_while(|other| **other != name).skip(1).map(|other| other.to_string()).collect(),
        }
    }
}

/// Puts the plugins that were loaded by hand, given in their order, among the configured ones.
pub fn merge(mut steps: Vec<Step>, by_hand: Vec<(Step, Place)>) -> Vec<Step> {
    for (step, place) in by_hand.into_iter().rev() {
        let find = |steps: &[Step], name: &str| steps.iter().position(|step| step.spec().name == name);
        let own = find(&steps, &step.spec().name).inspect(|&index| drop(steps.remove(index)));
        let index =
            own.filter(|_| place.is_as_configured).or_else(|| place.before.iter().find_map(|next| find(&steps, next)));
        steps.insert(index.unwrap_or(steps.len()), step);
    }
    steps
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plugin::Source;

    /// Each letter is a plugin.
    fn reloaded(running: &str, by_hand: &str, old_file: &str, new_file: &str) -> String {
        let names = |text: &'_ str| text.chars().map(String::from).collect::<Vec<_>>();
        let step = |name: &String| Step::Load(PluginSpec::new(name, Source::File("f".into())).unwrap());
        let (running, old_file) = (names(running), names(old_file));
        let [running, old_file] = [&running, &old_file].map(|all| all.iter().map(String::as_str).collect::<Vec<_>>());
        let by_hand = names(by_hand).iter().map(|name| (step(name), Place::of(name, &running, &old_file))).collect();
        merge(names(new_file).iter().map(step).collect(), by_hand).iter().map(|step| &*step.spec().name).collect()
    }

    #[test]
    fn what_was_added_or_moved_stays_ahead_of_its_successor() {
        assert_eq!(reloaded("axyd", "xy", "ad", "abd"), "abxyd");
        assert_eq!(reloaded("xab", "x", "ab", "b"), "xb");
        assert_eq!(reloaded("xa", "x", "a", "b"), "bx");
        assert_eq!(reloaded("bad", "b", "abd", "abcd"), "bacd");
    }

    #[test]
    fn what_was_swapped_in_place_follows_the_file() {
        assert_eq!(reloaded("abd", "b", "abd", "abcd"), "abcd");
        assert_eq!(reloaded("abd", "b", "abd", "ad"), "abd");
    }
}
