//! The `metrics` import.

use std::collections::HashMap;

use super::Host;
use crate::families::Reading;
use crate::plugin::bindings::metrics::{self, Label};
use crate::plugin::shared::lock;

const MAX_SERIES: usize = 1000;
const MAX_LABELS: usize = 8;
const MAX_NAME_LEN: usize = 100;
const MAX_VALUE_LEN: usize = 255;

const MAX_BUCKETS: usize = 32;

#[derive(Clone, PartialEq)]
enum Kind {
    Counter,
    Gauge,
    Histogram(Vec<f64>),
}

#[derive(Clone)]
struct Sample {
    value: f64,
    buckets: Vec<u64>,
    /// The latest version of the plugin that wrote it.
    serial: u64,
}

#[derive(Clone)]
pub struct Family {
    kind: Kind,
    label_names: Vec<String>,
    serial: u64,
    samples: HashMap<Vec<String>, Sample>,
}

impl Sample {
    fn add(&mut self, kind: &Kind, value: f64) {
        self.value = if *kind == Kind::Gauge { value } else { self.value + value };
        if let Kind::Histogram(bounds) = kind {
            self.buckets.resize(bounds.len() + 1, 0);
            self.buckets[bounds.partition_point(|&bound| bound < value)] += 1;
        }
    }
}

impl Family {
    pub fn readings(&self) -> impl Iterator<Item = (impl Iterator<Item = (&str, &str)>, Reading<'_>)> {
        self.samples.iter().map(|(values, sample)| {
            let labels = self.label_names.iter().zip(values).map(|(name, value)| (name.as_str(), value.as_str()));
            (
                labels,
                match &self.kind {
                    Kind::Counter => Reading::Counter(sample.value),
                    Kind::Gauge => Reading::Gauge(sample.value),
                    Kind::Histogram(bounds) => Reading::Histogram(sample.value, bounds, &sample.buckets),
                },
            )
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

    /// Each metric, summed over its labels. A histogram gives its `_sum` and its `_count`.
    pub fn totals(&self) -> HashMap<String, f64> {
        let totals = self.families.iter().flat_map(|(name, family)| {
            let sum = family.samples.values().map(|sample| sample.value).sum();
            let count = family.samples.values().flat_map(|sample| &sample.buckets).sum::<u64>() as f64;
            match family.kind {
                Kind::Histogram(_) => vec![(format!("{name}_sum"), sum), (format!("{name}_count"), count)],
                _ => vec![(name.clone(), sum)],
            }
        });
        totals.collect()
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
        let (kind, value) = match reading {
            Reading::Counter(value) => (Kind::Counter, value),
            Reading::Gauge(value) => (Kind::Gauge, value),
            Reading::Histogram(value, bounds, _) => {
                let is_finite = bounds.iter().chain([&value]).all(|number| number.is_finite());
                if !is_finite
                    || bounds.len() > MAX_BUCKETS
                    || !bounds.is_sorted_by(|a, b| a < b)
                    || label_names.iter().any(|it| it == "le")
                {
                    return Err("a histogram takes finite numbers, up to 32 rising bounds, and no label le");
                }
                (Kind::Histogram(bounds.into()), value)
            }
        };
        if let Some(family) = self.families.get_mut(name) {
            if family.kind == kind && family.label_names == label_names {
                family.serial = family.serial.max(serial);
                if let Some(sample) = family.samples.get_mut(&values) {
                    sample.add(&kind, value);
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
        if self.collides(name, &kind) {
            return Err("a histogram's series would have the same name");
        }
        self.make_room(serial)?;
        let mut sample = Sample { value: 0.0, buckets: Vec::new(), serial };
        sample.add(&kind, value);
        let family = Family { kind, label_names, serial, samples: HashMap::new() };
        self.families.entry(name.into()).or_insert(family).samples.insert(values, sample);
        self.count += 1;
        Ok(())
    }

    fn collides(&self, name: &str, kind: &Kind) -> bool {
        let is_histogram = |name: &str| self.families.get(name).is_some_and(|it| matches!(it.kind, Kind::Histogram(_)));
        ["_bucket", "_sum", "_count"].iter().any(|suffix| {
            name.strip_suffix(suffix).is_some_and(is_histogram)
                || (matches!(kind, Kind::Histogram(_)) && self.families.contains_key(&format!("{name}{suffix}")))
        })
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
    fn record(&self, name: &str, mut labels: Vec<Label>, reading: Reading) {
        labels.iter_mut().for_each(|label| self.version.settings.mask.hide_in(&mut label.value));
        let shared = &self.version.shared;
        let mut series = lock(&shared.series);
        let Err(reason) = series.record(self.version.serial, name, labels, reading) else { return };
        series.dropped += 1;
        let worth_a_line = series.dropped.is_power_of_two();
        drop(series);
        if worth_a_line {
            let name = &name[..name.floor_char_boundary(MAX_NAME_LEN)];
            self.version.log.notice(&format!("dropped an update of the metric {name}: {reason}"));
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

    fn observe(&mut self, name: String, labels: Vec<Label>, bounds: Vec<f64>, value: f64) {
        self.record(&name, labels, Reading::Histogram(value, &bounds, &[]));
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
    fn a_histogram_counts_up_to_each_bound_and_owns_its_names() {
        let mut series = Series::default();
        for value in [0.5, 1.0, 1.5, 9.0] {
            series.record(0, "h", vec![], Reading::Histogram(value, &[1.0, 2.0], &[])).unwrap();
        }
        assert_eq!(
            series.families["h"].readings().next().unwrap().1,
            Reading::Histogram(12.0, &[1.0, 2.0], &[2, 1, 1])
        );
        assert!(series.record(0, "h_count", vec![], ONE).is_err());
        assert!(series.record(0, "g", vec![], Reading::Histogram(1.0, &[2.0, 1.0], &[])).is_err());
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
