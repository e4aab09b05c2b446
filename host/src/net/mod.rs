//! Sockets, threads and the clock.

mod accept;
mod balance;
mod dial;
mod handle;
mod handshakes;
mod incoming;
mod metered;
mod ready;
mod sockets;
mod stream;
mod taps;
mod worker;

use std::sync::Arc;
use std::time::Instant;
use std::{io, thread};

use amqplug_core::{Core, Policy, Shared};
pub use dial::{Dialer, Target};
pub use handle::{Listener, ListeningSocket, TapBatch, WorkerConfig, WorkerHandle};
use tokio::sync::mpsc;

use self::accept::Acceptor;
use self::balance::Balancer;
use self::worker::Worker;

/// Plugins run on the worker's stack.
const STACK_SIZE: usize = 8 << 20;
const QUEUED_COMMANDS: usize = 64;
/// More than `http.in_flight` lets all plugins take, so that a broker's name is looked up at once.
const BLOCKING_THREADS: usize = 1 << 16;

/// Starts one thread for each policy. The core's `Time` counts from `epoch`.
pub fn spawn_workers<P: Policy + Send + 'static>(
    policies: Vec<P>,
    config: WorkerConfig,
    shared: Arc<Shared>,
    epoch: Instant,
) -> io::Result<Vec<WorkerHandle<P>>> {
    let (balancer, assignments) = Balancer::new(policies.len());
    // The first worker accepts for all, so that a connect wakes one thread and not every one.
    let mut balancer = Some(balancer);
    let mut handles = Vec::new();
    for (index, (policy, assignments)) in policies.into_iter().zip(assignments).enumerate() {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().thread_name("resolver").max_blocking_threads(BLOCKING_THREADS).build()?;
        let acceptor = {
            let _context = runtime.enter();
            balancer.take().map(|balancer| Acceptor::new(balancer, &config.listeners)).transpose()?
        };
        let (commands, inbox) = mpsc::channel(QUEUED_COMMANDS);
        let (settings, dialer, shared) = (config.settings.clone(), config.dialer.clone(), shared.clone());
        thread::Builder::new().name(format!("worker-{index}")).stack_size(STACK_SIZE).spawn(move || {
            runtime.block_on(async {
                let core = Core::new(settings.clone(), shared, policy, fastrand::u64(..));
                Worker::new(core, &settings, dialer, acceptor, assignments, inbox, epoch).await.run().await;
            });
            // A name lookup that hangs must not keep the thread.
            runtime.shutdown_background();
        })?;
        handles.push(WorkerHandle { commands });
    }
    Ok(handles)
}
