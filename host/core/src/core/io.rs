//! The calls by which bytes come in and go out.

use std::io::IoSlice;
use std::net::SocketAddr;

use super::{Core, Policy};
use bytes::BytesMut;

use crate::buffer;
use crate::channel::Channel;
use crate::client::Client;
use crate::frame;
use crate::id::{ClientId, Endpoint, LinkId, Task};
use crate::link::LinkState;
use crate::memory::Growth;
use crate::policy::{Cause, Peer};
use crate::session::Phase;
use crate::socket::Socket;

/// Sockets past `limits.clients` that are kept for long enough to be told why they are refused.
const REFUSAL_ROOM: usize = 1024;

impl<P: Policy> Core<P> {
    pub fn accept(&mut self, peer: Peer) -> ClientId {
        let id = self.clients.accept(peer, &mut self.cx);
        let has_memory = self.cx.budget.levels().admits_socket();
        if !has_memory {
            tracing::warn!("dropping a new connection: limits.buffer_total leaves no memory for it");
        }
        let sockets = self.clients.len().saturating_sub(self.callers.connected());
        if self.cx.stopping || !has_memory || sockets > self.cx.limits().clients.saturating_add(REFUSAL_ROOM) {
            self.with_client(id, Client::hang_up);
            self.run();
        }
        id
    }

    /// Whether there is memory for a TLS handshake, which comes before `accept`.
    pub fn has_memory_for_handshake(&self, under_way: usize) -> bool {
        self.cx.has_memory_for(Growth::at(under_way))
    }

    /// A dial has led to a socket.
    pub fn connected(&mut self, id: LinkId, local_address: Option<SocketAddr>) {
        if self.is_connected(Endpoint::Link(id)) {
            self.pools.links_mut()[id].connected(local_address, &mut self.cx);
        }
    }

    #[inline]
    fn socket(&self, endpoint: Endpoint) -> Option<&Socket> {
        self.is_connected(endpoint).then(|| match endpoint {
            Endpoint::Client(id) => self.clients[id].session().socket(),
            Endpoint::Link(id) => self.pools.links()[id].socket(),
        })
    }

    #[inline]
    fn socket_mut(&mut self, endpoint: Endpoint) -> Option<&mut Socket> {
        self.is_connected(endpoint).then(|| match endpoint {
            Endpoint::Client(id) => self.clients[id].session_mut().socket_mut(),
            Endpoint::Link(id) => self.pools.links_mut()[id].socket_mut(),
        })
    }

    /// Call it before each read, and read no more than it says. 0 pauses the socket, and an `Action::Read` follows when
    /// it is worth asking again.
    pub fn request_read(&mut self, from: Endpoint) -> usize {
        self.cx.budget.refresh();
        let links = self.pools.links();
        let may = match from {
            _ if !self.is_connected(from) => return 0,
            Endpoint::Client(id) => self.clients[id].may_read(links, &self.cx),
            Endpoint::Link(id) => {
                let owner = links[id].owner().map(|owner| self.clients[owner].session());
                owner.is_none_or(|owner| links.may_read_private(id, owner, &self.cx))
            }
        };
        let most = if may {
            self.ration(from).min(self.cx.budget.longest_read())
        } else {
            self.lines.leave(from);
            0
        };
        match from {
            Endpoint::Client(id) => self.clients[id].session_mut().socket_mut().set_paused(most == 0),
            Endpoint::Link(id) => self.pools.links_mut()[id].set_paused(most == 0),
        }
        most
    }

    /// Takes all of `bytes`.
    pub fn receive(&mut self, from: Endpoint, bytes: &[u8]) {
        let Some(socket) = self.socket_mut(from) else { return };
        socket.heard(bytes.len());
        match from {
            Endpoint::Client(id) if self.clients[id].is_in_handshake() => {
                self.with_client(id, |client, env| client.receive_handshake(bytes, env));
            }
            Endpoint::Client(_) => self.feed(from, bytes),
            Endpoint::Link(id) => {
                self.pools.links_mut()[id].heard(self.cx.now);
                self.feed(from, bytes);
            }
        }
        if self.lines.turn(from).is_some() {
            let need = if self.is_connected(from) { self.need(from) } else { Default::default() };
            self.lines.note_read(from, bytes.len(), need);
        }
        self.run();
    }

