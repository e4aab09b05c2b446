//! Counts a TLS handshake toward `limits.buffer_total`, before the core knows of its socket.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker, ready};

use amqplug_core::StateCharge;
use atomic_waker::AtomicWaker;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// The task, the session and the certificates that it sends.
const HANDSHAKE_BYTES: usize = 24 * 1024;
/// A client with a certificate sends less.
const USUAL_INPUT: usize = 8 * 1024;
pub const NO_MEMORY: &str = "limits.buffer_total leaves no memory for the handshake";

/// What a worker last knew of its memory, for the handshakes that run between its turns.
#[derive(Default)]
pub(super) struct Meter {
    is_short: AtomicBool,
    worker: AtomicWaker,
}

impl Meter {
    pub fn update(&self, is_short: bool, worker: &Waker) {
        self.is_short.store(is_short, Relaxed);
        self.worker.register(worker);
    }

    pub fn admit(self: &Arc<Self>) -> Account {
        Account { meter: self.clone(), charge: StateCharge::of(HANDSHAKE_BYTES) }
    }
}

pub(super) struct Account {
    meter: Arc<Meter>,
    charge: StateCharge,
}

/// What it reads is charged, since rustls keeps a handshake message until that is whole.
pub(super) struct Metered<S> {
    pub stream: S,
    pub account: Account,
}

impl<S: AsyncRead + Unpin> AsyncRead for Metered<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        let Account { meter, charge } = &mut self.account;
        charge.add(buffer.filled().len() - before);
        if charge.bytes() > HANDSHAKE_BYTES + USUAL_INPUT {
            if meter.is_short.load(Relaxed) {
                return Poll::Ready(Err(io::Error::other(NO_MEMORY)));
            }
            meter.worker.wake();
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Metered<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
