//! One established connection, with or without TLS.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use amqplug_core::StateCharge;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream};

const READ_SIZE: usize = 256 * 1024;
/// Leaves room among the plain text for what rustls kept of earlier reads.
const ENCRYPTED_READ_SIZE: usize = READ_SIZE / 2;

/// The keys, and the least that rustls keeps for reading.
const TLS_SESSION_BYTES: usize = 10 * 1024;
const TLS_RECORD_BYTES: usize = 16 * 1024;

/// Turns off Nagle's delay, and finds a dead peer that has no heartbeats in about two minutes.
pub(super) fn tune_tcp(socket: &SockRef) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));
    socket.set_tcp_keepalive(&keepalive.with_retries(6))
}

/// One for each worker, lent to the socket that is being read.
pub(super) struct ReadBuffer {
    plain: Box<[u8]>,
    encrypted: Box<[u8]>,
}

impl Default for ReadBuffer {
    fn default() -> Self {
        Self { plain: vec![0; READ_SIZE].into(), encrypted: vec![0; ENCRYPTED_READ_SIZE].into() }
    }
}

/// What follows the bytes of a read.
#[derive(Debug)]
pub(super) enum Next {
    /// Nothing yet. The waker will be called.
    Wait,
    /// The buffer was filled. The waker will not be called.
    More,
    End,
    Failed(io::Error),
}

pub(super) enum Transport {
    Tcp(TcpStream),
    Unix(UnixStream),
}

/// Calls the same method on either kind of stream.
macro_rules! on_stream {
    ($transport:expr, $method:ident($($argument:expr),*)) => {
        match $transport {
            Transport::Tcp(stream) => Pin::new(stream).$method($($argument),*),
            Transport::Unix(stream) => Pin::new(stream).$method($($argument),*),
        }
    };
}

impl Transport {
    /// After a short read tokio knows that the socket is empty, so the second poll makes no system call.
    fn fill(&mut self, cx: &mut Context, buffer: &mut [u8]) -> (usize, Next) {
        let mut buffer = ReadBuf::new(buffer);
        loop {
            let filled = buffer.filled().len();
            if buffer.remaining() == 0 {
                return (filled, Next::More);
            }
            match on_stream!(self, poll_read(cx, &mut buffer)) {
                Poll::Pending => return (filled, Next::Wait),
                Poll::Ready(Err(error)) => return (filled, Next::Failed(error)),
                Poll::Ready(Ok(())) if buffer.filled().len() == filled => return (filled, Next::End),
                Poll::Ready(Ok(())) => {}
            }
        }
    }

    fn poll_write(&mut self, cx: &mut Context, slices: &[IoSlice]) -> Poll<io::Result<usize>> {
        let count = ready!(match slices {
            [only] => on_stream!(self, poll_write(cx, only)),
            _ => on_stream!(self, poll_write_vectored(cx, slices)),
        })?;
        Poll::Ready(if count == 0 { Err(ErrorKind::WriteZero.into()) } else { Ok(count) })
    }
}

/// TLS is driven here and not by tokio-rustls, which makes a system call for every 4 KiB it reads.
pub(super) struct Stream {
    transport: Transport,
    tls: Option<Box<rustls::Connection>>,
    charge: StateCharge,
}

impl Stream {
    /// Ends it as a lost connection ends: what has reached the peer can be read, and its next write fails.
    pub(super) fn reset(self) {
        if let Transport::Tcp(stream) = &self.transport {
            // Failing that, it is an orderly close.
            let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
        }
    }
    pub fn plain(transport: Transport) -> Self {
        Self { transport, tls: None, charge: StateCharge::default() }
    }

    /// `session` has finished its handshake.
    pub fn encrypted(transport: Transport, session: impl Into<rustls::Connection>) -> Self {
        Self { transport, tls: Some(Box::new(session.into())), charge: StateCharge::of(TLS_SESSION_BYTES) }
    }

