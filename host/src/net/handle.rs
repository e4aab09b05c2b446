//! How the rest of the process talks to a worker thread.

use std::sync::Arc;

use amqplug_core::{Core, Policy, Settings, Tapped};
use tokio::sync::{mpsc, oneshot};
use tokio_rustls::TlsAcceptor;

use super::dial::Dialer;

pub type Job<P> = Box<dyn FnOnce(&mut Core<P>) + Send>;

/// A bound socket, whose clients are spread over the workers.
#[derive(Clone)]
pub struct Listener {
    pub socket: Arc<ListeningSocket>,
    pub tls: Option<TlsAcceptor>,
    /// Peers in these networks must start with a PROXY protocol header; others may not.
    pub trusted_proxies: Arc<[ipnet::IpNet]>,
}

/// Already in non-blocking mode.
pub enum ListeningSocket {
    Tcp(std::net::TcpListener),
    Unix(std::os::unix::net::UnixListener),
}

/// Everything that a reload can change.
#[derive(Clone)]
pub struct WorkerConfig {
    pub settings: Arc<Settings>,
    pub dialer: Arc<Dialer>,
    /// Empty to stop accepting. A socket closes when the last worker lets go of it.
    pub listeners: Vec<Listener>,
}

pub(super) enum Command<P> {
    Run(Job<P>),
    Configure(WorkerConfig),
    Tap(mpsc::Sender<TapBatch>),
}

pub struct TapBatch {
    pub frames: Vec<Tapped>,
    /// Frames left out since the batch before, because the reader was slow.
    pub dropped: u64,
}

pub struct WorkerHandle<P> {
    pub(super) commands: mpsc::Sender<Command<P>>,
}

impl<P> Clone for WorkerHandle<P> {
    fn clone(&self) -> Self {
        Self { commands: self.commands.clone() }
    }
}

impl<P: Policy> WorkerHandle<P> {
    /// Runs `job` on the worker, between two events. None if the worker has ended.
    pub async fn run<T: Send + 'static>(&self, job: impl FnOnce(&mut Core<P>) -> T + Send + 'static) -> Option<T> {
        let (done, result) = oneshot::channel();
        let job: Job<P> = Box::new(move |core| drop(done.send(job(core))));
        self.commands.send(Command::Run(job)).await.ok()?;
        result.await.ok()
    }

    /// Returns once the worker uses `config`.
    pub async fn configure(&self, config: WorkerConfig) {
        if self.commands.send(Command::Configure(config)).await.is_ok() {
            self.run(|_| ()).await;
        }
    }

    /// Copies frames to `sink` until its receiver is dropped. A worker that has too many taps drops `sink`.
    pub async fn tap(&self, sink: mpsc::Sender<TapBatch>) {
        // A worker that has ended has no frames to show.
        let _ = self.commands.send(Command::Tap(sink)).await;
    }

    /// Resolves when the worker has ended, after `Core::shut_down` or a panic.
    pub async fn ended(&self) {
        self.commands.closed().await;
    }
}
