//! The life of the process: start, signals and shutdown.

use std::path::PathBuf;
use std::process::ExitCode;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use amqplug_core::history::{Event, Kind};
use amqplug_core::{Core, Metrics, Shared};
use anyhow::{Context, Result};
use prometheus::Registry;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::{JoinSet, LocalSet, spawn_local};
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::brokers::Brokers;
use super::control::{self, ControlSocket};
use super::metrics::AdminMetrics;
use super::plugins::{Handover, PluginAdmin, Predecessor};
use super::proxy::{Current, Proxy};
use super::sockets::{BindOptions, Bound, Listening};
use super::{advice, cutover, http, service, tls};
use crate::config::{Address, Config, Flags};
use crate::logging::{self, history};
use crate::net;

const PROBE_EVERY: Duration = Duration::from_secs(10);
const CLIENT_POLL: Duration = Duration::from_millis(50);
/// For confirms and answers in flight. Half of a shorter timeout is left for the closes.
const DRAIN_WAIT: Duration = Duration::from_secs(5);
const LAST_REPORT_WAIT: Duration = Duration::from_secs(1);
/// Even a timeout of 0 leaves the workers time to send their closes.
const SHORTEST_SHUTDOWN: Duration = Duration::from_millis(200);

/// Does all that a start does, short of listening.
pub fn check(config: &Config) -> Result<()> {
    Brokers::new(config, &[])?;
    for settings in config.listeners.iter().filter_map(|listen| listen.tls.as_ref()) {
        tls::toward_clients(settings)?;
    }
    let (plugins, _) = PluginAdmin::start(config.plugins.clone(), 1, &Registry::new(), Instant::now(), None)
        .map_err(|error| config.locate(error))?;
    advice::warnings(config, &plugins).iter().for_each(|warning| tracing::warn!("{warning}"));
    Ok(())
}

/// Connects to each upstream, as far as the broker's greeting. Returns their names, and what went wrong.
pub fn probe_upstreams(config: &Config) -> Result<Vec<(String, Option<String>)>> {
    let brokers = Brokers::new(config, &[])?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcomes = LocalSet::new().block_on(&runtime, brokers.probe_all(brokers.upstreams()));
    runtime.shutdown_background();
    Ok(brokers.upstreams().map(|upstream| upstream.name.clone()).zip(outcomes).collect())
}

pub fn serve(flags: Flags) -> Result<ExitCode> {
    raise_descriptor_limit();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    // From here on an early SIGHUP waits its turn. SIGTERM still ends a slow start at once.
    let hangup = runtime.block_on(async { signal(SignalKind::hangup()) })?;

    let config = Config::load(&flags)?;
    logging::configure(config.log_level, config.log_format);
    let brokers = Brokers::new(&config, &[])?;
    let (registry, epoch) = (Registry::new(), Instant::now());
    let shared = Arc::new(Shared::new(Metrics::register(&registry)?));
    let reuse_port = config.listeners.iter().any(|listen| listen.reuse_port);
    shared.history.resize(config.history);
    history::keep_in(shared.history.clone());
    let predecessor = reuse_port.then(|| ask_predecessor(&config)).flatten();
    let old_control = predecessor_path(&config).filter(|_| predecessor.is_some());
    // Before listening, so that no client waits for a compiler and a broken plugin takes no port.
    let (plugins, chains) = PluginAdmin::start(config.plugins.clone(), config.workers, &registry, epoch, predecessor)
        .map_err(|error| config.locate(error))?;

    let outcome = LocalSet::new().block_on(&runtime, async {
        let stop =
            StopSignals { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? };
        let (listening, http_sockets) = listen(&config, reuse_port)?;
        let port = listening.port().or(http_sockets.port()).unwrap_or_default();
        let cutovers = old_control.as_deref().map(cutover::ask_predecessor).unwrap_or_default();
        let control = ControlSocket::open(config.control_socket.clone(), port, reuse_port)?;

        let current = Current { config, brokers, listening };
        let mut worker_config = current.worker_config();
        if !cutovers.is_empty() {
            // No client may log in before the workers know where it belongs.
            worker_config.listeners.clear();
        }
        let workers =
            net::spawn_workers(chains, worker_config, shared.clone(), epoch).context("cannot start the workers")?;
        plugins.attach(workers.clone());
        let metrics = AdminMetrics::register(registry)?;
        let proxy = Rc::new(Proxy::new(flags, current, workers, shared, plugins, metrics, http_sockets));
        proxy.metering.review(&proxy).await;
        proxy.cutovers.resume(&proxy, cutovers).await;
        proxy.configure_workers().await;
        let old_sockets = proxy.predecessors.refresh(control.old_sockets()).await;
        proxy.predecessors.inherit_history(&proxy.shared.history);
        let http = http::serve(&proxy)?;
        announce(&proxy, &control);

        spawn_local(keep_house(proxy.clone(), old_sockets));
        spawn_local(reload_on(hangup, proxy.clone()));
        let status = tokio::select! {
            status = async {
                let status = run(&proxy, &control, stop, http).await;
                history::record(Event::new(Kind::Process, &format!("pid {} stopped", std::process::id())));
                proxy.followers.flush().await;
                status
            } => status,
            never = control.serve(&proxy) => match never {},
        };
        proxy.successors.send_last(&proxy.plugins).await;
        Ok(status)
    });
    // A name lookup or a compilation may still be running.
    runtime.shutdown_background();
    outcome
}

/// Where a process with the same configuration has its control socket.
fn predecessor_path(config: &Config) -> Option<PathBuf> {
    let addresses = config.listeners.iter().map(|listen| &listen.address).chain([&config.http]);
    let mut ports = addresses.filter_map(|address| match address {
        Address::Tcp { port, .. } => Some(*port),
        Address::Unix(_) => None,
    });
    config.control_socket.clone().or_else(|| control::default_path(ports.next()?).ok())
}

