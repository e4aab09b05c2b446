//! The processes that this one has replaced, for as long as they still serve clients.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use amqplug_core::history::{Event, History};
use prometheus::proto::MetricFamily;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::control::{self, Connection, Request};
use super::events::Query;
use super::status::Status;
use crate::families::{Families, Reading};

const POLL: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_secs(2);

/// The field names are part of `--json` output.
#[derive(Clone, Serialize, Deserialize)]
pub struct OldProcess {
    pub control_socket: PathBuf,
    #[serde(flatten)]
    pub status: Status,
}

#[derive(Default)]
pub struct Predecessors(RefCell<BTreeMap<PathBuf, Status>>);

impl Predecessors {
    pub fn list(&self) -> Vec<OldProcess> {
        let report =
            |(path, status): (&PathBuf, &Status)| OldProcess { control_socket: path.clone(), status: status.clone() };
        self.0.borrow().iter().map(report).collect()
    }

    /// Asks those beside the control socket how they are, and returns the ones that are still there.
    pub async fn refresh(&self, sockets: Vec<PathBuf>) -> Vec<PathBuf> {
        let mut left = Vec::new();
        for path in sockets {
            let asked = path.clone();
            match spawn_blocking(move || ask(&asked)).await {
                Ok(Answer::Gone) => {
                    self.0.borrow_mut().remove(&path);
                    control::remove_old_socket(&path);
                    continue;
                }
                Ok(Answer::Status(status)) => drop(self.0.borrow_mut().insert(path.clone(), *status)),
                Ok(Answer::Unrelated) => continue,
                Ok(Answer::Silent) | Err(_) => {}
            }
            left.push(path);
        }
        left
    }

    /// Each gives its own events, and the youngest also those of the processes that have gone. One of the first release has none.
    pub fn inherit_history(&self, history: &Arc<History>) {
        let all = self.0.borrow();
        let alive: Vec<_> = all.values().map(|status| status.pid).collect();
        if let Some((youngest, _)) = all.iter().min_by_key(|(_, status)| (status.uptime_seconds, Reverse(status.pid))) {
            copy_events(youngest, false, history.clone(), move |event| !alive.contains(&event.pid));
        }
        all.keys().for_each(|path| _ = copy_events(path, true, history.clone(), |_| true));
    }

    pub async fn watch(&self, mut sockets: Vec<PathBuf>) {
        while !sockets.is_empty() {
            tokio::time::sleep(POLL).await;
            sockets = self.refresh(sockets).await;
        }
    }

    pub fn families(&self) -> Vec<MetricFamily> {
        let (mut families, all) = (Families::default(), self.0.borrow());
        let help = "Processes that this one has replaced and that still run";
        families.add("amqplug_old_processes", help, [].into_iter(), Reading::Gauge(all.len() as f64));
        for status in all.values() {
            let (gauge, counter) = (|it| Reading::Gauge(it as f64), |it| Reading::Counter(it as f64));
            for (name, help, reading) in [
                ("clients", "Client connections", gauge(status.clients)),
                ("consumers", "Consumers", gauge(status.consumers)),
                ("links", "Open connections to brokers", gauge(status.links)),
                ("published_total", "Messages forwarded to brokers", counter(status.published)),
                ("delivered_total", "Messages forwarded to clients", counter(status.delivered)),
                ("dropped_publishes_total", "Publishes that never reached a broker", counter(status.dropped_publishes)),
            ] {
                let (name, help) = (format!("amqplug_old_process_{name}"), format!("{help}, of a replaced process"));
                families.add(&name, &help, [("pid", &*status.pid.to_string())].into_iter(), reading);
            }
        }
        families.finish()
    }
}

enum Answer {
    Status(Box<Status>),
    Silent,
    /// Its control socket merely has such a name.
    Unrelated,
    Gone,
}

fn ask(path: &Path) -> Answer {
    let Ok(mut connection) = Connection::open(path) else { return Answer::Gone };
    match connection.call(&Request::Status, TIMEOUT).and_then(|reply| Ok(serde_json::from_value::<Status>(reply)?)) {
        // It has taken the control socket back, after a successor that failed.
        Ok(status) if status.pid == std::process::id() => Answer::Gone,
        Ok(status) if path.extension() != Some(status.pid.to_string().as_ref()) => Answer::Unrelated,
        Ok(status) => Answer::Status(Box::new(Status { old_processes: Vec::new(), ..status })),
        Err(_) => Answer::Silent,
    }
}

/// With `own`, it goes on copying until that process ends.
fn copy_events(
    control: &Path,
    own: bool,
    history: Arc<History>,
    is_wanted: impl Fn(&Event) -> bool + Send + 'static,
) -> Option<()> {
    let copy = move |reply| {
        for event in serde_json::from_value::<Vec<Event>>(reply).unwrap_or_default().into_iter().filter(&is_wanted) {
            let time = Duration::from_millis(event.unix_ms);
            history.record(event, time);
        }
    };
    let query = Query { most: usize::MAX, own, follow: own, ..Query::default() };
    let mut connection = Connection::open(control).ok()?;
    copy(connection.call(&Request::Events(query), TIMEOUT).ok()?);
    let follow = move || std::iter::from_fn(|| connection.next_reply().ok().flatten()).for_each(copy);
    std::thread::Builder::new().name("history".into()).spawn(follow).ok().map(drop)
}
