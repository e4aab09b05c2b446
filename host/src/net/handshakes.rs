//! A worker's TLS and PROXY protocol handshakes that are under way.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use amqplug_core::Peer;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;

use super::balance::{Assignment, LoadGuard};
use super::metered::{Meter, NO_MEMORY};
use super::stream::Stream;

const MOST: usize = 4096;
/// When there is no room, one that has taken longer makes way, so that strangers cannot shut out everyone else.
const SLOW_AFTER: Duration = Duration::from_secs(1);

type Admitted = (Stream, Peer, LoadGuard);

#[derive(Default)]
pub(super) struct Handshakes {
    tasks: JoinSet<Option<Admitted>>,
    oldest_first: VecDeque<(Instant, Option<SocketAddr>, AbortHandle)>,
    meter: Arc<Meter>,
}

impl Handshakes {
    pub fn len(&self) -> usize {
        self.tasks.len()
    }

    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    pub fn note_memory(&self, has_memory: bool, worker: &Waker) {
        self.meter.update(!has_memory, worker);
    }

    pub fn start(&mut self, (incoming, load): Assignment, longest: Duration, has_memory: bool) {
        let address = incoming.address;
        if self.len() >= MOST || !has_memory {
            let error = io::Error::other(if has_memory {
                "too many TLS or PROXY protocol handshakes at once"
            } else {
                NO_MEMORY
            });
            self.forget_finished();
            match self.oldest_first.pop_front_if(|(started, ..)| started.elapsed() >= SLOW_AFTER) {
                Some((_, slow, task)) => {
                    task.abort();
                    log_refusal(slow, &error);
                }
                None => return log_refusal(address, &error),
            }
        }
        let handshake = timeout(longest, incoming.handshake(self.meter.admit()));
        let task = self.tasks.spawn(async move {
            let late = |_| Err(io::Error::new(ErrorKind::TimedOut, "TLS or PROXY protocol handshake timed out"));
            let admitted = handshake.await.unwrap_or_else(late);
            let (stream, peer) = admitted.inspect_err(|error| log_refusal(address, error)).ok()?;
            Some((stream, peer, load))
        });
        self.oldest_first.push_back((Instant::now(), address, task));
    }

    pub fn next_finished(&mut self, cx: &mut Context) -> Option<Admitted> {
        while let Poll::Ready(Some(joined)) = self.tasks.poll_join_next(cx) {
            self.forget_finished();
            if let Ok(Some(admitted)) = joined {
                return Some(admitted);
            }
        }
        None
    }

    /// A handle keeps its task's memory.
    fn forget_finished(&mut self) {
        while self.oldest_first.pop_front_if(|(.., task)| task.is_finished()).is_some() {}
        if self.oldest_first.len() > 2 * self.tasks.len() {
            self.oldest_first.retain(|(.., task)| !task.is_finished());
        }
    }
}

pub(super) fn log_refusal(address: Option<SocketAddr>, error: &io::Error) {
    let address = address.map_or_else(|| "unix".to_owned(), |address| address.to_string());
    match error.kind() {
        // Health checks connect and hang up.
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => tracing::debug!(%address, %error, "client left early"),
        _ => tracing::warn!(%address, %error, "connection refused"),
    }
}
