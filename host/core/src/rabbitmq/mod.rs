//! All that the core knows of RabbitMQ beyond the AMQP specification: what crashes it, what it says,
//! how long it takes, and where its versions differ.

pub mod deprecations;
pub mod errors;
pub mod hazards;
pub mod qos;
pub mod replies;
pub mod streams;
pub mod token;
mod version;

use std::time::Duration;

pub use version::Version;

use crate::frame::{Method, Table, TableBuilder, Value, flag};
use crate::policy::QueueTraits;

/// What libraries from before AMQP 0-9-1 send; RabbitMQ answers it all the same.
pub const OLD_PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x01\x01\x00\x09";
pub const DEFAULT_FRAME_MAX: u32 = 128 * 1024;
/// A content header is sent whole, however small frame_max is.
pub const LARGEST_PAYLOAD: u32 = 16 * 1024 * 1024;
/// In half intervals. It gives a silent client up after two to three intervals.
pub const HEARTBEAT_TIMEOUT: u8 = 6;
/// This user is let in from the broker's own machine only.
pub const LOOPBACK_USER: &str = "guest";

/// A harmless request. A channel answers in order, so the answer shows that it has handled all before.
pub const FENCE: Method = Method::ChannelFlow { flags: flag::FLOW_ACTIVE };
/// Its work on a message, in bytes of body.
pub const MESSAGE_COST: u64 = 512;

/// A channel buffers a burst of acks (3.10 and 4.2) or publishes (3.10) for a quorum queue, and drops
/// that buffer when it closes. No answer shows that the buffer is empty, so it is given this long.
pub const FLUSH_TIME: Duration = Duration::from_secs(1);
/// The same while a client waits. A pause of 100 ms was enough for acks on 3.10 and 4.2.
pub const SHORT_FLUSH_TIME: Duration = Duration::from_millis(250);
/// It begins to buffer at 32 unapplied commands.
pub const UNBUFFERED_COMMANDS: u32 = 16;
/// Settlements closer together than this are one burst.
pub const BURST_GAP: Duration = Duration::from_millis(200);

/// On 3.10, a channel that first publishes to a quorum queue while its leader is down nacks for as long
/// as that node stays down. This leaves time for the election before a new channel is tried.
pub const REOPEN_AFTER_NACK: Duration = Duration::from_millis(200);
/// For it to notice that a connection is dead (three heartbeats), or to elect a queue's leader.
pub const FAILOVER_TIME: Duration = Duration::from_secs(45);
/// A planned move does not wait for the reply to a request that is older.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

/// For it to free what a connection had exclusively, when it has closed that itself.
pub const UNLOCKED_WITHIN: Duration = Duration::from_secs(5);
/// For a quorum queue to be created or deleted. Meanwhile a passive declare finds it, but it has no
/// process, and a consume closes the connection with 541.
pub const QUEUE_SETTLES_WITHIN: Duration = Duration::from_secs(1);
/// For a connection that was closed to stop counting against a limit.
pub const CONNECTION_FREED_WITHIN: Duration = Duration::from_millis(100);

const CANCEL_NOTIFY: &str = "consumer_cancel_notify";
const BLOCKED_NOTIFY: &str = "connection.blocked";

/// The extensions that the proxy speaks on both sides.
pub fn capabilities() -> TableBuilder {
    let names = [
        "publisher_confirms",
        "exchange_exchange_bindings",
        "basic.nack",
        CANCEL_NOTIFY,
        BLOCKED_NOTIFY,
        "authentication_failure_close",
    ];
    names.iter().fold(TableBuilder::default(), |all, name| all.with(name, Value::Bool(true)))
}

/// What a broker announces of them.
pub fn server_capabilities() -> TableBuilder {
    capabilities().with("per_consumer_qos", Value::Bool(true))
}

/// From a client's properties: whether it may be sent basic.cancel.
pub fn understands_cancel(properties: Table) -> bool {
    has_capability(properties, CANCEL_NOTIFY)
}

/// The same for connection.blocked.
pub fn understands_blocked(properties: Table) -> bool {
    has_capability(properties, BLOCKED_NOTIFY)
}

/// For a client's `product`. Bunny retries when its socket is closed, and dies of a 320 before connection.open-ok.
pub fn crashes_on_forced_close_in_handshake(product: Option<&[u8]>) -> bool {
    product == Some(b"Bunny")
}

fn has_capability(properties: Table, name: &str) -> bool {
    matches!(properties.get("capabilities"), Some(Value::Table(all)) if all.get(name) == Some(Value::Bool(true)))
}

/// Follows the broker's basic.cancel. After a consumer timeout 4.3 keeps the tag until then, and closes
/// the connection if that is used again. An answer would come behind deliveries that the client may not be reading.
pub fn free_tag(tag: &[u8]) -> Method<'_> {
    Method::BasicCancel { tag, flags: flag::CANCEL_NO_WAIT }
}

/// From the arguments of queue.declare.
pub fn queue_traits(flags: u8, arguments: Table) -> QueueTraits {
    QueueTraits {
        stream: arguments.text("x-queue-type") == Some(b"stream"),
        auto_delete: flags & flag::QUEUE_AUTO_DELETE != 0,
        exclusive: flags & flag::QUEUE_EXCLUSIVE != 0,
        single_active_consumer: arguments.get("x-single-active-consumer") == Some(Value::Bool(true)),
        expires: expiry(arguments).is_some(),
        consumer_timeout: consumer_timeout(arguments),
    }
}

/// From the arguments of queue.declare: for how long the queue may go unused.
pub fn expiry(arguments: Table) -> Option<Duration> {
    millis(arguments, "x-expires")
}

/// From the arguments of queue.declare or basic.consume.
pub fn consumer_timeout(arguments: Table) -> Option<Duration> {
    millis(arguments, "x-consumer-timeout")
}

fn millis(arguments: Table, name: &str) -> Option<Duration> {
    let Value::Int(count @ 1..) = arguments.get(name)? else { return None };
    Some(Duration::from_millis(count.unsigned_abs()))
}

/// For the name of a header.
#[inline]
pub fn changes_at_redelivery(name: &[u8]) -> bool {
    matches!(name, b"x-delivery-count" | b"x-acquired-count")
}
