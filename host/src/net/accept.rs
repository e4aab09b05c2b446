//! Takes connections off the listeners.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::io::Errno;
use socket2::{SockAddr, SockRef, Socket};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, Sleep, sleep};

use super::balance::{Assignment, Balancer};
use super::handle::{Listener, ListeningSocket};
use super::incoming::Incoming;
use super::stream::tune_tcp;

/// From one listener, so that a storm of connects does not hold up traffic.
const ACCEPTS_PER_TURN: usize = 64;
/// More than a backlog holds.
const ACCEPTS_AT_CLOSE: usize = 1 << 16;
const BACK_OFF: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

impl AsFd for ListeningSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(listener) => listener.as_fd(),
            Self::Unix(listener) => listener.as_fd(),
        }
    }
}

impl AsRawFd for ListeningSocket {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

struct Registration {
    readiness: AsyncFd<Arc<ListeningSocket>>,
    listener: Listener,
    /// Linux copies a listener's options to each connection, but not to those that were already waiting.
    inherits_options: bool,
}

impl Registration {
    fn open(listener: &Listener) -> io::Result<Self> {
        if let ListeningSocket::Tcp(socket) = &*listener.socket {
            tune_tcp(&SockRef::from(socket))?;
        }
        #[expect(deprecated, reason = "its successor is unsafe, and asks what the Arc ensures: an open descriptor")]
        let readiness = AsyncFd::with_interest(listener.socket.clone(), Interest::READABLE)?;
        Ok(Self { readiness, listener: listener.clone(), inherits_options: false })
    }

    fn accept(&self) -> io::Result<Incoming> {
        let (socket, address) = accept_nonblocking(&SockRef::from(&*self.listener.socket))?;
        let address = address.as_socket();
        if address.is_some() && !self.inherits_options {
            // It fails only on a connection that has ended, which the first read shows.
            let _ = tune_tcp(&SockRef::from(&socket));
        }
        Ok(Incoming::new(socket, address, &self.listener))
    }
}

#[cfg(target_os = "linux")]
fn accept_nonblocking(listener: &Socket) -> io::Result<(Socket, SockAddr)> {
    listener.accept4((rustix::fs::OFlags::NONBLOCK | rustix::fs::OFlags::CLOEXEC).bits().cast_signed())
}

#[cfg(not(target_os = "linux"))]
fn accept_nonblocking(listener: &Socket) -> io::Result<(Socket, SockAddr)> {
    let (socket, address) = listener.accept()?;
    socket.set_nonblocking(true)?;
    Ok((socket, address))
}

enum Backlog {
    Empty,
    More,
    Stuck,
}

/// What accepting needs, whichever the listener.
struct AcceptState {
    balancer: Balancer,
    /// Given up when descriptors run out, so that a client can be refused and not left waiting.
    spare: Option<File>,
    next_warning: Instant,
}

impl AcceptState {
    fn accept(&mut self, registration: &Registration, limit: usize, own: &mut Vec<Assignment>) -> Backlog {
        for _ in 0..limit {
            self.keep_spare();
            let outcome = match registration.accept() {
                Ok(incoming) => {
                    own.extend(self.balancer.assign(incoming));
                    continue;
                }
                Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE)) => {
                    self.spare = None;
                    let refused = registration.accept().map(drop);
                    self.keep_spare();
                    refused.map(|()| self.warn("out of file descriptors: refusing new clients", &error))
                }
                Err(error) => Err(error),
            };
            match outcome {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Backlog::Empty,
                Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::Interrupted) => {}
                Err(error) => {
                    self.warn("cannot accept clients", &error);
                    return Backlog::Stuck;
                }
            }
        }
        Backlog::More
    }

    fn keep_spare(&mut self) {
        if self.spare.is_none() {
            self.spare = File::open("/dev/null").ok();
        }
    }

    fn warn(&mut self, what: &str, error: &io::Error) {
        let now = Instant::now();
        if now >= self.next_warning {
            self.next_warning = now + WARNING_INTERVAL;
            tracing::warn!(%error, "{what}");
        }
    }
}

pub(super) struct Acceptor {
    registrations: Vec<Registration>,
    state: AcceptState,
    pause: Option<Pin<Box<Sleep>>>,
}

impl Acceptor {
    pub fn new(balancer: Balancer, listeners: &[Listener]) -> io::Result<Self> {
        let registrations = listeners.iter().map(Registration::open).collect::<io::Result<_>>()?;
        let mut state = AcceptState { balancer, spare: None, next_warning: Instant::now() };
        state.keep_spare();
        Ok(Self { registrations, state, pause: None })
    }

    /// Adds the clients that this worker is to serve to `own`, and sends the rest to the others.
    pub fn poll(&mut self, cx: &mut Context, own: &mut Vec<Assignment>) {
        if self.pause.as_mut().is_some_and(|pause| pause.as_mut().poll(cx).is_pending()) {
            return;
        }
        self.pause = None;
        for registration in &mut self.registrations {
            while let Poll::Ready(Ok(mut readiness)) = registration.readiness.poll_read_ready(cx) {
                match self.state.accept(registration, ACCEPTS_PER_TURN, own) {
                    Backlog::Empty => {
                        readiness.clear_ready();
                        registration.inherits_options = cfg!(target_os = "linux");
                        continue;
                    }
                    Backlog::More => {}
                    Backlog::Stuck => self.pause = Some(Box::pin(sleep(BACK_OFF))),
                }
                cx.waker().wake_by_ref();
                break;
            }
        }
    }

    /// Closing a listener resets the connections in its backlog, so those are accepted first.
    pub fn replace_listeners(&mut self, listeners: Vec<Listener>, own: &mut Vec<Assignment>) {
        let mut old = std::mem::take(&mut self.registrations);
        for listener in listeners {
            match old.iter().position(|registration| Arc::ptr_eq(&registration.listener.socket, &listener.socket)) {
                Some(index) => self.registrations.push(Registration { listener, ..old.swap_remove(index) }),
                None => match Registration::open(&listener) {
                    Ok(registration) => self.registrations.push(registration),
                    Err(error) => tracing::error!(%error, "cannot accept from a new listener"),
                },
            }
        }
        for registration in old {
            self.state.accept(&registration, ACCEPTS_AT_CLOSE, own);
        }
    }
}
