//! The `metrics` import.

use std::collections::HashMap;

use super::Host;
use crate::plugin::bindings::metrics::{self, Label};
use crate::plugin::shared::lock;

const MAX_SERIES: usize = 1000;
const MAX_LABELS: usize = 8;
const MAX_NAME_LEN: usize = 100;
const MAX_VALUE_LEN: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reading {
    Counter(f64),
    Gauge(f64),
}

#[derive(Clone)]
struct Sample {
    value: f64,
    /// The latest version of the plugin that wrote it.
    serial: u64,
}

#[derive(Clone)]
pub struct Family {
    is_counter: bool,
    label_names: Vec<String>,
    serial: u64,
    samples: HashMap<Vec<String>, Sample>,
}

impl Family {
    pub fn readings(&self) -> impl Iterator<Item = (impl Iterator<Item = (&str, &str)>, Reading)> {
        self.samples.iter().map(|(values, sample)| {
            let labels = self.label_names.iter().zip(values).map(|(name, value)| (name.as_str(), value.as_str()));
            (labels, if self.is_counter { Reading::Counter(sample.value) } else { Reading::Gauge(sample.value) })
        })
    }
}

/// A plugin's own series. They outlive a swap, but give way to what a later version needs.
#[derive(Default)]
pub struct Series {
    families: HashMap<String, Family>,
    count: usize,
    /// No series of a version before this one is left.
    purged_before: u64,
    pub dropped: u64,
}

impl Series {
    pub fn snapshot(&self) -> HashMap<String, Family> {
        self.families.clone()
    }

    /// Each metric, summed over its labels.
    pub fn totals(&self) -> HashMap<String, f64> {
        let total = |family: &Family| family.samples.values().map(|sample| sample.value).sum();
        self.families.iter().map(|(name, family)| (name.clone(), total(family))).collect()
    }

    fn record(
        &mut self,
        serial: u64,
        name: &str,
        mut labels: Vec<Label>,
        reading: Reading,
    ) -> Result<(), &'static str> {
        if labels.len() > MAX_LABELS || labels.iter().any(|label| label.value.len() > MAX_VALUE_LEN) {
            return Err("a series may have 8 labels, with values of 255 bytes");
        }
        if !is_name(name) || labels.iter().any(|label| !is_name(&label.name) || label.name.starts_with("__")) {
            return Err("names must match [a-z_][a-z0-9_]*");
        }
        labels.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        if labels.windows(2).any(|pair| pair[0].name == pair[1].name) {
            return Err("a label is given twice");
        }
        let (label_names, values): (Vec<_>, Vec<_>) = labels.into_iter().map(|label| (label.name, label.value)).unzip();
        let (is_counter, value) = match reading {
            Reading::Counter(value) => (true, value),
            Reading::Gauge(value) => (false, value),
        };
        if let Some(family) = self.families.get_mut(name) {
            if family.is_counter == is_counter && family.label_names == label_names {
                family.serial = family.serial.max(serial);
                if let Some(sample) = family.samples.get_mut(&values) {
                    sample.value = if is_counter { sample.value + value } else { value };
                    sample.serial = sample.serial.max(serial);
                    return Ok(());
                }
            } else if family.serial < serial {
                self.count -= family.samples.len();
                self.families.remove(name);
            } else {
                return Err("the name is in use with another kind or other labels");
            }
        }
        self.make_room(serial)?;
        let family = Family { is_counter, label_names, serial, samples: HashMap::new() };
        self.families.entry(name.into()).or_insert(family).samples.insert(values, Sample { value, serial });
        self.count += 1;
        Ok(())
    }

    fn make_room(&mut self, serial: u64) -> Result<(), &'static str> {
        if self.count >= MAX_SERIES && self.purged_before < serial {
            self.purged_before = serial;
            self.families.retain(|_, family| {
                family.samples.retain(|_, sample| sample.serial >= serial);
                !family.samples.is_empty()
            });
            self.count = self.families.values().map(|family| family.samples.len()).sum();
        }
        if self.count < MAX_SERIES { Ok(()) } else { Err("the plugin has reached its cap of 1000 series") }
    }
}

fn is_name(name: &str) -> bool {
    (1..=MAX_NAME_LEN).contains(&name.len())
        && !name.starts_with(|letter: char| letter.is_ascii_digit())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
}

impl Host {
    fn record(&self, name: &str, labels: Vec<Label>, reading: Reading) {
        let shared = &self.version.shared;
        let mut series = lock(&shared.series);
        let Err(reason) = series.record(self.version.serial, name, labels, reading) else { return };
        series.dropped += 1;
        let worth_a_line = series.dropped.is_power_of_two();
        drop(series);
        if worth_a_line {
            let name = &name[..name.floor_char_boundary(MAX_NAME_LEN)];
            shared.log.notice(&format!("dropped an update of the metric {name}: {reason}"));
        }
    }
}

impl metrics::Host for Host {
    fn count(&mut self, name: String, labels: Vec<Label>, by: u64) {
        self.record(&name, labels, Reading::Counter(by as f64));
    }

    fn gauge(&mut self, name: String, labels: Vec<Label>, value: f64) {
        self.record(&name, labels, Reading::Gauge(value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE: Reading = Reading::Counter(1.0);

    fn label(name: &str, value: impl ToString) -> Label {
        Label { name: name.into(), value: value.to_string() }
    }

    #[test]
    fn the_order_of_labels_does_not_matter() {
        let mut series = Series::default();
        series.record(0, "n", vec![label("a", 1), label("b", 2)], ONE).unwrap();
        series.record(0, "n", vec![label("b", 2), label("a", 1)], ONE).unwrap();
        let readings: Vec<_> = series.families["n"].readings().map(|(_, reading)| reading).collect();
        assert_eq!(readings, [Reading::Counter(2.0)]);
    }

    #[test]
    fn only_a_later_version_may_redefine_a_name() {
        let mut series = Series::default();
        series.record(0, "n", vec![], ONE).unwrap();
        assert!(series.record(0, "n", vec![], Reading::Gauge(1.0)).is_err());
        assert!(series.record(0, "n", vec![label("a", 1)], ONE).is_err());
        series.record(1, "n", vec![label("a", 1)], ONE).unwrap();
        assert!(series.record(0, "n", vec![], ONE).is_err());
        assert_eq!(series.count, 1);
    }

    #[test]
    fn a_flood_does_not_cost_the_next_version_its_series() {
        let mut series = Series::default();
        let kept = (0..2000).filter(|n| series.record(0, "flood", vec![label("n", n)], ONE).is_ok()).count();
        assert_eq!(kept, MAX_SERIES);
        series.record(1, "fresh", vec![], ONE).unwrap();
        assert_eq!(series.count, 1);
    }
}