    /// Whole frames are handled where they lie. Only one that straddles two reads is copied.
    pub(super) fn feed(&mut self, from: Endpoint, mut bytes: &[u8]) {
        let Some(mut partial) = self.socket_mut(from).map(Socket::take_partial) else { return };
        while !partial.is_empty() && !bytes.is_empty() {
            let piece;
            let missing = frame::missing(&partial).unwrap_or(bytes.len());
            (piece, bytes) = bytes.split_at(missing.min(bytes.len()));
            let frame_len = partial.len() + missing;
            extend(&mut partial, piece, frame_len);
            if self.handle_frames(from, &partial).is_empty() {
                partial.clear();
            }
        }
        let rest = self.handle_frames(from, bytes);
        if partial.is_empty() {
            buffer::recycle(std::mem::take(&mut partial));
        }
        if !rest.is_empty() {
            extend(&mut partial, rest, rest.len() + frame::missing(rest).unwrap_or(0));
        }
        if let Some(socket) = self.socket_mut(from) {
            socket.keep_partial(partial);
        }
    }

    /// Returns the start of a frame that is not whole.
    fn handle_frames<'a>(&mut self, from: Endpoint, mut bytes: &'a [u8]) -> &'a [u8] {
        match from {
            Endpoint::Client(id) => while !bytes.is_empty() && self.client_input(id, &mut bytes) {},
            Endpoint::Link(id) => while !bytes.is_empty() && self.link_input(id, &mut bytes) {},
        }
        bytes
    }

    /// Fills `slices` with the start of the output, and returns how many it used.
    pub fn output<'a>(&'a self, to: Endpoint, slices: &mut [IoSlice<'a>]) -> usize {
        self.socket(to).map_or(0, |socket| socket.output(slices))
    }

    pub fn output_len(&self, to: Endpoint) -> usize {
        self.socket(to).map_or(0, Socket::unsent)
    }

    pub fn sent(&mut self, to: Endpoint, count: usize) {
        match to {
            _ if !self.is_connected(to) => return,
            Endpoint::Client(id) => {
                let session = self.clients[id].session_mut();
                session.sent(count, self.cx.now);
                if session.socket().unsent() == 0 && session.phase() == Phase::Done {
                    self.cx.schedule(Task::Client(id));
                }
                self.pools.links_mut().resume_reading(session, &mut self.cx);
            }
            Endpoint::Link(id) => {
                let link = &mut self.pools.links_mut()[id];
                link.socket_mut().sent(count);
                if link.socket().unsent() == 0 && link.state() == LinkState::Ended {
                    self.drop_link(id, &Cause::Drained);
                } else if !link.is_full(&self.cx) {
                    self.pools.links_mut().release_stalled(id, &mut self.clients, &mut self.cx);
                }
            }
        }
        self.run();
    }

    /// A write failed. Output is dropped from now on; keep reading until the input ends.
    pub fn write_failed(&mut self, to: Endpoint) {
        let Some(socket) = self.socket_mut(to) else { return };
        socket.stop_writing();
        match to {
            Endpoint::Client(id) => self.with_client(id, |it, env| it.with_each_channel(env, Channel::stop_consumers)),
            Endpoint::Link(id) => self.pools.links_mut()[id].socket_mut().resume(&mut self.cx.actions),
        }
        self.sent(to, 0);
    }

    /// The input ended or the dial failed. No `Close` follows.
    pub fn ended(&mut self, endpoint: Endpoint, reason: &str) {
        self.lines.leave(endpoint);
        match endpoint {
            _ if !self.is_connected(endpoint) => {}
            Endpoint::Client(id) => self.with_client(id, |client, env| client.vanish(reason, env)),
            Endpoint::Link(id) => self.link_disconnected(id, &Cause::Dropped(reason.into())),
        }
        self.run();
    }
}

/// Adds to the start of a frame.
fn extend(partial: &mut BytesMut, piece: &[u8], frame_len: usize) {
    buffer::grow(partial, piece.len(), frame_len);
    partial.extend_from_slice(piece);
}
