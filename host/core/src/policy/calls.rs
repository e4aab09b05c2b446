//! What a policy asks of the broker itself, under a client's login.

use std::sync::Arc;
use std::time::Duration;

use super::client::{ClientInfo, Reply};
use super::tickets::Disposition;

pub struct Call {
    pub client: Arc<ClientInfo>,
    /// Calls with the same client and author are made in order, and fail together.
    pub author: u64,
    pub request: CallRequest,
    pub timeout: Duration,
    /// It is called once, unless the worker ends first.
    pub on_result: Box<dyn FnOnce(CallResult) + Send>,
}

pub enum CallRequest {
    /// The payload of a basic.get, or of a request that changes the topology.
    Method(Vec<u8>),
    Publish {
        message: OwnedMessage,
        mandatory: bool,
    },
    /// It is `Done` once it has been passed on.
    Settle {
        receipt: u64,
        disposition: Disposition,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OwnedMessage {
    pub exchange: Vec<u8>,
    pub routing_key: Vec<u8>,
    pub properties: Vec<u8>,
    pub body: Arc<Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CallResult {
    Done,
    Declared {
        queue: String,
        messages: u32,
        consumers: u32,
    },
    /// It is requeued unless it is settled within the call's timeout.
    Got {
        receipt: u64,
        redelivered: bool,
        message: OwnedMessage,
    },
    Empty,
    Nacked,
    Returned,
    Refused(Reply),
    /// It may or may not have been carried out.
    TimedOut,
}