    /// Takes no more than `most` from the socket.
    pub fn read<'a>(&mut self, cx: &mut Context, buffer: &'a mut ReadBuffer, most: usize) -> (&'a [u8], Next) {
        let Some(session) = &mut self.tls else {
            let (count, next) = self.transport.fill(cx, &mut buffer.plain[..most.min(READ_SIZE)]);
            return (&buffer.plain[..count], next);
        };
        let (count, next) = self.transport.fill(cx, &mut buffer.encrypted[..most.min(ENCRYPTED_READ_SIZE)]);
        let taken = count;
        let (count, end) = decrypt(session, &buffer.encrypted[..count], &mut buffer.plain);
        if taken > 0 {
            // rustls keeps a record until it is whole, and the room for it until the next read.
            let before = if count == 0 { self.charge.bytes() - TLS_SESSION_BYTES } else { 0 };
            self.charge.set(TLS_SESSION_BYTES + (before + taken.max(count)).min(TLS_RECORD_BYTES));
        }
        (&buffer.plain[..count], end.unwrap_or(next))
    }

    /// Takes some of `slices`, which must not be empty. TLS may keep them until `poll_flush`.
    pub fn poll_write(&mut self, cx: &mut Context, slices: &[IoSlice]) -> Poll<io::Result<usize>> {
        ready!(self.poll_flush(cx))?;
        let Some(session) = &mut self.tls else {
            return self.transport.poll_write(cx, slices);
        };
        let count = session.writer().write_vectored(slices)?;
        Poll::Ready(if count == 0 { Err(ErrorKind::WriteZero.into()) } else { Ok(count) })
    }

    pub fn poll_flush(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        while let Some(session) = self.tls.as_mut().filter(|session| session.wants_write()) {
            match session.write_tls(&mut NonBlocking { transport: &mut self.transport, cx }) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Poll::Pending,
                written => written?,
            };
        }
        Poll::Ready(Ok(()))
    }

    /// Ends the TLS session. True if the socket can now be dropped without losing what was written.
    pub fn try_finish(&mut self, cx: &mut Context) -> bool {
        if let Some(session) = &mut self.tls {
            session.send_close_notify();
        }
        match self.poll_flush(cx) {
            Poll::Pending => false,
            Poll::Ready(Err(_)) => true,
            Poll::Ready(Ok(())) => self.transport.fill(cx, &mut [0]).0 == 0,
        }
    }

    /// Sends what is left and reads to the end. Closing a socket that has unread input resets it,
    /// and the peer may then never see why it was closed.
    pub async fn linger(mut self) {
        let mut shut = false;
        poll_fn(|cx| {
            if !shut && self.poll_flush(cx).is_ready() {
                // The peer may have gone already, which the read below shows.
                let _ = on_stream!(&mut self.transport, poll_shutdown(cx));
                shut = true;
            }
            match self.transport.fill(cx, &mut [0; 16 * 1024]).1 {
                Next::End if shut => return Poll::Ready(()),
                Next::Failed(_) => return Poll::Ready(()),
                Next::More => cx.waker().wake_by_ref(),
                Next::Wait | Next::End => {}
            }
            Poll::Pending
        })
        .await;
    }
}

/// Returns how much of `plain` it filled, and the end of the session if that came.
fn decrypt(session: &mut rustls::Connection, mut encrypted: &[u8], plain: &mut [u8]) -> (usize, Option<Next>) {
    let mut filled = 0;
    let mut failure = None;
    loop {
        match session.reader().read(&mut plain[filled..]) {
            Ok(0) => return (filled, Some(Next::End)),
            Ok(count) => filled += count,
            Err(error) if error.kind() != ErrorKind::WouldBlock => return (filled, Some(Next::Failed(error))),
            Err(_) if failure.is_some() || encrypted.is_empty() => return (filled, failure.map(Next::Failed)),
            Err(_) => {
                let fed = session.read_tls(&mut encrypted);
                failure = fed.and_then(|_| session.process_new_packets().map_err(tls_error)).err();
            }
        }
    }
}

fn tls_error(error: rustls::Error) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("TLS: {error}"))
}

/// The writer that rustls wants.
struct NonBlocking<'a, 'b> {
    transport: &'a mut Transport,
    cx: &'a mut Context<'b>,
}

impl Write for NonBlocking<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        match self.transport.poll_write(self.cx, slices) {
            Poll::Ready(written) => written,
            Poll::Pending => Err(ErrorKind::WouldBlock.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
