//! The series that are worked out at each scrape, amqproxy's three among them.

use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use amqplug_core::Metrics;
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, Result, TextEncoder};

use super::brokers::Brokers;

pub struct AdminMetrics {
    registry: Registry,
    amqproxy_clients: IntGauge,
    amqproxy_links: IntGauge,
    upstream_links: IntGaugeVec,
    upstream_down: IntGaugeVec,
    upstream_draining: IntGaugeVec,
    group_upstreams_up: IntGaugeVec,
    reloads: IntCounterVec,
    last_reload_successful: IntGauge,
}

/// The totals of every series at one moment.
pub struct Snapshot(Vec<MetricFamily>);

impl AdminMetrics {
    pub fn register(registry: Registry) -> Result<Self> {
        fn add<C: Collector + Clone + 'static>(registry: &Registry, series: C) -> Result<C> {
            registry.register(Box::new(series.clone()))?;
            Ok(series)
        }
        let gauge = |name, help| add(&registry, IntGauge::new(name, help)?);
        let labelled = |name, help, labels: &[&str]| add(&registry, IntGaugeVec::new(Opts::new(name, help), labels)?);

        let version = env!("CARGO_PKG_VERSION");
        labelled("amqplug_build_info", "The version that is running", &["version"])?
            .with_label_values(&[version])
            .set(1);
        labelled("amqproxy_identity_info", "Version and host name", &["amqproxy_version", "amqproxy_hostname"])?
            .with_label_values(&[version, &host_name()])
            .set(1);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        gauge("amqplug_start_time_seconds", "When the process started, in Unix time")?.set(now.cast_signed());

        let reloads = Opts::new("amqplug_reloads_total", "Reloads of the configuration");
        let reloads = add(&registry, IntCounterVec::new(reloads, &["outcome"])?)?;
        for outcome in ["ok", "failed"] {
            reloads.with_label_values(&[outcome]);
        }
        let last_reload_successful =
            gauge("amqplug_last_reload_successful", "0 from a failed reload until one succeeds")?;
        last_reload_successful.set(1);
        Ok(Self {
            last_reload_successful,
            group_upstreams_up: labelled("amqplug_group_upstreams_up", "Brokers in rotation and not down", &["group"])?,
            amqproxy_clients: gauge("amqproxy_client_connections", "Client connections")?,
            amqproxy_links: gauge("amqproxy_upstream_connections", "Open connections to brokers")?,
            upstream_links: labelled("amqplug_upstream_links", "Open connections to one broker", &["upstream"])?,
            upstream_down: labelled("amqplug_upstream_down", "1 from a failure until a dial succeeds", &["upstream"])?,
            upstream_draining: labelled("amqplug_upstream_draining", "1 while out of rotation", &["upstream"])?,
            reloads,
            registry,
        })
    }

    pub fn count_reload(&self, succeeded: bool) {
        self.reloads.with_label_values(&[if succeeded { "ok" } else { "failed" }]).inc();
        self.last_reload_successful.set(succeeded.into());
    }

    pub fn render(&self, core: &Metrics, brokers: &Brokers, more: Vec<MetricFamily>) -> Result<String> {
        self.amqproxy_clients.set(core.clients.get());
        self.amqproxy_links.set(core.links.get());
        // So that an upstream which a reload removed leaves no series behind.
        [&self.upstream_links, &self.upstream_down, &self.upstream_draining].into_iter().for_each(IntGaugeVec::reset);
        for upstream in brokers.upstreams() {
            let label = [&upstream.name];
            self.upstream_links.with_label_values(&label).add(upstream.links.load(Relaxed) as i64);
            self.upstream_down.with_label_values(&label).set(upstream.down.load(Relaxed).into());
            self.upstream_draining.with_label_values(&label).set(upstream.draining.load(Relaxed).into());
        }
        self.group_upstreams_up.reset();
        for group in &brokers.settings.groups {
            let up = brokers.settings.in_rotation(&group.name).iter().filter(|it| !it.down.load(Relaxed)).count();
            self.group_upstreams_up.with_label_values(&[&group.name]).set(up as i64);
        }
        TextEncoder::new().encode_to_string(&self.registry.gather().into_iter().chain(more).collect::<Vec<_>>())
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot(self.registry.gather())
    }
}

impl Snapshot {
    /// The sum of a gauge's or counter's series, or of those with a label whose value is `label`.
    pub fn total(&self, name: &str, label: Option<&str>) -> u64 {
        let series = self.0.iter().filter(|family| family.name() == name).flat_map(|family| family.get_metric());
        let chosen = series.filter(|one| label.is_none_or(|label| one.get_label().iter().any(|l| l.value() == label)));
        chosen.map(|one| one.get_gauge().get_value() + one.get_counter().get_value()).sum::<f64>() as u64
    }
}

fn host_name() -> String {
    let name = std::fs::read_to_string("/proc/sys/kernel/hostname").ok().or_else(|| std::env::var("HOSTNAME").ok());
    name.unwrap_or_default().trim().into()
}
