//! The control socket. A caller sends one request as a line of JSON and reads one reply, or for a
//! tap a stream of them. The protocol is private: `--json` is the interface for scripts.

mod callers;
mod client;
mod session;
mod socket;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use client::{Connection, ask_for_socket};
pub(super) use session::{answer_with, reply_line};
pub use socket::{ControlSocket, SERVICE_PATH, default_path, remove_old_socket};

use super::plugins::PluginRequest;
use super::{cutover, events, recording, tap};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    Clients,
    Links,
    Consumers,
    Close {
        client: u64,
    },
    Drain {
        upstream: String,
        undo: bool,
    },
    Rebalance,
    /// Answered with the first report. The cutover goes on without the caller.
    Cutover(cutover::Order),
    Cutovers,
    Events(events::Query),
    /// With the time after which the caller will ask again.
    Overview(std::time::Duration),
    Reload,
    ReloadResettingPlugins,
    Tap(tap::Filter),
    /// After the reply come the lines of the file.
    Record(recording::Order),
    /// From a successor. It is answered at once, and again when this process ends.
    Handover,
    Plugin(PluginRequest),
    /// Answered with the descriptor of the listening socket at this address. A process sends this
    /// to its predecessor, which may be an older version.
    Socket(String),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply<T = Value> {
    Ok(T),
    Error(String),
}
