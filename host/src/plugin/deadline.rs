//! Stops a call that has used too much CPU time, at no cost to the calls that have not.
//!
//! A ticker advances the engine's epoch, and a guest that runs in a new epoch checks in with its
//! `CallTimer`. Only then is a clock read. A check-in also wakes the ticker, which sleeps right after a
//! tick: so the next call checks in at once, and an idle proxy has no timer running.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::{self, Thread};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use wasmtime::Engine;

/// A call overruns its deadline by two periods at most.
const PERIOD: Duration = Duration::from_millis(10);

/// The CPU time of this thread, which stands still while the machine runs something else.
pub fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

#[derive(Clone)]
pub struct Ticker {
    thread: Thread,
    /// Calls that have checked in and not yet returned.
    timed: Arc<AtomicUsize>,
}

impl Ticker {
    /// The thread lasts as long as the process.
    pub fn start(engine: Engine) -> io::Result<Self> {
        let timed = Arc::new(AtomicUsize::new(0));
        let running = timed.clone();
        let ticker = thread::Builder::new().name("plugin-ticker".into()).spawn(move || {
            loop {
                thread::sleep(PERIOD);
                // Read before the tick, so that the tick passes every deadline set by then.
                let idle = running.load(SeqCst) == 0;
                engine.increment_epoch();
                if idle {
                    thread::park();
                }
            }
        })?;
        Ok(Self { thread: ticker.thread().clone(), timed })
    }
}

/// Times the calls of one instance.
pub struct CallTimer {
    ticker: Ticker,
    pub limit: Duration,
    /// The CPU time at the running call's first check-in.
    since: Option<Duration>,
}

impl CallTimer {
    pub fn new(ticker: Ticker, limit: Duration) -> Self {
        Self { ticker, limit, since: None }
    }

    /// Says whether the call may go on.
    pub fn check_in(&mut self) -> bool {
        let now = cpu_time();
        let since = *self.since.get_or_insert_with(|| {
            self.ticker.timed.fetch_add(1, SeqCst);
            self.ticker.thread.unpark();
            now
        });
        now.saturating_sub(since) < self.limit
    }

    #[inline]
    pub fn has_checked_in(&self) -> bool {
        self.since.is_some()
    }

    /// Ends the call. Returns the CPU time at its first check-in, if it had one.
    #[inline]
    pub fn stop(&mut self) -> Option<Duration> {
        let since = self.since?;
        self.since = None;
        self.ticker.timed.fetch_sub(1, SeqCst);
        Some(since)
    }
}

impl Drop for CallTimer {
    fn drop(&mut self) {
        self.stop();
    }
}
