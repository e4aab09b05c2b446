//! Prometheus series that are put together at a scrape.

use std::collections::BTreeMap;

use prometheus::proto::{Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reading<'a> {
    Counter(f64),
    Gauge(f64),
    /// The sum, the upper bounds, and how many fell in each bucket and beyond the last. A plugin's update has no counts.
    Histogram(f64, &'a [f64], &'a [u64]),
}

#[derive(Default)]
pub struct Families(BTreeMap<String, MetricFamily>);

impl Families {
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn finish(self) -> Vec<MetricFamily> {
        self.0.into_values().collect()
    }

    pub fn add<'a>(
        &mut self,
        name: &str,
        help: &str,
        labels: impl Iterator<Item = (&'a str, &'a str)>,
        reading: Reading,
    ) {
        let pairs = labels.map(|(name, value)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        });
        let mut metric = Metric::from_label(pairs.collect());
        let kind = match reading {
            Reading::Counter(value) => {
                let mut counter = Counter::default();
                counter.set_value(value);
                metric.set_counter(counter);
                MetricType::COUNTER
            }
            Reading::Gauge(value) => {
                let mut gauge = Gauge::default();
                gauge.set_value(value);
                metric.set_gauge(gauge);
                MetricType::GAUGE
            }
            Reading::Histogram(sum, bounds, counts) => {
                let buckets = bounds.iter().zip(counts).scan(0, |so_far, (&bound, count)| {
                    let mut bucket = Bucket::default();
                    *so_far += count;
                    bucket.set_upper_bound(bound);
                    bucket.set_cumulative_count(*so_far);
                    Some(bucket)
                });
                let mut histogram = Histogram::default();
                histogram.set_bucket(buckets.collect());
                histogram.set_sample_count(counts.iter().sum());
                histogram.set_sample_sum(sum);
                metric.set_histogram(histogram);
                MetricType::HISTOGRAM
            }
        };
        let family = self.0.entry(name.into()).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(name.into());
            family.set_help(help.into());
            family.set_field_type(kind);
            family
        });
        family.mut_metric().push(metric);
    }
}
