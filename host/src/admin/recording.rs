//! The proxy's side of `amqplug plugin record`: it turns the workers' events into the file's lines.

use std::collections::HashSet;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};
use tracing::info;

use super::control::answer_with;
use super::proxy::Proxy;
use crate::plugin::Scope;
use crate::plugin::recording::{Event, Feed, Header, Line, Recorded, Recorder};

const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
/// Past this the clients are introduced anew, since the leaving of some may have been dropped.
const MOST_KNOWN: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub scope: Scope,
    pub bodies: bool,
    pub count: Option<u64>,
    pub duration: Option<Duration>,
}

pub async fn run(stream: &mut UnixStream, proxy: &Proxy, order: Order) -> Result<()> {
    let _alone = proxy.recording.try_lock().ok().context("another recording is running")?;
    let (recorders, feed) = Recorder::for_workers(proxy.workers.len(), &order.scope, order.bodies);
    let (started, since_1970) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    for (worker, recorder) in proxy.workers.iter().zip(recorders) {
        worker.run(|core| core.change_policy(|chain| chain.record(Some(recorder)))).await;
    }
    info!(bodies = order.bodies, "recording for an operator");
    let header =
        Header { amqplug_recording: Header::VERSION, started: since_1970.as_millis() as u64, bodies: order.bodies };
    let writer = Writer { started, known: HashSet::new(), left: order.count.unwrap_or(u64::MAX), lines: Vec::new() };
    // A caller that has gone or stalls needs no telling.
    if answer_with(stream, header).await.is_ok() {
        let _ = copy(stream, feed, writer, order.duration).await;
    }
    proxy.on_each_worker(|core| core.change_policy(|chain| chain.record(None))).await;
    Ok(())
}

async fn copy(stream: &mut UnixStream, mut feed: Feed, mut writer: Writer, duration: Option<Duration>) -> Result<()> {
    let mut end = std::pin::pin!(sleep(duration.unwrap_or(Duration::MAX)));
    while writer.left > 0 {
        let batch = tokio::select! {
            batch = feed.next() => batch,
            () = &mut end => None,
            _ = stream.read_u8() => None,
        };
        let Some(batch) = batch else { break };
        batch.into_iter().try_for_each(|recorded| writer.add(recorded))?;
        writer.add_gap(feed.take_dropped())?;
        timeout(WRITE_TIMEOUT, stream.write_all(&std::mem::take(&mut writer.lines))).await??;
        // Health checks and signals share this thread.
        tokio::task::yield_now().await;
    }
    Ok(())
}

struct Writer {
    started: Instant,
    known: HashSet<u64>,
    /// How many more events are wanted.
    left: u64,
    lines: Vec<u8>,
}

impl Writer {
    fn add(&mut self, Recorded { at, client, others, event, .. }: Recorded) -> Result<()> {
        if self.left == 0 {
            return Ok(());
        }
        if self.known.len() > MOST_KNOWN {
            self.known.clear();
        }
        for client in client.iter().chain(&others) {
            if self.known.insert(client.id) {
                self.write(at, Some(client.id), Event::client(client))?;
            }
        }
        let id = client.map(|client| client.id);
        if let (Event::Gone, Some(id)) = (&event, id) {
            self.known.remove(&id);
        }
        self.left -= u64::from(!matches!(event, Event::Views(_)));
        self.write(at, id, event)
    }

    fn add_gap(&mut self, dropped: u64) -> Result<()> {
        if dropped > 0 { self.write(Instant::now(), None, Event::Gap(dropped)) } else { Ok(()) }
    }

    fn write(&mut self, at: Instant, client: Option<u64>, mut event: Event) -> Result<()> {
        event.mask_secrets();
        serde_json::to_writer(&mut self.lines, &Line { at: (at - self.started).as_micros() as u64, client, event })?;
        self.lines.push(b'\n');
        Ok(())
    }
}
