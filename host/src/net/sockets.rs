//! A worker's sockets: moves bytes between them and the core, and carries out the core's actions.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use amqplug_core::{Action, Charge, ClientId, Core, Endpoint, LinkId, Peer, Policy};
use slotmap::SecondaryMap;
use tokio::task::{AbortHandle, JoinSet};

use super::balance::LoadGuard;
use super::dial::{Dialer, Dialled};
use super::ready::{Notifier, ReadyQueue};
use super::stream::{Next, ReadBuffer, Stream};

/// Output waits for the end of the turn so that many clients share a write, but not for longer
/// than it stays in the processor's cache.
const FLUSH_AFTER: usize = 64 * 1024;
const SLICES_PER_WRITE: usize = 64;
const LINGER: Duration = Duration::from_secs(2);
const MAX_LINGERING: usize = 1024;
/// A peer whose last read was longer than a close or its answer may have more on the way.
const MAX_CLOSE_SIZE: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
enum WriteState {
    Ready,
    /// The waker will be called when there is room.
    Full,
    Failed,
}

struct Socket {
    stream: Stream,
    notifier: Arc<Notifier>,
    /// Made from `notifier`.
    waker: Waker,
    write_state: WriteState,
    may_send_more: bool,
    /// Output that TLS has a copy of. The core keeps its own until the socket has taken it, and so sees who does not read.
    unflushed: Charge,
    load: Option<LoadGuard>,
}

impl Socket {
    fn poll_send<P: Policy>(&mut self, endpoint: Endpoint, core: &mut Core<P>) -> Poll<io::Result<()>> {
        let cx = &mut Context::from_waker(&self.waker);
        loop {
            ready!(self.stream.poll_flush(cx))?;
            if self.unflushed.bytes() > 0 {
                core.sent(endpoint, std::mem::take(&mut self.unflushed).bytes());
            }
            if core.output_len(endpoint) == 0 {
                return Poll::Ready(Ok(()));
            }
            let mut slices = [IoSlice::new(&[]); SLICES_PER_WRITE];
            let used = core.output(endpoint, &mut slices);
            self.unflushed.set(ready!(self.stream.poll_write(cx, &slices[..used]))?);
        }
    }
}

#[derive(Default)]
struct Table {
    clients: SecondaryMap<ClientId, Socket>,
    links: SecondaryMap<LinkId, Socket>,
}

impl Table {
    fn insert(&mut self, endpoint: Endpoint, socket: Socket) {
        match endpoint {
            Endpoint::Client(id) => self.clients.insert(id, socket),
            Endpoint::Link(id) => self.links.insert(id, socket),
        };
    }

    fn get(&mut self, endpoint: Endpoint) -> Option<&mut Socket> {
        match endpoint {
            Endpoint::Client(id) => self.clients.get_mut(id),
            Endpoint::Link(id) => self.links.get_mut(id),
        }
    }

    fn remove(&mut self, endpoint: Endpoint) -> Option<Socket> {
        match endpoint {
            Endpoint::Client(id) => self.clients.remove(id),
            Endpoint::Link(id) => self.links.remove(id),
        }
    }
}

pub(super) struct Sockets<P> {
    pub core: Core<P>,
    pub dialer: Arc<Dialer>,
    table: Table,
    ready: Arc<ReadyQueue>,
    batch: Vec<Endpoint>,
    buffer: ReadBuffer,
    unwritten: Vec<Endpoint>,
    read_since_flush: usize,
    dials: JoinSet<(LinkId, io::Result<Dialled>)>,
    dialling: SecondaryMap<LinkId, AbortHandle>,
    lingering: JoinSet<()>,
}

impl<P: Policy> Sockets<P> {
    pub fn new(core: Core<P>, dialer: Arc<Dialer>, worker: Waker) -> Self {
        Self {
            core,
            dialer,
            table: Table::default(),
            ready: ReadyQueue::new(worker),
            batch: Vec::new(),
            buffer: ReadBuffer::default(),
            unwritten: Vec::new(),
            read_since_flush: 0,
            dials: JoinSet::new(),
            dialling: SecondaryMap::new(),
            lingering: JoinSet::new(),
        }
    }

    pub fn add_client(&mut self, stream: Stream, peer: Peer, load: LoadGuard) {
        // The core may reuse the slot of a client whose `Close` still waits.
        self.act();
        self.core.set_unix_time(std::time::UNIX_EPOCH.elapsed().unwrap_or_default());
        let client = self.core.accept(peer);
        self.add(Endpoint::Client(client), stream, Some(load));
    }

    fn add(&mut self, endpoint: Endpoint, stream: Stream, load: Option<LoadGuard>) {
        let notifier = Notifier::new(endpoint, &self.ready);
        let waker = Waker::from(notifier.clone());
        waker.wake_by_ref();
        // Taken as full, so that the first visit sends whatever is waiting.
        self.table.insert(
            endpoint,
            Socket {
                stream,
                notifier,
                waker,
                write_state: WriteState::Full,
                may_send_more: false,
                unflushed: Charge::default(),
                load,
            },
        );
    }

