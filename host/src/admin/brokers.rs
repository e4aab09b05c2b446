//! From the configuration to the upstreams that workers dial.

use std::sync::Arc;

use amqplug_core::history::{Event, Kind};
use amqplug_core::{Group, Settings, Upstream};
use anyhow::{Context, Result, anyhow, ensure};
use rustls::pki_types::ServerName;

use super::tls;
use crate::config::upstream::UpstreamUrl;
use crate::config::{ClientTls, Config};
use crate::logging::history;
use crate::net::{Dialer, Target};

#[derive(Clone)]
pub struct Brokers {
    pub settings: Arc<Settings>,
    pub dialer: Arc<Dialer>,
}

impl Brokers {
    /// An address that `earlier` has too keeps its `Upstream`, and with that its links and its health.
    pub fn new(config: &Config, earlier: &[Target]) -> Result<Self> {
        let mut targets: Vec<Target> = Vec::new();
        let mut tls_of_target: Vec<&ClientTls> = Vec::new();
        let mut groups = Vec::new();
        for group in &config.groups {
            let needs_tls = group.tls != ClientTls::default() || group.upstreams.iter().any(|url| url.tls);
            let tls = needs_tls.then(|| tls::toward_brokers(&group.tls)).transpose();
            let tls = tls.with_context(|| format!("TLS toward the upstreams of group {}", group.name))?;
            let mut upstreams: Vec<Arc<Upstream>> = Vec::new();
            for url in &group.upstreams {
                let name = url.tls.then(|| server_name(url, &group.tls)).transpose()?;
                let same = |target: &Target| {
                    (&target.host, target.port) == (&url.host, url.port)
                        && target.tls.as_ref().map(|(_, name)| name) == name.as_ref()
                };
                let upstream = if let Some(index) = targets.iter().position(same) {
                    let agreed = !url.tls || *tls_of_target[index] == group.tls;
                    ensure!(agreed, "{} is in two groups whose TLS settings differ", url.name());
                    targets[index].upstream.clone()
                } else {
                    let kept = earlier.iter().find(|target| same(target)).map(|target| target.upstream.clone());
                    let upstream = kept.unwrap_or_else(|| Arc::new(Upstream::new(url.name(), url.is_loopback())));
                    let (host, port) = (url.host.clone(), url.port);
                    targets.push(Target { upstream: upstream.clone(), host, port, tls: tls.clone().zip(name) });
                    tls_of_target.push(&group.tls);
                    upstream
                };
                if !upstreams.iter().any(|listed| Arc::ptr_eq(listed, &upstream)) {
                    upstreams.push(upstream);
                }
            }
            groups.push(Group { name: group.name.as_str().into(), upstreams });
        }
        let settings = Settings {
            groups,
            routes: config.routes.clone(),
            auth: config.auth.clone(),
            pool: config.pool.clone(),
            limits: config.limits.clone(),
        };
        Ok(Self { settings: Arc::new(settings), dialer: Arc::new(Dialer { targets }) })
    }

    /// Each once, however many groups have it.
    pub fn upstreams(&self) -> impl Iterator<Item = &Arc<Upstream>> {
        self.dialer.targets.iter().map(|target| &target.upstream)
    }

    /// Asks them all at once for a greeting. Returns what went wrong with each.
    pub async fn probe_all(&self, upstreams: impl Iterator<Item = &Arc<Upstream>>) -> Vec<Option<String>> {
        let probe = |upstream: &Arc<Upstream>| {
            let (dialer, upstream, limit) = (self.dialer.clone(), upstream.clone(), self.settings.pool.connect_timeout);
            tokio::task::spawn_local(async move {
                let outcome = tokio::time::timeout(limit, dialer.probe(&upstream)).await;
                outcome.map_or(Some("no answer within pool.connect_timeout".into()), |it| {
                    it.err().map(|it| it.to_string())
                })
            })
        };
        let mut outcomes = Vec::new();
        for task in upstreams.map(probe).collect::<Vec<_>>() {
            outcomes.push(task.await.unwrap_or_else(|error| Some(error.to_string())));
        }
        outcomes
    }

    /// The same for a running proxy, where one that answers no longer counts as down.
    pub async fn revive(&self, upstreams: &[Arc<Upstream>]) -> Vec<Option<String>> {
        let failures = self.probe_all(upstreams.iter()).await;
        for (upstream, _) in
            upstreams.iter().zip(&failures).filter(|(it, failure)| failure.is_none() && it.note_answer())
        {
            tracing::info!(upstream = upstream.name, "the broker answers again");
            history::record(Event::new(Kind::Recovery, "the broker answers again").at_upstream(&upstream.name));
        }
        failures
    }

    pub fn has(&self, upstream: &Arc<Upstream>) -> bool {
        self.upstreams().any(|listed| Arc::ptr_eq(listed, upstream))
    }

    pub fn names(&self) -> String {
        self.upstreams().map(|upstream| &*upstream.name).collect::<Vec<_>>().join(",")
    }

    /// The upstreams at the address that an operator gave as `host:port`, a URL or a bare host.
    pub fn find(&self, wanted: &str) -> Result<Vec<Arc<Upstream>>> {
        let name = wanted.parse().map_or_else(|_| wanted.to_lowercase(), |url: UpstreamUrl| url.name());
        let matching = self.dialer.targets.iter().filter(|target| target.upstream.name == name || target.host == name);
        let found: Vec<_> = matching.map(|target| target.upstream.clone()).collect();
        let first = found.first().with_context(|| format!("no upstream is {name}; there are {}", self.names()))?;
        ensure!(found.iter().all(|other| other.name == first.name), "{name} has several upstreams; add the port");
        Ok(found)
    }
}

fn server_name(url: &UpstreamUrl, tls: &ClientTls) -> Result<ServerName<'static>> {
    let name = tls.server_name.as_ref().unwrap_or(&url.host);
    name.clone().try_into().map_err(|_| anyhow!("{name:?} cannot be the name in a certificate; set server_name"))
}
