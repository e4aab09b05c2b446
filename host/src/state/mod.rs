//! The channel-state core. Bytes, events and the time go in; bytes, actions and a deadline come out.
#![allow(unused_variables, dead_code)]

mod census;
mod metrics;
pub mod policy;
pub mod report;
mod settings;
mod shared;

use std::io::IoSlice;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use census::Census;
pub use metrics::Metrics;
pub use policy::{Peer, Policy};
pub use report::Tapped;
pub use settings::*;
pub use shared::{Shared, Upstream};

/// The time since a moment that all workers agree on.
pub type Time = Duration;

slotmap::new_key_type! {
    pub struct ClientId;
    pub struct LinkId;
}

/// One socket. Calls that name one which has been closed do nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Endpoint {
    Client(ClientId),
    Link(LinkId),
}

#[derive(Clone, Debug)]
pub enum Action {
    /// Answer with `connected` or `ended`. The core times the dial out, with `Close`.
    Dial(LinkId, Arc<Upstream>),
    /// Its output is no longer empty. Not repeated until all of it has been `sent`.
    Write(Endpoint),
    /// `may_read` said no, and may now say yes.
    Read(Endpoint),
    /// The core has forgotten it: drop the socket or the dial.
    Close(Endpoint),
}

pub struct Core<P> {
    policy: P,
}

impl<P: Policy> Core<P> {
    pub fn new(settings: Arc<Settings>, shared: Arc<Shared>, policy: P, seed: u64) -> Self { todo!() }
    /// Sets the time for the calls that follow, and runs what is due.
    pub fn advance(&mut self, now: Time) { todo!() }
    pub fn next_deadline(&self) -> Option<Time> { todo!() }
    pub fn next_action(&mut self) -> Option<Action> { todo!() }
    /// Publishes counters and enforces the total buffer limit. Call it before the turn's last actions.
    pub fn end_turn(&mut self) { todo!() }
    pub fn accept(&mut self, peer: Peer) -> ClientId { todo!() }
    pub fn connected(&mut self, link: LinkId, local: Option<SocketAddr>) { todo!() }
    /// Ask before each read. After a no, an `Action::Read` follows when it is worth asking again.
    pub fn may_read(&mut self, from: Endpoint) -> bool { todo!() }
    /// Takes all of `bytes`.
    pub fn receive(&mut self, from: Endpoint, bytes: &[u8]) { todo!() }
    /// Fills `slices` with the start of the output, and returns how many it used.
    pub fn output<'a>(&'a self, to: Endpoint, slices: &mut [IoSlice<'a>]) -> usize { todo!() }
    pub fn output_len(&self, to: Endpoint) -> usize { todo!() }
    pub fn sent(&mut self, to: Endpoint, count: usize) { todo!() }
    /// A write failed. Output is dropped from now on; keep reading until the input ends.
    pub fn write_failed(&mut self, to: Endpoint) { todo!() }
    /// The input ended or the dial failed. No `Close` follows.
    pub fn ended(&mut self, endpoint: Endpoint, reason: &str) { todo!() }
    pub fn reconfigure(&mut self, settings: Arc<Settings>) { todo!() }
    /// Changes the policy between two events.
    pub fn change_policy<T>(&mut self, change: impl FnOnce(&mut P) -> T) -> T { todo!() }
    /// Lets confirms in flight arrive, closes clients with 320, then closes links. Idempotent.
    pub fn shut_down(&mut self) { todo!() }
    /// Shut down, with nothing left open.
    pub fn is_finished(&self) -> bool { todo!() }
    /// Closes a client with 320, if it is on this worker.
    pub fn close_client(&mut self, id: u64) -> bool { todo!() }
    /// Moves clients off the upstreams whose `draining` flag is set.
    pub fn drain_upstreams(&mut self) { todo!() }
    pub fn client_reports(&self, after: u64, limit: usize) -> Vec<report::ClientReport> { todo!() }
    pub fn link_reports(&self) -> Vec<report::LinkReport> { todo!() }
    pub fn consumer_reports(&self) -> Vec<report::ConsumerReport> { todo!() }
    pub fn set_tapping(&mut self, on: bool) { todo!() }
    /// The frames seen since the last call, and how many more there were no room for.
    pub fn take_tapped(&mut self) -> (Vec<Tapped>, u64) { todo!() }
}
