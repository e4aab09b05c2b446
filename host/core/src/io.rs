//! Bytes in and out, and the backpressure between sockets.

use std::io::IoSlice;
use std::sync::atomic::Ordering::Relaxed;

use super::client::{Notice, Phase};
use super::link::{LinkState, Role};
use super::policy::{Cause, Direction};
use super::socket::Socket;
use super::timers::Timer;
use super::{ClientId, Core, Endpoint, LinkId, Policy, TRIM_EVERY, Work, buffer};
use crate::frame::{Frame, Method, PREFIX_LEN, Parsed, code};

/// Unsent deliveries past this stop us reading a private link, which is how its broker is slowed.
const DELIVERY_WINDOW: usize = 512 * 1024;
/// A client that holds less is never the one to go when memory runs short.
const HARMLESS_BYTES: usize = 64 * 1024;

impl<P: Policy> Core<P> {
    #[inline]
    fn socket(&self, endpoint: Endpoint) -> Option<&Socket> {
        match endpoint {
            Endpoint::Client(id) => {
                self.census.clients.get(id).filter(|client| client.connected).map(|client| &client.socket)
            }
            Endpoint::Link(id) => self.links.get(id).map(|link| &link.socket),
        }
    }

    #[inline]
    fn socket_mut(&mut self, endpoint: Endpoint) -> Option<&mut Socket> {
        match endpoint {
            Endpoint::Client(id) => {
                self.census.clients.get_mut(id).filter(|client| client.connected).map(|client| &mut client.socket)
            }
            Endpoint::Link(id) => self.links.get_mut(id).map(|link| &mut link.socket),
        }
    }

    /// Takes all of `bytes`.
    pub fn receive(&mut self, from: Endpoint, bytes: &[u8]) {
        let Some(socket) = self.socket_mut(from) else { return };
        socket.silent_ticks = 0;
        if let Endpoint::Link(id) = from {
            self.links[id].heard_at = self.now;
        }
        match from {
            Endpoint::Client(id) if self.census.clients[id].phase == Phase::Handshake => {
                self.handshake_input(id, bytes)
            }
            _ => self.feed(from, bytes),
        }
        self.run();
    }

    /// Whole frames are handled where they lie. Only one that straddles two reads is copied.
    pub(super) fn feed(&mut self, from: Endpoint, mut bytes: &[u8]) {
        let Some(socket) = self.socket_mut(from) else { return };
        let mut partial = std::mem::take(&mut socket.partial);
        while !partial.is_empty() && !bytes.is_empty() {
            let missing = match Frame::parse(&partial, u32::MAX) {
                Ok(Parsed::Missing(missing)) => missing,
                _ => bytes.len(),
            };
            let piece;
            (piece, bytes) = bytes.split_at(missing.min(bytes.len()));
            partial.extend_from_slice(piece);
            if self.handle_frames(from, &partial).is_empty() {
                partial.clear();
            }
        }
        let rest = self.handle_frames(from, bytes);
        if partial.is_empty() {
            buffer::recycle(std::mem::take(&mut partial));
        }
        if !rest.is_empty() {
            let missing = if let Ok(Parsed::Missing(missing)) = Frame::parse(rest, u32::MAX) { missing } else { 0 };
            partial = buffer::take_snug((rest.len() + missing).clamp(PREFIX_LEN, buffer::LARGE));
            partial.extend_from_slice(rest);
        }
        if let Some(socket) = self.socket_mut(from) {
            socket.partial_charge.set(partial.len());
            socket.partial = partial;
        }
    }