fn ask_predecessor(config: &Config) -> Option<(Predecessor, Handover)> {
    let (predecessor, handover) = Predecessor::ask(&predecessor_path(config)?)?;
    Some((predecessor, if config.reload_resets_plugins { handover.stores_only() } else { handover }))
}

fn listen(config: &Config, reuse_port: bool) -> Result<(Listening, Bound)> {
    let predecessor = predecessor_path(config);
    let predecessor = predecessor.as_deref();
    let listening = Listening::new(config, &[], predecessor)?;
    let http = Bound::new(&config.http, BindOptions { reuse_port, predecessor, ..BindOptions::default() });
    Ok((listening, http.context("the HTTP port (--http-port)")?))
}

fn announce(proxy: &Proxy, control: &ControlSocket) {
    let current = proxy.current.borrow();
    if let Some(file) = &current.config.file {
        info!(file = %file.display(), "read the configuration");
    }
    info!(
        version = env!("CARGO_PKG_VERSION"),
        on = current.listening.names().join(","),
        upstream = current.brokers.names(),
        http = proxy.http_names().join(","),
        control = %control.path().display(),
        workers = proxy.workers.len(),
        "listening"
    );
    if current.config.console.is_some() {
        proxy.http_names().iter().take(1).for_each(|address| info!("the console is at http://{address}/console/"));
    }
    let started = format!("amqplug {} started as pid {}", env!("CARGO_PKG_VERSION"), std::process::id());
    history::record(Event::new(Kind::Process, &started));
    service::ready();
}

async fn keep_house(proxy: Rc<Proxy>, old_sockets: Vec<PathBuf>) {
    tokio::join!(proxy.metering.run(&proxy), proxy.predecessors.watch(old_sockets), probe_down_upstreams(&proxy));
}

/// Workers try a node only when they need a link, so one that is back could go on showing as down.
async fn probe_down_upstreams(proxy: &Proxy) {
    loop {
        sleep(PROBE_EVERY).await;
        let brokers = proxy.brokers();
        let down: Vec<_> =
            brokers.upstreams().filter(|it| it.down.load(Relaxed) && !it.draining.load(Relaxed)).cloned().collect();
        // In an outage the workers are at it.
        if !down.is_empty() && proxy.shared.metrics.held_clients.get() == 0 {
            brokers.revive(&down).await;
        }
    }
}

fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    // Some systems refuse an unlimited soft limit; the one in force then stays.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

async fn reload_on(mut hangup: Signal, proxy: Rc<Proxy>) {
    while hangup.recv().await.is_some() {
        // It logs its own outcome.
        let _ = proxy.reload(false).await;
    }
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    async fn next(&mut self) -> &'static str {
        tokio::select! {
            _ = self.terminate.recv() => "SIGTERM",
            _ = self.interrupt.recv() => "SIGINT",
        }
    }
}

async fn run(proxy: &Proxy, control: &ControlSocket, mut stop: StopSignals, mut http: JoinSet<()>) -> ExitCode {
    let clients = &proxy.shared.metrics.clients;
    let mut running = JoinSet::new();
    for worker in proxy.workers.clone() {
        running.spawn_local(async move { worker.ended().await });
    }
    let status = tokio::select! {
        signal = stop.next() => {
            info!(signal, clients = clients.get(), "shutting down");
            history::record(Event::new(Kind::Process, &format!("pid {} is shutting down at {signal}", std::process::id())));
            ExitCode::SUCCESS
        }
        _ = running.join_next() => {
            error!("a worker has failed; shutting down");
            ExitCode::FAILURE
        }
    };
    service::stopping();
    // A successor answers on the same port, and probes must not meet this process's "draining".
    if control.is_taken_over().await && proxy.http.borrow_mut().take_if(|sockets| sockets.is_shared()).is_some() {
        http.abort_all();
    }
    tokio::select! {
        () = shut_down(proxy, running, status == ExitCode::SUCCESS) => status,
        signal = stop.next() => {
            warn!(signal, clients = clients.get(), "exiting at once");
            abandon(proxy).await;
            ExitCode::FAILURE
        }
    }
}

async fn shut_down(proxy: &Proxy, running: JoinSet<()>, wait_for_clients: bool) {
    let clients = &proxy.shared.metrics.clients;
    let limits = proxy.current.borrow().config.shutdown;
    let grace = if wait_for_clients { limits.client_close_timeout } else { Duration::ZERO };
    let limit = limits.timeout.map_or(Duration::MAX, |limit| limit.max(SHORTEST_SHUTDOWN));
    let close = async {
        proxy.stop_accepting().await;
        let all_left = async {
            // Sleeping first lets a connection that was accepted at the last moment be counted.
            sleep(CLIENT_POLL).await;
            while clients.get() > 0 {
                sleep(CLIENT_POLL).await;
            }
        };
        if !grace.is_zero() && timeout(grace, all_left).await.is_err() {
            info!(clients = clients.get(), "closing the clients that stayed");
        }
        for worker in &proxy.workers {
            worker.run(move |core| core.shut_down(DRAIN_WAIT.min(limit / 2))).await;
        }
        running.join_all().await;
    };
    match timeout(grace.saturating_add(limit), close).await {
        Ok(()) => info!("stopped"),
        Err(_) => {
            warn!(clients = clients.get(), links = proxy.shared.metrics.links.get(), "stopped at the timeout");
            abandon(proxy).await;
        }
    }
}

/// Has the workers log what is lost. One that is stuck is passed over.
async fn abandon(proxy: &Proxy) {
    for worker in &proxy.workers {
        timeout(LAST_REPORT_WAIT, worker.run(Core::abandon)).await.ok();
    }
}