    /// Gives each ready socket one read.
    pub fn serve_ready(&mut self) {
        let mut batch = std::mem::take(&mut self.batch);
        self.ready.take(&mut batch);
        for endpoint in batch.drain(..) {
            self.serve(endpoint);
            if self.read_since_flush >= FLUSH_AFTER {
                self.flush();
            }
        }
        self.batch = batch;
    }

    fn serve(&mut self, endpoint: Endpoint) {
        let Some(socket) = self.table.get(endpoint) else { return };
        socket.notifier.rearm();
        if socket.write_state == WriteState::Full {
            Self::send(socket, endpoint, &mut self.core);
        }
        let most = self.core.request_read(endpoint);
        if most == 0 {
            return;
        }
        let (bytes, next) = socket.stream.read(&mut Context::from_waker(&socket.waker), &mut self.buffer, most);
        if !bytes.is_empty() {
            socket.may_send_more = bytes.len() > MAX_CLOSE_SIZE;
            self.read_since_flush += bytes.len();
            self.core.receive(endpoint, bytes);
        }
        let reason = match next {
            Next::Wait => return,
            Next::More => return socket.waker.wake_by_ref(),
            // The end will be met again once the core has caught up.
            _ if !bytes.is_empty() && self.core.request_read(endpoint) == 0 => return,
            Next::End => "closed by the peer".to_owned(),
            Next::Failed(error) => error.to_string(),
        };
        // A peer that has only stopped writing can still read the answer.
        Self::send(socket, endpoint, &mut self.core);
        socket.stream.try_finish(&mut Context::from_waker(Waker::noop()));
        self.table.remove(endpoint);
        self.core.ended(endpoint, &reason);
    }

    fn send(socket: &mut Socket, endpoint: Endpoint, core: &mut Core<P>) {
        if socket.write_state == WriteState::Failed {
            return;
        }
        socket.write_state = match socket.poll_send(endpoint, core) {
            Poll::Ready(Ok(())) => WriteState::Ready,
            Poll::Pending => WriteState::Full,
            Poll::Ready(Err(_)) => {
                // The input may yet hold the reason, or messages that must not be lost.
                core.write_failed(endpoint);
                WriteState::Failed
            }
        };
    }

    /// Acts and writes until the core has nothing more to ask.
    pub fn flush(&mut self) {
        self.read_since_flush = 0;
        loop {
            self.act();
            if self.unwritten.is_empty() {
                return;
            }
            for endpoint in self.unwritten.drain(..) {
                if let Some(socket) = self.table.get(endpoint) {
                    Self::send(socket, endpoint, &mut self.core);
                }
            }
        }
    }

    fn act(&mut self) {
        while let Some(action) = self.core.next_action() {
            match action {
                Action::Write(endpoint) => self.unwritten.push(endpoint),
                Action::Read(endpoint) => {
                    if let Some(socket) = self.table.get(endpoint) {
                        socket.waker.wake_by_ref();
                    }
                }
                Action::Dial(link, upstream) => {
                    let dialer = self.dialer.clone();
                    let dial = self.dials.spawn(async move { (link, dialer.dial(&upstream).await) });
                    self.dialling.insert(link, dial);
                }
                Action::Close(endpoint) => self.close(endpoint),
                Action::Reset(endpoint) => self.table.remove(endpoint).into_iter().for_each(|it| it.stream.reset()),
            }
        }
    }

    fn close(&mut self, endpoint: Endpoint) {
        if let Endpoint::Link(link) = endpoint
            && let Some(dial) = self.dialling.remove(link)
        {
            dial.abort();
        }
        let Some(Socket { mut stream, write_state, may_send_more, load, .. }) = self.table.remove(endpoint) else {
            return;
        };
        drop(load);
        let finished = stream.try_finish(&mut Context::from_waker(Waker::noop())) && !may_send_more;
        if !finished && write_state != WriteState::Failed && self.lingering.len() < MAX_LINGERING {
            self.lingering.spawn(async move {
                let _ = tokio::time::timeout(LINGER, stream.linger()).await;
            });
        }
    }

    /// Takes in the dials that have ended. True if there were any, and so there may be new actions.
    pub fn poll_tasks(&mut self, cx: &mut Context) -> bool {
        while self.is_lingering() && self.lingering.poll_join_next(cx).is_ready() {}
        let mut any = false;
        while !self.dials.is_empty()
            && let Poll::Ready(Some(joined)) = self.dials.poll_join_next(cx)
        {
            let Ok((link, outcome)) = joined else { continue };
            if self.dialling.remove(link).is_none() {
                continue;
            }
            any = true;
            match outcome {
                Ok(Dialled { stream, local }) => {
                    self.add(Endpoint::Link(link), stream, None);
                    self.core.connected(link, local);
                }
                Err(error) => self.core.ended(Endpoint::Link(link), &error.to_string()),
            }
        }
        any
    }

    pub fn is_lingering(&self) -> bool {
        !self.lingering.is_empty()
    }
}