    /// Returns the start of a frame that is not whole.
    #[inline]
    fn handle_frames<'a>(&mut self, from: Endpoint, mut bytes: &'a [u8]) -> &'a [u8] {
        while !bytes.is_empty() {
            let rest = match from {
                Endpoint::Client(id) => self.client_input(id, bytes),
                Endpoint::Link(id) => self.link_input(id, bytes),
            };
            match rest {
                Some(rest) => bytes = rest,
                None => break,
            }
        }
        bytes
    }

    /// Ask before each read. After a no, an `Action::Read` follows when it is worth asking again.
    pub fn may_read(&mut self, from: Endpoint) -> bool {
        let may = self.socket(from).is_some()
            && match from {
                Endpoint::Client(id) => self.may_read_client(id),
                Endpoint::Link(id) => self.may_read_link(id),
            };
        self.socket_mut(from).into_iter().for_each(|socket| socket.paused = !may);
        may
    }

    fn may_read_client(&self, id: ClientId) -> bool {
        let (client, limits) = (&self.census.clients[id], &self.settings.limits);
        match client.phase {
            Phase::Handshake => return client.handshake.as_ref().is_none_or(|handshake| !handshake.is_full()),
            Phase::Draining => return false,
            Phase::Leaving | Phase::Dismissed | Phase::Done => return true,
            Phase::Open | Phase::Salvaging => {}
        }
        let memory_is_short = || self.buffered_in_all() > limits.buffer_total / 2;
        if client.backlog_bytes > limits.buffer_per_client
            || client.unread_replies > limits.buffer_per_client
            || (client.backlog_bytes > 0 && memory_is_short())
        {
            return false;
        }
        let link = client.stalled_on.and_then(|link| self.links.get(link));
        !link.is_some_and(|link| link.is_congested() && link.state == LinkState::Open)
    }

    fn may_read_link(&self, id: LinkId) -> bool {
        let link = &self.links[id];
        let Role::Private(client) = link.role else { return true };
        let client = &self.census.clients[client];
        let window = DELIVERY_WINDOW.min(self.settings.limits.buffer_per_client);
        !client.is_present() || link.socket.mute || client.socket.outbox.len() + client.parked_bytes <= window
    }

    pub(super) fn stall(&mut self, id: ClientId, link: LinkId) {
        if self.census.clients[id].stalled_on.replace(link) != Some(link) {
            self.links[link].stalled.push(id);
        }
    }

    pub(super) fn release_stalled(&mut self, link: LinkId) {
        for id in std::mem::take(&mut self.links[link].stalled) {
            let Some(client) = self.census.clients.get_mut(id) else { continue };
            // Each gets one read now, whoever fills the link first. That is what shares it fairly.
            client.stalled_on = None;
            if client.backlog_bytes > 0 {
                self.wake(id);
            }
            self.resume_reading(id);
        }
    }

    /// Something that kept us from reading the client or its private link may have ended.
    #[inline]
    pub(super) fn resume_reading(&mut self, id: ClientId) {
        let client = &mut self.census.clients[id];
        if client.socket.paused {
            if client.unread_replies <= self.settings.limits.buffer_per_client {
                client.resumed_at = self.now;
            }
            client.socket.resume(&mut self.actions);
        }
        if let Some(link) =
            client.private.filter(|&link| self.links[link].socket.paused).filter(|&link| self.may_read_link(link))
        {
            self.links[link].socket.resume(&mut self.actions);
        }
    }

    pub(super) fn send_to_client(&mut self, id: ClientId, channel: u16, method: &Method) {
        if self.tapped.is_some() {
            self.tap(id, channel, Direction::ToClient, &method.to_vec(), None);
        }
        let client = &mut self.census.clients[id];
        let before = client.socket.outbox.len();
        if before == 0 {
            client.wrote_at = self.now;
        }
        client.socket.send(&mut self.actions, channel, method);
        client.unread_replies += client.socket.outbox.len() - before;
    }

    /// Fills `slices` with the start of the output, and returns how many it used.
    pub fn output<'a>(&'a self, to: Endpoint, slices: &mut [IoSlice<'a>]) -> usize {
        self.socket(to).map_or(0, |socket| socket.outbox.slices(slices))
    }

    pub fn output_len(&self, to: Endpoint) -> usize {
        self.socket(to).map_or(0, |socket| socket.outbox.len())
    }

    pub fn sent(&mut self, to: Endpoint, count: usize) {
        let Some(socket) = self.socket_mut(to) else { return };
        socket.outbox.consume(count);
        let left = socket.outbox.len();
        match to {
            Endpoint::Client(id) => {
                let client = &mut self.census.clients[id];
                client.unread_replies = client.unread_replies.saturating_sub(count).min(left);
                client.wrote_at = self.now;
                if left == 0 && client.phase == Phase::Done {
                    self.work.push_back(Work::Client(id));
                }
                self.resume_reading(id);
            }
            Endpoint::Link(id) if left == 0 && self.links[id].state == LinkState::Ended => {
                self.drop_link(id, &Cause::Drained)
            }
            Endpoint::Link(id) if !self.links[id].stalled.is_empty() && !self.links[id].is_congested() => {
                self.release_stalled(id)
            }
            Endpoint::Link(_) => {}
        }
        self.run();
    }

    /// A write failed. Output is dropped from now on; keep reading until the input ends.
    pub fn write_failed(&mut self, to: Endpoint) {
        let Some(socket) = self.socket_mut(to) else { return };
        socket.silence();
        match to {
            Endpoint::Client(id) => {
                self.census.clients[id].channel_ids().into_iter().for_each(|channel| self.stop_consumers(channel))
            }
            Endpoint::Link(id) => self.links[id].socket.resume(&mut self.actions),
        }
        self.sent(to, 0);
    }

    /// The input ended or the dial failed. No `Close` follows.
    pub fn ended(&mut self, endpoint: Endpoint, reason: &str) {
        match endpoint {
            _ if self.socket(endpoint).is_none() => {}
            Endpoint::Client(id) => self.client_disconnected(id),
            Endpoint::Link(id) => self.link_disconnected(id, &Cause::Dropped(reason.into())),
        }
        self.run();
    }

    /// Publishes counters and enforces the total buffer limit. Call it before the turn's last actions.
    pub fn end_turn(&mut self) {
        self.shared.metrics.absorb(std::mem::take(&mut self.tally));
        let held = buffer::held();
        // Small changes are not worth a shared write, but the figure must come to rest at the truth.
        if held.abs_diff(self.reported_bytes) > HARMLESS_BYTES {
            self.report_held_bytes();
        }
        if !self.trimming && (self.reported_bytes > 0 || !self.toll.is_empty() || buffer::has_surplus()) {
            self.trimming = true;
            self.timers.arm(Timer::TrimBuffers, self.now + TRIM_EVERY);
        }
        if held > HARMLESS_BYTES && self.shared.buffered.load(Relaxed) > self.settings.limits.buffer_total {
            self.shed_largest_client(held);
        }
    }

    /// Over all workers, with what this one has not reported yet.
    pub(super) fn buffered_in_all(&self) -> usize {
        (self.shared.buffered.load(Relaxed) + buffer::held()).saturating_sub(self.reported_bytes)
    }

    pub(super) fn report_held_bytes(&mut self) {
        let held = buffer::held();
        let change = held.wrapping_sub(std::mem::replace(&mut self.reported_bytes, held));
        self.shared.buffered.fetch_add(change, Relaxed);
        self.shared.metrics.buffered_bytes.add(change as i64);
    }

    /// Memory is taken back from whoever holds the most, so that the others need not notice.
    fn shed_largest_client(&mut self, held: usize) {
        let fair_share = self.settings.limits.buffer_total / self.shared.workers.load(Relaxed).max(1);
        if held <= fair_share || self.now < self.shed_at {
            return;
        }
        self.shed_at = self.now + std::time::Duration::from_millis(1);
        // A whole message is on its way out and its sender is not being read, so it grows no further.
        let growing = |client: &super::client::Client| client.buffered_bytes() - client.backlog_bytes;
        let largest = self.census.clients.iter().map(|(id, client)| (growing(client), id)).max();
        let Some((_, id)) = largest.filter(|&(bytes, _)| bytes > HARMLESS_BYTES) else { return };
        let unread = self.census.clients[id].socket.outbox.len() > HARMLESS_BYTES;
        self.dismiss(id, &Notice::general(code::RESOURCE_ERROR, "the proxy holds more than limits.buffer_total"));
        if unread {
            self.hang_up(id);
        } else {
            let client = &mut self.census.clients[id];
            client.garbled = true;
            client.socket.partial = bytes::BytesMut::new();
            client.socket.partial_charge.set(0);
        }
        self.run();
        self.report_held_bytes();
    }
}
