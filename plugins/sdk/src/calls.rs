//! What timers, [`broker`](crate::broker) calls and [`http`](crate::http) requests have in common.
//!
//! A call returns at once, and its one result goes to [`Results`](crate::Results).

use std::time::Duration;

pub use crate::bindings::base::amqplug::plugin::calls::{
    CallResult, Context, Declared, Disposition, Failure, Fetched, Header, Properties, Response,
};
use crate::clock::millis;
use crate::verdicts::Ticket;
use crate::{ClientId, host};

impl Context {
    /// For a call on behalf of the current client, or during a tick of any.
    pub fn new(client: ClientId, timeout: Duration) -> Self {
        Self { client, ticket: 0, note: Vec::new(), timeout: millis(timeout) }
    }

    pub fn ticket(self, ticket: Ticket) -> Self {
        Self { ticket, ..self }
    }

    pub fn note(self, note: impl Into<Vec<u8>>) -> Self {
        Self { note: note.into(), ..self }
    }
}

/// Starts a timer for the context's timeout.
pub fn wait(context: &Context) {
    host::calls::wait(context);
}

/// The WIT has the same record in two interfaces, since an import cannot use the types of an export.
macro_rules! same_properties {
    ($from:ty => $to:ty: $($name:ident)*) => {
        impl From<$from> for $to {
            fn from(from: $from) -> Self {
                Self { $($name: from.$name),* }
            }
        }
    };
    ($from:ty => $to:ty) => {
        same_properties!($from => $to: content_type content_encoding delivery_mode priority correlation_id reply_to
            expiration message_id timestamp kind user_id app_id);
    };
}

same_properties!(crate::Properties => Properties);
same_properties!(Properties => crate::Properties);
