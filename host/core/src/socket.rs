//! What the core knows of one socket: its buffers and its heartbeat.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;

use crate::batch::Batch;
use crate::buffer::Outbox;
use crate::charge::{Charge, ToBrokerCount};
use crate::frame::{self, FRAME_END, Frame, Kind, Method, OVERHEAD, PREFIX_LEN};
use crate::id::{Endpoint, LinkId, Time};
use crate::message::{Content, Unfinished};
use crate::upstream::Upstream;

/// What the core asks of whoever owns the real sockets.
#[derive(Clone, Debug)]
pub enum Action {
    /// Answer with `connected` or `ended`. The core times the dial out, with `Close`.
    Dial(LinkId, Arc<Upstream>),
    /// Its output is no longer empty. Not repeated until all of it has been `sent`.
    Write(Endpoint),
    /// `request_read` said no, and may now say yes.
    Read(Endpoint),
    /// The core has forgotten it: drop the socket or the dial.
    Close(Endpoint),
    /// The same, so that the peer's next write fails.
    Reset(Endpoint),
}

pub type Actions = VecDeque<Action>;

pub struct Socket {
    endpoint: Endpoint,
    outbox: Outbox,
    /// The start of a frame whose end has not arrived.
    partial: BytesMut,
    partial_charge: Charge,
    /// A client's input, or a link's output.
    to_broker: ToBrokerCount,
    frame_max: u32,
    /// These two wrap.
    received_in_all: u32,
    sent_in_all: u32,
    /// False once a write has failed or the socket is closed.
    writable: bool,
    /// The last `request_read` said no.
    paused: bool,
    /// Ticks of the heartbeat timer since the last byte came in.
    silent_ticks: u8,
    heartbeat: u16,
    next_tick: Time,
}

impl Socket {
    pub fn new(endpoint: Endpoint, frame_max: u32) -> Self {
        Self {
            endpoint,
            outbox: Outbox::default(),
            partial: BytesMut::new(),
            partial_charge: Charge::default(),
            to_broker: ToBrokerCount::default(),
            received_in_all: 0,
            sent_in_all: 0,
            frame_max,
            writable: true,
            paused: false,
            silent_ticks: 0,
            heartbeat: 0,
            next_tick: Time::MAX,
        }
    }

    #[inline]
    pub fn frame_max(&self) -> u32 {
        self.frame_max
    }

    pub fn set_frame_max(&mut self, frame_max: u32) {
        self.frame_max = frame_max;
    }

    #[inline]
    pub fn weight_to_broker(&self) -> usize {
        if matches!(self.endpoint, Endpoint::Link(_)) { self.outbox.weight() } else { self.partial_charge.bytes() }
    }

    #[inline]
    fn note_weight(&mut self) {
        if self.weight_to_broker() != self.to_broker.bytes() {
            self.to_broker.set(self.weight_to_broker());
        }
    }

    /// False if nothing is to be written.
    #[inline(always)]
    fn start_write(&self, actions: &mut Actions) -> bool {
        if self.writable && self.outbox.is_empty() {
            actions.push_back(Action::Write(self.endpoint));
        }
        self.writable
    }

    #[inline]
    fn write(&mut self, actions: &mut Actions, need: usize, fill: impl FnOnce(&mut BytesMut)) {
        if self.start_write(actions) {
            self.outbox.write(need, fill);
            self.note_weight();
        }
    }

    #[inline]
    pub fn send(&mut self, actions: &mut Actions, channel: u16, method: &Method) {
        // Only a table makes a method longer than this, and then the buffer grows.
        const USUAL_LEN: usize = 1024;
        self.write(actions, USUAL_LEN, |out| {
            let start = out.len();
            out.extend_from_slice(&[0; PREFIX_LEN]);
            method.encode(out);
            let prefix = frame::prefix(Kind::Method, channel, out.len() - start - PREFIX_LEN);
            out[start..start + PREFIX_LEN].copy_from_slice(&prefix);
            out.extend_from_slice(&[FRAME_END]);
        });
    }

    #[inline]
    pub fn send_content(&mut self, actions: &mut Actions, channel: u16, content: Content) {
        if self.start_write(actions) {
            content.write_to(&mut self.outbox, channel, self.frame_max);
            self.note_weight();
        }
    }

