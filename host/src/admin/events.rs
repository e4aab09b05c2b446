//! The proxy's side of `amqplug events`.

use std::cell::Cell;
use std::time::Duration;

use amqplug_core::history::{Event, History, Kind};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use super::control::{answer_with, reply_line};

const POLL: Duration = Duration::from_millis(50);

/// An event is shown if it matches every kind of filter given.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Query {
    pub kinds: Vec<Kind>,
    /// Each a number, a connection name, an address or its host.
    pub clients: Vec<String>,
    pub users: Vec<String>,
    pub vhosts: Vec<String>,
    pub queues: Vec<String>,
    /// Only those of the proxy that is asked, and not those that it has inherited.
    pub own: bool,
    pub since_unix_ms: u64,
    pub until_unix_ms: Option<u64>,
    /// Of those that have happened already.
    pub most: usize,
    pub follow: bool,
}

impl Query {
    fn matches(&self, event: &Event) -> bool {
        let allows = |filter: &[String], value: &Option<Box<str>>| {
            filter.is_empty() || filter.iter().any(|wanted| value.as_deref() == Some(wanted))
        };
        let is_client = |wanted: &String| {
            [event.name.as_deref(), event.address.as_deref(), event.host()].contains(&Some(wanted))
                || event.client.is_some_and(|id| wanted.parse() == Ok(id))
        };
        (self.kinds.is_empty() || self.kinds.contains(&event.kind))
            && (self.since_unix_ms..=self.until_unix_ms.unwrap_or(u64::MAX)).contains(&event.unix_ms)
            && (self.clients.is_empty() || self.clients.iter().any(is_client))
            && (!self.own || event.pid == std::process::id())
            && allows(&self.users, &event.user)
            && allows(&self.vhosts, &event.vhost)
            && allows(&self.queues, &event.queue)
    }
}

/// Those who read events as they happen.
#[derive(Default)]
pub struct Followers {
    has_any: Cell<bool>,
}

impl Followers {
    /// The first reply is the events so far, and each later one those that are new.
    pub async fn answer(&self, stream: &mut UnixStream, history: &History, query: &Query) -> Result<()> {
        let (events, mut after) = history.select(0, query.most, |event| query.matches(event));
        answer_with(stream, events).await?;
        while query.follow && timeout(POLL, stream.read_u8()).await.is_err() {
            self.has_any.set(true);
            let events;
            (events, after) = history.select(after, usize::MAX, |event| query.matches(event));
            if !events.is_empty() {
                // No deadline: a pager may stall as long as it likes, and the history has its own bound.
                stream.write_all(&reply_line(events)?).await?;
            }
        }
        Ok(())
    }

    /// Before the exit, so that a successor learns of the last closes.
    pub async fn flush(&self) {
        if self.has_any.get() {
            sleep(2 * POLL).await;
        }
    }
}
