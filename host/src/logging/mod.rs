//! The log: text or JSON lines on standard error, rate-limited, and written by a thread of its own
//! so that a reader who stalls cannot stall a worker.

mod escape;
pub mod history;
mod limit;
mod line;

use std::io::Write;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use tracing::Event;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent};
use tracing_subscriber::layer::{Layer, SubscriberExt};
use tracing_subscriber::{Registry, reload};

pub use escape::{escape, json_text};
use limit::Limiter;
use line::{Line, TextFields};

/// Lines that may wait for standard error. More are counted and dropped.
const QUEUE: usize = 2048;
const REPORT_EVERY: Duration = Duration::from_secs(1);

static LOG: OnceLock<Log> = OnceLock::new();

/// A more verbose level is greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Level(LevelFilter);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Text,
    Json,
}

struct Log {
    filter: reload::Handle<Targets, Registry>,
    format: Mutex<Format>,
    limiter: Mutex<Limiter>,
    queue: SyncSender<Entry>,
    dropped: AtomicU64,
}

enum Entry {
    Line(Line),
    Flush(SyncSender<()>),
}

/// Starts logging, as text at level info.
pub fn start() -> anyhow::Result<()> {
    let (queue, entries) = mpsc::sync_channel(QUEUE);
    let (filter, handle) = reload::Layer::new(own_crates(Level::default()));
    let log = LOG.get_or_init(|| Log {
        filter: handle,
        format: Mutex::default(),
        limiter: Mutex::default(),
        queue,
        dropped: AtomicU64::new(0),
    });
    std::thread::Builder::new().name("log".into()).spawn(move || log.write(&entries))?;
    let lines = tracing_subscriber::fmt::layer().fmt_fields(TextFields).event_format(log).with_writer(std::io::sink);
    Ok(tracing::subscriber::set_global_default(tracing_subscriber::registry().with(lines.with_filter(filter)))?)
}

pub fn configure(level: Level, format: Format) {
    if let Some(log) = LOG.get() {
        *lock(&log.format) = format;
        // It fails only once the subscriber is dropped, which a global one never is.
        let _ = log.filter.reload(own_crates(level));
    }
}

/// Waits, briefly, until what has been logged is written.
pub fn flush() {
    let (done, written) = mpsc::sync_channel(1);
    if LOG.get().is_some_and(|log| log.queue.try_send(Entry::Flush(done)).is_ok()) {
        // If standard error is stuck there is nowhere to say so.
        let _ = written.recv_timeout(Duration::from_secs(1));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Log {
    fn write(&self, entries: &Receiver<Entry>) {
        let mut reported = Instant::now();
        loop {
            match entries.recv_timeout(REPORT_EVERY) {
                Ok(Entry::Line(line)) => print(line),
                Ok(Entry::Flush(done)) => {
                    self.report_omissions();
                    let _ = done.send(());
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if reported.elapsed() >= REPORT_EVERY {
                reported = Instant::now();
                self.report_omissions();
            }
        }
    }

    fn report_omissions(&self) {
        let suppressed = lock(&self.limiter).take_suppressed();
        for (example, count) in suppressed {
            print(example.with_count("suppressed", count));
        }
        let dropped = self.dropped.swap(0, Relaxed);
        if dropped > 0 {
            let format = *lock(&self.format);
            print(Line::warning("standard error was not read fast enough", format).with_count("dropped", dropped));
        }
    }
}

/// Queues the line, and leaves the layer nothing to write.
impl FormatEvent<Registry, TextFields> for &'static Log {
    fn format_event(&self, context: &FmtContext<Registry, TextFields>, _: Writer, event: &Event) -> std::fmt::Result {
        let format = *lock(&self.format);
        let line = Line::of(event, context, format)?;
        let admitted = lock(&self.limiter).admit(event, line, Instant::now());
        if admitted.is_some_and(|line| self.queue.try_send(Entry::Line(line)).is_err()) {
            self.dropped.fetch_add(1, Relaxed);
        }
        Ok(())
    }
}

fn print(line: Line) {
    // A closed standard error is no reason to stop serving.
    let _ = std::io::stderr().write_all(line.finish().as_bytes());
}

/// Leaves out what libraries log.
fn own_crates(Level(level): Level) -> Targets {
    Targets::new().with_targets([("amqplug", level), ("amqplug_core", level)])
}

impl Level {
    pub const DEBUG: Self = Self(LevelFilter::DEBUG);
}

impl Default for Level {
    fn default() -> Self {
        Self(LevelFilter::INFO)
    }
}

impl std::fmt::Display for Level {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(out)
    }
}

impl FromStr for Level {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // notice and fatal are amqproxy's.
        Ok(Self(match &*text.trim().to_lowercase() {
            "trace" => LevelFilter::TRACE,
            "debug" => LevelFilter::DEBUG,
            "info" => LevelFilter::INFO,
            "notice" | "warn" | "warning" => LevelFilter::WARN,
            "error" | "fatal" => LevelFilter::ERROR,
            "none" | "off" => LevelFilter::OFF,
            _ => return Err(format!("{text:?} is not a log level; use trace, debug, info, warn, error or none")),
        }))
    }
}

impl FromStr for Format {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match &*text.trim().to_lowercase() {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err(format!("{text:?} is not a log format; use text or json")),
        }
    }
}
