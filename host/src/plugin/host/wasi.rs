//! WASI for the guests whose runtimes need it: clocks, randomness and prints. Files and sockets
//! link, but there are none to open, and sleeping is a fault.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::io::AsyncWrite;
use wasmtime::Result;
use wasmtime::component::{HasSelf, Linker, Resource, ResourceTable};
use wasmtime_wasi::cli::{IsTerminal, StdoutStream};
use wasmtime_wasi::p2::bindings::clocks::monotonic_clock;
use wasmtime_wasi::p2::{DynPollable, OutputStream, Pollable, StreamResult, subscribe};
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView, async_trait};

use super::Host;
use super::log::MAX_LINE_LEN;
use crate::plugin::bindings::log::Level;
use crate::plugin::fault::Fault;
use crate::plugin::shared::lock;
use crate::plugin::stats::Cause;
use crate::plugin::version::Version;

/// Handles and random bytes live in the host's memory, where the guest's cap does not reach.
pub const MAX_HANDLES: usize = 4096;
const MAX_RANDOM_BYTES: u64 = 1 << 20;
const MAX_WRITE: usize = 64 << 10;
const MAX_RECENT_LINES: usize = 32;
/// What Rust prints after a panic. A plugin sees no variables.
const USELESS_ADVICE: &str = "note: run with `RUST_BACKTRACE";

pub fn add_to_linker(linker: &mut Linker<Host>) -> Result<()> {
    // The synchronous flavour enters a tokio runtime, which panics on a worker.
    wasmtime_wasi::p2::add_to_linker_async(linker)?;
    monotonic_clock::add_to_linker::<_, HasSelf<_>>(linker.allow_shadowing(true), |host| host)
}

pub struct Sandbox {
    context: WasiCtx,
    table: ResourceTable,
    printers: [Printer; 2],
}

impl Sandbox {
    pub fn new(version: Arc<Version>) -> Self {
        let printers = [Level::Info, Level::Warn].map(|level| Printer {
            version: version.clone(),
            level,
            line: Arc::default(),
            recent: Arc::default(),
        });
        let [stdout, stderr] = printers.clone();
        let mut context = WasiCtx::builder();
        context.stdout(stdout).stderr(stderr).max_random_size(MAX_RANDOM_BYTES);
        context.allow_tcp(false).allow_udp(false).allow_ip_name_lookup(false);
        let mut table = ResourceTable::new();
        table.set_max_capacity(MAX_HANDLES);
        Self { context: context.build(), table, printers }
    }

    /// Logs what was printed without a final newline. Returns the last lines of standard error since the call before,
    /// where an interpreter leaves its own backtrace.
    pub fn end_call(&self) -> VecDeque<String> {
        for printer in &self.printers {
            printer.end_line(&mut lock(&printer.line));
        }
        std::mem::take(&mut lock(&self.printers[1].recent))
    }
}

impl WasiView for Host {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi.context, table: &mut self.wasi.table }
    }
}

pub fn tried_to_sleep() -> Fault {
    Fault::new(Cause::Sleep, "it tried to sleep or wait, which plugins may not do")
}

impl monotonic_clock::Host for Host {
    fn now(&mut self) -> Result<u64> {
        Ok(self.version.shared.clock.now().as_nanos() as u64)
    }

    fn resolution(&mut self) -> Result<u64> {
        Ok(1)
    }

    fn subscribe_instant(&mut self, when: u64) -> Result<Resource<DynPollable>> {
        let nanos = when.saturating_sub(self.now()?);
        self.subscribe_duration(nanos)
    }

    fn subscribe_duration(&mut self, nanos: u64) -> Result<Resource<DynPollable>> {
        if nanos > 0 {
            return Err(tried_to_sleep().into());
        }
        let elapsed = self.wasi.table.push(Elapsed)?;
        subscribe(&mut self.wasi.table, elapsed)
    }
}

struct Elapsed;

#[async_trait]
impl Pollable for Elapsed {
    async fn ready(&mut self) {}
}

/// Standard output or standard error, as lines in the log.
#[derive(Clone)]
struct Printer {
    version: Arc<Version>,
    level: Level,
    line: Arc<Mutex<Vec<u8>>>,
    recent: Arc<Mutex<VecDeque<String>>>,
}

impl Printer {
    fn print(&self, bytes: &[u8]) {
        let mut line = lock(&self.line);
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            // One byte more than is shown, so that the line is marked as cut.
            let room = MAX_LINE_LEN + 1 - line.len();
            line.extend_from_slice(&piece[..piece.len().min(room)]);
            if piece.ends_with(b"\n") {
                self.end_line(&mut line);
            }
        }
    }

    fn end_line(&self, line: &mut Vec<u8>) {
        let text = String::from_utf8_lossy(line.trim_ascii_end());
        if line.len() > MAX_LINE_LEN {
            self.version
                .log
                .guest(self.level, &self.version.settings.mask.hide_in_cut(text.trim_end_matches('\u{fffd}')));
        } else if !text.is_empty() && !text.starts_with(USELESS_ADVICE) {
            self.version.log.guest(self.level, &text);
            if self.level == Level::Warn {
                let mut recent = lock(&self.recent);
                if recent.len() == MAX_RECENT_LINES {
                    recent.pop_front();
                }
                recent.push_back(text.trim().into());
            }
        }
        line.clear();
    }
}

impl IsTerminal for Printer {
    /// A C library buffers whole blocks of standard output unless it is a terminal.
    fn is_terminal(&self) -> bool {
        self.level == Level::Info
    }
}

impl StdoutStream for Printer {
    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }

    fn async_stream(&self) -> Box<dyn AsyncWrite + Send + Sync> {
        Box::new(self.clone())
    }
}

#[async_trait]
impl Pollable for Printer {
    async fn ready(&mut self) {}
}

impl OutputStream for Printer {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        if bytes.len() > MAX_WRITE {
            return Err(wasmtime_wasi::p2::StreamError::trap("a write is longer than check-write allowed"));
        }
        self.print(&bytes);
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(MAX_WRITE)
    }
}

impl AsyncWrite for Printer {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.print(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