    /// Its frames are within `frame_max`.
    pub fn send_batch(&mut self, actions: &mut Actions, channel: u16, batch: &Batch, amend: impl FnMut(&mut [u8])) {
        if self.start_write(actions) {
            batch.write_to(&mut self.outbox, channel, amend);
            self.note_weight();
        }
    }

    pub fn send_bytes(&mut self, actions: &mut Actions, bytes: &[u8]) {
        self.write(actions, bytes.len(), |out| out.extend_from_slice(bytes));
    }

    /// The length of its output.
    #[inline]
    pub fn unsent(&self) -> usize {
        self.outbox.len()
    }

    pub fn output<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        self.outbox.slices(slices)
    }

    #[inline]
    pub fn sent(&mut self, count: usize) {
        self.sent_in_all = self.sent_in_all.wrapping_add(count as u32);
        self.outbox.consume(count);
        self.note_weight();
    }

    pub fn sent_in_all(&self) -> u32 {
        self.sent_in_all
    }

    pub fn received_in_all(&self) -> u32 {
        self.received_in_all
    }

    /// The memory that its output takes.
    pub fn output_weight(&self) -> usize {
        self.outbox.weight()
    }

    /// `messages` with the frame that has begun, which is most likely part of one of them.
    pub fn unfinished(&self, messages: Unfinished) -> Unfinished {
        let of_frame = if self.partial.is_empty() { 0 } else { frame::missing(&self.partial).unwrap_or(0) };
        let missing = messages.missing.saturating_sub(self.partial.len()).max(of_frame);
        Unfinished { held: messages.held + self.partial_charge.bytes(), missing }
    }

    #[cfg(test)]
    pub fn recount(&self) -> usize {
        self.outbox.recount() + self.partial.capacity()
    }

    #[inline]
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Drops its output, now and from now on.
    pub fn stop_writing(&mut self) {
        self.writable = false;
        self.outbox.clear();
        self.note_weight();
    }

    /// The bytes stay charged until `keep_partial`.
    #[inline]
    pub fn take_partial(&mut self) -> BytesMut {
        std::mem::take(&mut self.partial)
    }

    #[inline]
    pub fn keep_partial(&mut self, partial: BytesMut) {
        self.partial_charge.set(partial.capacity());
        self.partial = partial;
        self.note_weight();
    }

    pub fn drop_partial(&mut self) {
        self.keep_partial(BytesMut::new());
    }

    /// The real socket is gone.
    pub fn close(&mut self) {
        self.stop_writing();
        self.drop_partial();
        self.paused = false;
    }

    pub fn buffered_bytes(&self) -> usize {
        self.outbox.len() + self.partial.len()
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        self.paused
    }

    #[inline]
    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
    }

    pub fn resume(&mut self, actions: &mut Actions) {
        if std::mem::take(&mut self.paused) {
            actions.push_back(Action::Read(self.endpoint));
        }
    }

    pub fn start_heartbeat(&mut self, seconds: u16, now: Time) {
        self.heartbeat = seconds;
        self.schedule_tick(now);
    }

    #[inline]
    pub fn heard(&mut self, count: usize) {
        self.received_in_all = self.received_in_all.wrapping_add(count as u32);
        self.silent_ticks = 0;
    }

    /// In half heartbeat intervals.
    pub fn silent_for(&self) -> u8 {
        self.silent_ticks
    }

    /// `Time::MAX` without a heartbeat.
    pub fn next_tick(&self) -> Time {
        self.next_tick
    }

    /// Sends a heartbeat every half interval. Silence is not counted while we are not reading.
    pub fn tick(&mut self, actions: &mut Actions, now: Time) {
        if now < self.next_tick {
            return;
        }
        self.schedule_tick(now);
        self.silent_ticks = if self.paused { 0 } else { self.silent_ticks.saturating_add(1) };
        if self.outbox.is_empty() {
            let beat = Frame { kind: Kind::Heartbeat, channel: 0, payload: &[] };
            self.write(actions, OVERHEAD, |out| beat.encode(out));
        }
    }

    fn schedule_tick(&mut self, now: Time) {
        // Ticks fall on a grid, so that many idle clients share one wake-up.
        let grid = if self.heartbeat < 20 { 100 } else { 1000 };
        let due = now.as_millis() as u64 + u64::from(self.heartbeat) * 500;
        self.next_tick = if self.heartbeat == 0 { Time::MAX } else { Duration::from_millis(due - due % grid) };
    }
}
