//! The running proxy, and what an operator can do to it.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use amqplug_core::history::{Event, Kind};
use amqplug_core::report::ClientReport;
use amqplug_core::{Core, Shared};
use anyhow::{Result, anyhow, ensure};
use tokio::time::timeout;
use tracing::{error, info, warn};

use super::brokers::Brokers;
use super::cutover::Cutovers;
use super::events::Followers;
use super::metrics::AdminMetrics;
use super::plugins::PluginAdmin;
use super::predecessors::Predecessors;
use super::readiness::Readiness;
use super::recent::Recent;
use super::sockets::{Bound, Listening};
use super::successors::Successors;
use super::traffic::{self, Metering};
use super::{WORKER_TIMEOUT, service};
use crate::config::{Config, Flags, redact};
use crate::logging::{self, history};
use crate::net::{WorkerConfig, WorkerHandle};
use crate::plugin::Chain;

/// Clients described in one visit to a worker, which serves no traffic meanwhile.
const CLIENT_PAGE: usize = 1000;

pub struct Proxy {
    flags: Flags,
    /// As at the start. The default control socket is named after it.
    first_port: Option<u16>,
    pub current: RefCell<Current>,
    pub workers: Vec<WorkerHandle<Chain>>,
    pub shared: Arc<Shared>,
    pub plugins: PluginAdmin,
    pub metrics: AdminMetrics,
    pub readiness: Readiness,
    /// None once it has been left to a successor.
    pub http: RefCell<Option<Bound>>,
    pub started: Instant,
    pub stopping: Cell<bool>,
    pub successors: Successors,
    pub predecessors: Predecessors,
    pub followers: Followers,
    pub metering: Metering,
    pub recent_metrics: Recent,
    pub recent_overview: Recent,
    pub cutovers: Cutovers,
    /// Held by the one rebalance that can run.
    pub rebalancing: tokio::sync::Mutex<()>,
    /// Held by the one recording that can run.
    pub recording: tokio::sync::Mutex<()>,
    reloading: tokio::sync::Mutex<()>,
}

/// The field names are part of `--json` output.
#[derive(serde::Serialize)]
pub struct Reloaded {
    needs_restart: Vec<&'static str>,
    /// The plugins that stay as they were loaded by hand.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    kept_plugins: Vec<String>,
}

/// What a reload replaces.
pub struct Current {
    pub config: Config,
    pub brokers: Brokers,
    pub listening: Listening,
}

impl Current {
    pub fn worker_config(&self) -> WorkerConfig {
        let Brokers { settings, dialer } = self.brokers.clone();
        WorkerConfig { settings, dialer, listeners: self.listening.listeners.clone() }
    }
}

impl Proxy {
    pub fn new(
        flags: Flags,
        current: Current,
        workers: Vec<WorkerHandle<Chain>>,
        shared: Arc<Shared>,
        plugins: PluginAdmin,
        metrics: AdminMetrics,
        http: Bound,
    ) -> Self {
        Self {
            flags,
            first_port: current.listening.port(),
            current: RefCell::new(current),
            workers,
            shared,
            plugins,
            metrics,
            readiness: Readiness::default(),
            http: RefCell::new(Some(http)),
            started: Instant::now(),
            stopping: Cell::new(false),
            successors: Successors::default(),
            predecessors: Predecessors::default(),
            followers: Followers::default(),
            metering: Metering::default(),
            recent_metrics: Recent::default(),
            recent_overview: Recent::default(),
            cutovers: Cutovers::default(),
            rebalancing: tokio::sync::Mutex::default(),
            recording: tokio::sync::Mutex::default(),
            reloading: tokio::sync::Mutex::default(),
        }
    }

    pub fn brokers(&self) -> Brokers {
        self.current.borrow().brokers.clone()
    }

    pub fn with_config<T>(&self, look: impl FnOnce(&Config) -> T) -> T {
        look(&self.current.borrow().config)
    }

    pub async fn render_metrics(&self) -> prometheus::Result<String> {
        let mut more = self.predecessors.families();
        if self.with_config(|config| config.traffic_metrics) {
            let rows = self.shared.traffic.rows();
            let consumers = timeout(WORKER_TIMEOUT, traffic::consumers(self, &rows)).await.unwrap_or_default();
            more.extend(traffic::families(&rows, &consumers));
        }
        self.metrics.render(&self.shared.metrics, &self.brokers(), more)
    }

    pub fn http_names(&self) -> Vec<String> {
        self.http.borrow().iter().flat_map(Bound::names).collect()
    }

