//! What the core knows of one socket: its buffers and its heartbeat.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::BytesMut;

use super::buffer::{Charge, Outbox};
use super::{Action, Endpoint, Time};
use crate::frame::{self, FRAME_END, Frame, Kind, Method, OVERHEAD, PREFIX_LEN};

pub type Actions = VecDeque<Action>;

pub struct Socket {
    pub endpoint: Endpoint,
    pub outbox: Outbox,
    /// The start of a frame whose end has not arrived.
    pub partial: BytesMut,
    pub partial_charge: Charge,
    pub frame_max: u32,
    /// Writes go nowhere: one failed, or the socket is closed.
    pub mute: bool,
    /// The last `may_read` said no.
    pub paused: bool,
    /// Ticks of the heartbeat timer since the last byte came in.
    pub silent_ticks: u8,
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
            frame_max,
            mute: false,
            paused: false,
            silent_ticks: 0,
            heartbeat: 0,
            next_tick: Time::MAX,
        }
    }

    #[inline]
    pub fn write(&mut self, actions: &mut Actions, fill: impl FnOnce(&mut Outbox)) {
        if self.mute {
            return;
        }
        if self.outbox.is_empty() {
            actions.push_back(Action::Write(self.endpoint));
        }
        fill(&mut self.outbox);
    }

    pub fn send(&mut self, actions: &mut Actions, channel: u16, method: &Method) {
        // Only a table makes a method longer than this, and then the buffer grows.
        const USUAL_LEN: usize = 1024;
        self.write(actions, |outbox| {
            outbox.write(USUAL_LEN, |out| {
                let start = out.len();
                out.extend_from_slice(&[0; PREFIX_LEN]);
                method.encode(out);
                let prefix = frame::prefix(Kind::Method, channel, out.len() - start - PREFIX_LEN);
                out[start..start + PREFIX_LEN].copy_from_slice(&prefix);
                out.extend_from_slice(&[FRAME_END]);
            });
        });
    }

    pub fn send_bytes(&mut self, actions: &mut Actions, bytes: &[u8]) {
        self.write(actions, |outbox| outbox.write(bytes.len(), |out| out.extend_from_slice(bytes)));
    }

    pub fn silence(&mut self) {
        self.mute = true;
        self.outbox.clear();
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
            self.write(actions, |outbox| outbox.write(OVERHEAD, |out| beat.encode(out)));
        }
    }

    fn schedule_tick(&mut self, now: Time) {
        // Ticks fall on a grid, so that many idle clients share one wake-up.
        let grid = if self.heartbeat < 20 { 100 } else { 1000 };
        let due = now.as_millis() as u64 + u64::from(self.heartbeat) * 500;
        self.next_tick = if self.heartbeat == 0 { Time::MAX } else { Duration::from_millis(due - due % grid) };
    }
}
