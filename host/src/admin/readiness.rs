//! Whether a new client could be served.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;
use tokio::task::JoinSet;

use super::brokers::Brokers;

/// However often the question comes, a broker is asked at most once in this time.
const PROBE_TTL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Readiness {
    /// Locked during a probe, so that callers share one.
    last_probe: Mutex<Option<(Instant, bool)>>,
}

impl Readiness {
    pub async fn reaches_any(&self, brokers: &Brokers) -> bool {
        let in_rotation = || brokers.upstreams().filter(|upstream| !upstream.draining.load(Relaxed));
        if in_rotation().next().is_none() {
            return false;
        }
        if in_rotation().any(|upstream| upstream.links.load(Relaxed) > 0 && !upstream.down.load(Relaxed)) {
            return true;
        }
        let mut last_probe = self.last_probe.lock().await;
        if let Some((_, verdict)) = last_probe.filter(|(at, _)| at.elapsed() < PROBE_TTL) {
            return verdict;
        }
        let mut probes = JoinSet::new();
        for upstream in in_rotation().cloned() {
            let dialer = brokers.dialer.clone();
            probes.spawn_local(async move {
                let outcome = dialer.probe(&upstream).await;
                outcome.inspect_err(|error| tracing::debug!(upstream = upstream.name, %error, "a probe failed")).is_ok()
            });
        }
        let first_answer = async {
            while let Some(probe) = probes.join_next().await {
                if probe.unwrap_or(false) {
                    return true;
                }
            }
            false
        };
        let verdict = tokio::time::timeout(brokers.settings.pool.connect_timeout, first_answer).await.unwrap_or(false);
        *last_probe = Some((Instant::now(), verdict));
        verdict
    }
}
