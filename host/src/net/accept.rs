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

use super::admit::Newcomer;
use super::handle::{Listener, ListeningSocket};
use super::seats::{Arrival, Usher};
use super::wire::tune_tcp;

/// From one listener, so that a storm of connects does not hold up traffic.
const ACCEPTS_PER_TURN: usize = 64;
/// More than a backlog holds.
const ACCEPTS_AT_CLOSE: usize = 1 << 16;
const BACK_OFF: Duration = Duration::from_millis(100);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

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

struct Door {
    readiness: AsyncFd<Arc<ListeningSocket>>,
    listener: Listener,
    /// Linux copies a listener's options to each connection, but not to those that were already waiting.
    inherits_options: bool,
}

impl Door {
    fn open(listener: &Listener) -> io::Result<Self> {
        if let ListeningSocket::Tcp(socket) = &*listener.socket {
            tune_tcp(&SockRef::from(socket))?;
        }
        #[expect(deprecated, reason = "its successor is unsafe, and asks what the Arc ensures: an open descriptor")]
        let readiness = AsyncFd::with_interest(listener.socket.clone(), Interest::READABLE)?;
        Ok(Self { readiness, listener: listener.clone(), inherits_options: false })
    }

    fn accept(&self) -> io::Result<Newcomer> {
        let (socket, address) = accept_nonblocking(&SockRef::from(&*self.listener.socket))?;
        let address = address.as_socket();
        if address.is_some() && !self.inherits_options {
            // It fails only on a connection that has ended, which the first read shows.
            let _ = tune_tcp(&SockRef::from(&socket));
        }
        Ok(Newcomer::new(socket, address, &self.listener))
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
struct Intake {
    usher: Usher,
    /// Given up when descriptors run out, so that a client can be refused and not left waiting.
    spare: Option<File>,
    next_complaint: Instant,
}

impl Intake {
    fn take(&mut self, door: &Door, limit: usize, own: &mut Vec<Arrival>) -> Backlog {
        for _ in 0..limit {
            self.keep_spare();
            let outcome = match door.accept() {
                Ok(newcomer) => {
                    own.extend(self.usher.place(newcomer));
                    continue;
                }
                Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE)) => {
                    self.spare = None;
                    let refused = door.accept().map(drop);
                    self.keep_spare();
                    refused.map(|()| self.complain("out of file descriptors: refusing new clients", &error))
                }
                Err(error) => Err(error),
            };
            match outcome {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Backlog::Empty,
                Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::Interrupted) => {}
                Err(error) => {
                    self.complain("cannot accept clients", &error);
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

    fn complain(&mut self, what: &str, error: &io::Error) {
        let now = Instant::now();
        if now >= self.next_complaint {
            self.next_complaint = now + COMPLAINT_INTERVAL;
            tracing::warn!(%error, "{what}");
        }
    }
}

pub(super) struct Acceptor {
    doors: Vec<Door>,
    intake: Intake,
    pause: Option<Pin<Box<Sleep>>>,
}

impl Acceptor {
    pub fn new(usher: Usher, listeners: &[Listener]) -> io::Result<Self> {
        let doors = listeners.iter().map(Door::open).collect::<io::Result<_>>()?;
        let mut intake = Intake { usher, spare: None, next_complaint: Instant::now() };
        intake.keep_spare();
        Ok(Self { doors, intake, pause: None })
    }

    /// Adds the clients that this worker is to serve to `own`, and sends the rest to the others.
    pub fn poll(&mut self, cx: &mut Context, own: &mut Vec<Arrival>) {
        if self.pause.as_mut().is_some_and(|pause| pause.as_mut().poll(cx).is_pending()) {
            return;
        }
        self.pause = None;
        for door in &mut self.doors {
            while let Poll::Ready(Ok(mut readiness)) = door.readiness.poll_read_ready(cx) {
                match self.intake.take(door, ACCEPTS_PER_TURN, own) {
                    Backlog::Empty => {
                        readiness.clear_ready();
                        door.inherits_options = cfg!(target_os = "linux");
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
    pub fn replace_listeners(&mut self, listeners: Vec<Listener>, own: &mut Vec<Arrival>) {
        let mut old = std::mem::take(&mut self.doors);
        for listener in listeners {
            match old.iter().position(|door| Arc::ptr_eq(&door.listener.socket, &listener.socket)) {
                Some(index) => self.doors.push(Door { listener, ..old.swap_remove(index) }),
                None => match Door::open(&listener) {
                    Ok(door) => self.doors.push(door),
                    Err(error) => tracing::error!(%error, "cannot accept from a new listener"),
                },
            }
        }
        for door in old {
            self.intake.take(&door, ACCEPTS_AT_CLOSE, own);
        }
    }
}
