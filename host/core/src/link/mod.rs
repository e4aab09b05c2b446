//! The proxy's connection to a broker, and the lanes (broker-side channels) on it.

mod alarm;
mod handshake;
mod input;
mod lane;
mod lifecycle;
mod retire;
mod spare;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use super::journal::Name;
use super::socket::{Actions, Socket};
use super::{ClientId, LaneId, PoolId, Time, Upstream};
use crate::frame::Method;

pub use handshake::capabilities;
pub use lane::{Awaited, Lane, LaneState, Owner};

/// Output past this stops us reading from the clients that publish to the link. It is two reads'
/// worth, so that the socket never runs dry while they are resumed.
const CONGESTED_BYTES: usize = 512 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkState {
    Connecting,
    AwaitingStart,
    /// Dialled for its greeting, and waiting for a login to use it.
    Parked,
    AwaitingTune,
    /// Dialled to check a password, and waiting for a vhost.
    Authenticated,
    AwaitingOpenOk,
    Open,
    /// We have sent connection.close.
    Closing,
    /// Only its last output remains.
    Ended,
}

/// Who shares a link. An alarm blocks whoever publishes, so consumers are kept apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Class {
    #[default]
    Publishers,
    Consumers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Dialled because clients wait for any link.
    Awaited,
    /// Dialled ahead of need, or to see whether an upstream is back.
    Spare,
    Idle,
    Shared(Class),
    Private(ClientId),
    /// Its owner is done with it, and its last lanes are closing.
    Retiring,
}

pub struct Link {
    pub serial: u64,
    pub socket: Socket,
    pub upstream: Arc<Upstream>,
    pub local_address: Option<SocketAddr>,
    /// None until a login takes over a link that was dialled for a greeting.
    pub pool: Option<PoolId>,
    pub state: LinkState,
    pub role: Role,
    pub since: Time,
    pub heard_at: Time,
    /// Of the dial, the idle time, the drain or the close.
    pub deadline: Time,
    /// It holds its upstream's gate.
    pub probing: bool,
    pub offers_plain: bool,
    /// It logged in with its owner's updated secret, which proves nothing about the pool's password.
    pub uses_secret: bool,
    /// The connection name that it shows in the broker, if it is a client's.
    pub label: Option<Name>,
    pub channel_max: u16,
    /// By number, from 1.
    lanes: Vec<Option<LaneId>>,
    free_numbers: VecDeque<u16>,
    /// Without the spare.
    pub lane_count: usize,
    /// Lanes that still have an owner.
    pub owned_lanes: usize,
    /// An open lane that nobody has used.
    spare: Option<LaneId>,
    spare_until: Time,
    /// It has had an exclusive queue or an updated secret, and so serves nobody else.
    pub tainted: bool,
    pub blocked: bool,
    /// Its owner, if it was private when it was blocked. Any other blocked link holds up its pool.
    pub blocks_only: Option<ClientId>,
    pub draining: bool,
    pub saturated_until: Time,
    pub flooder: Option<LaneId>,
    /// Clients that wait for its output to shrink.
    pub stalled: Vec<ClientId>,
}

impl Link {
    pub fn new(serial: u64, socket: Socket, upstream: Arc<Upstream>, now: Time, deadline: Time) -> Self {
        Self {
            serial,
            socket,
            upstream,
            local_address: None,
            pool: None,
            state: LinkState::Connecting,
            role: Role::Spare,
            since: now,
            heard_at: now,
            deadline,
            probing: false,
            offers_plain: true,
            uses_secret: false,
            label: None,
            channel_max: 0,
            lanes: Vec::new(),
            free_numbers: VecDeque::new(),
            lane_count: 0,
            owned_lanes: 0,
            spare: None,
            spare_until: Time::ZERO,
            tainted: false,
            blocked: false,
            blocks_only: None,
            draining: false,
            saturated_until: Time::ZERO,
            flooder: None,
            stalled: Vec::new(),
        }
    }

    /// Nothing is sent on a link after its close.
    pub fn send(&mut self, actions: &mut Actions, channel: u16, method: &Method) {
        if self.state == LinkState::Open {
            self.socket.send(actions, channel, method);
        }
    }

    pub fn is_dialling(&self) -> bool {
        !matches!(self.state, LinkState::Open | LinkState::Closing | LinkState::Ended)
    }

    /// It waits half-way through its handshake for someone to want it.
    pub fn is_parked(&self) -> bool {
        matches!(self.state, LinkState::Parked | LinkState::Authenticated)
    }

    #[inline]
    pub fn is_calm(&self, now: Time) -> bool {
        !self.blocked && !self.draining && !self.is_saturated(now)
    }

    /// A flood that the broker has stopped reading sends nothing more, and is a flood all the same.
    #[inline]
    pub fn is_saturated(&self, now: Time) -> bool {
        self.saturated_until > now || self.is_congested()
    }

    #[inline]
    pub fn is_congested(&self) -> bool {
        self.socket.outbox.len() > CONGESTED_BYTES
    }

    /// `cap` is the operator's limit for a shared link.
    pub fn has_room(&self, cap: u16) -> bool {
        self.lane_count < self.capacity(cap)
    }

    fn capacity(&self, cap: u16) -> usize {
        self.channel_max.min(cap.max(1)).into()
    }

    #[inline]
    pub fn lane(&self, number: u16) -> Option<LaneId> {
        *self.lanes.get(usize::from(number).checked_sub(1)?)?
    }

    pub fn lane_ids(&self) -> Vec<LaneId> {
        self.lanes.iter().flatten().copied().collect()
    }

    /// Gives a new lane its number. It is the spare until it is taken.
    fn add_spare(&mut self, id: LaneId) -> u16 {
        let number = self.free_numbers.pop_front().unwrap_or_else(|| {
            self.lanes.push(None);
            self.lanes.len() as u16
        });
        self.lanes[usize::from(number - 1)] = Some(id);
        self.spare = Some(id);
        number
    }

    fn take_spare(&mut self) {
        self.lane_count += usize::from(self.spare.take().is_some());
    }

    fn remove_lane(&mut self, number: u16) {
        if self.spare == self.lane(number) {
            self.take_spare();
        }
        self.lanes[usize::from(number - 1)] = None;
        self.free_numbers.push_back(number);
        self.lane_count -= 1;
    }
}