    /// Reads the configuration again. After an error everything is as it was.
    pub async fn reload(&self, reset_plugins: bool) -> Result<Reloaded> {
        let _turn = self.reloading.lock().await;
        ensure!(!self.stopping.get(), "the proxy is shutting down");
        service::reloading();
        let outcome =
            self.replace_settings(reset_plugins).await.map_err(|error| anyhow!(redact(&format!("{error:#}"))));
        self.metrics.count_reload(outcome.is_ok());
        let reason = match outcome.as_ref().map(|reloaded| &reloaded.needs_restart) {
            Ok(ignored) if ignored.is_empty() => {
                info!(upstream = self.brokers().names(), "reloaded");
                "reloaded".into()
            }
            Ok(ignored) => {
                warn!(needs_restart = ignored.join(","), "reloaded, but for some settings");
                format!("reloaded; these change only with a restart: {}", ignored.join(", "))
            }
            Err(error) => {
                let reason = format!("reload failed, and the old settings stay: {error}");
                error!("{reason}");
                reason
            }
        };
        history::record(Event::new(Kind::Reload, &reason));
        if !self.stopping.get() {
            service::ready();
        }
        outcome
    }

    async fn replace_settings(&self, reset_plugins: bool) -> Result<Reloaded> {
        // A file that was found by its name must be there again.
        let flags = Flags { config: self.current.borrow().config.file.clone(), ..self.flags.clone() };
        let old = self.brokers();
        let (dialer, bound) = (old.dialer.clone(), self.current.borrow().listening.bound.clone());
        let mut next = tokio::task::spawn_blocking(move || {
            let config = Config::load(&flags)?;
            let brokers = Brokers::new(&config, &dialer.targets)?;
            let listening = Listening::new(&config, &bound, None)?;
            anyhow::Ok(Current { config, brokers, listening })
        })
        .await??;
        let plugins =
            self.plugins.reload(next.config.plugins.clone(), reset_plugins || next.config.reload_resets_plugins);
        let kept_plugins = plugins.await.map_err(|error| next.config.locate(error))?;
        ensure!(!self.stopping.get(), "the proxy is shutting down");

        let mut ignored = keep_what_needs_a_restart(&self.current.borrow().config, &mut next.config);
        if next.config.control_socket.is_none() && next.listening.port() != self.first_port {
            ignored.push("control.socket");
        }
        logging::configure(next.config.log_level, next.config.log_format);
        let removed: Vec<_> = old.upstreams().filter(|upstream| !next.brokers.has(upstream)).collect();
        self.shared.history.resize(next.config.history);
        self.current.replace(next);
        self.cutovers.review(self, &old.settings).await;
        self.configure_workers().await;
        self.metering.review(self).await;
        // Only now, so that their clients have somewhere to go.
        removed.iter().for_each(|upstream| upstream.draining.store(true, Relaxed));
        self.on_each_worker(Core::drain_upstreams).await;
        Ok(Reloaded { needs_restart: ignored, kept_plugins })
    }

    pub async fn stop_accepting(&self) {
        self.stopping.set(true);
        self.current.borrow_mut().listening = Listening::default();
        self.configure_workers().await;
    }

    pub async fn configure_workers(&self) {
        for worker in &self.workers {
            // Read anew each time: a shutdown may overtake a reload.
            let config = self.current.borrow().worker_config();
            worker.configure(config).await;
        }
    }

    /// Takes an upstream out of rotation or puts it back, and returns its name.
    pub async fn set_draining(&self, wanted: &str, draining: bool) -> Result<String> {
        let mut name = String::new();
        for upstream in self.brokers().find(wanted)? {
            upstream.draining.store(draining, Relaxed);
            name.clone_from(&upstream.name);
        }
        let what = if draining { "draining an upstream" } else { "an upstream is back in rotation" };
        info!(upstream = name, "{what}");
        history::record(Event::new(Kind::Move, what).at_upstream(&name));
        self.on_each_worker(Core::drain_upstreams).await;
        Ok(name)
    }

    pub async fn close_client(&self, id: u64) -> Result<()> {
        ensure!(self.on_each_worker(move |core| core.close_client(id)).await.contains(&true), "no client is {id}");
        info!(client = id, "closed a client for an operator");
        Ok(())
    }

    pub async fn clients(&self) -> Vec<ClientReport> {
        let mut clients = Vec::new();
        for worker in &self.workers {
            let mut after = 0;
            while let Some(page) = worker.run(move |core| core.client_reports(after, CLIENT_PAGE)).await
                && let Some(last) = page.last()
            {
                after = last.id;
                clients.extend(page);
            }
        }
        clients.sort_by_key(|client| client.id);
        clients
    }

    pub async fn on_each_worker<T: Send + 'static>(
        &self,
        job: impl Fn(&mut Core<Chain>) -> T + Clone + Send + 'static,
    ) -> Vec<T> {
        let mut results = Vec::new();
        for worker in &self.workers {
            results.extend(worker.run(job.clone()).await);
        }
        results
    }
}

fn keep_what_needs_a_restart(running: &Config, next: &mut Config) -> Vec<&'static str> {
    fn keep<T: Clone + PartialEq>(name: &'static str, running: &T, next: &mut T) -> Option<&'static str> {
        (std::mem::replace(next, running.clone()) != *running).then_some(name)
    }

    let changed = [
        keep("workers", &running.workers, &mut next.workers),
        keep("http", &running.http, &mut next.http),
        keep("control.socket", &running.control_socket, &mut next.control_socket),
    ];
    changed.into_iter().flatten().collect()
}
