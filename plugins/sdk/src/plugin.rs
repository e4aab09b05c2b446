//! The traits that a plugin implements, one for each exported interface. Every default has no opinion.

use serde::de::DeserializeOwned;

use crate::calls::{CallResult, Context, Disposition};
use crate::outages::{Setback, SetbackVerdict, Terms};
use crate::outcomes::{Report, Settlement};
use crate::{
    CancelEvent, CancelVerdict, Client, ClientId, CloseEvent, CloseVerdict, Delivery, DialFailure, DialVerdict,
    LoginVerdict, Loss, Message, MessageVerdict, MethodEvent, MethodVerdict, Recovery, Restoration, Subscriptions,
};

/// One instance of a plugin. Each worker has its own, and a fault or a swap replaces it; what must
/// be shared or kept belongs in the [`store`](crate::store).
pub trait Plugin: Sized + 'static {
    /// The plugin's `config` table, or `()` if it takes none. See [`settings`](crate::settings).
    type Settings: DeserializeOwned;

    /// Makes an instance and says which events it wants. An error stops the load and is shown to the operator.
    fn configure(settings: Self::Settings) -> Result<(Self, Subscriptions), String>;

    /// Called at the interval given to [`Subscriptions::tick_every`].
    fn tick(&mut self) {}
}

/// Clients as they come and go. Subscribe with [`Subscriptions::clients`].
#[allow(unused_variables)]
pub trait Clients: Plugin {
    /// A client sent connection.open. The broker has not checked its password yet.
    fn login(&mut self, client: Client) -> LoginVerdict {
        LoginVerdict::Allow
    }

    /// A client that reached `login` has left, or was refused.
    fn gone(&mut self, client: ClientId) {}
}

/// Method frames. Subscribe with [`Subscriptions::method`].
pub trait Frames: Plugin {
    fn on_method(&mut self, event: MethodEvent) -> MethodVerdict;
}

/// Whole messages. Subscribe with [`Subscriptions::publishes`] and [`Subscriptions::deliveries`].
#[allow(unused_variables)]
pub trait Messages: Plugin {
    fn on_publish(&mut self, message: Message) -> MessageVerdict {
        MessageVerdict::Forward
    }

    fn on_delivery(&mut self, message: Message, delivery: Delivery) -> MessageVerdict {
        MessageVerdict::Forward
    }
}

/// What became of the messages that the plugin marked with [`verdicts::mark`](crate::verdicts::mark).
#[allow(unused_variables)]
pub trait Outcomes: Plugin {
    /// A client settles a marked delivery. Returns what the broker is to be told. It can be deferred.
    fn on_settlement(&mut self, settlement: Settlement) -> Disposition {
        settlement.disposition
    }

    /// Called once for each mark.
    fn on_outcome(&mut self, report: Report) {}
}

/// The results of the plugin's [`calls`](crate::calls).
pub trait Results: Plugin {
    fn on_result(&mut self, context: Context, result: CallResult);
}

/// The ends of channels and consumers. Subscribe with [`Subscriptions::closes`] and [`Subscriptions::cancels`].
#[allow(unused_variables)]
pub trait Channels: Plugin {
    fn on_close(&mut self, event: CloseEvent) -> CloseVerdict {
        CloseVerdict::Forward
    }

    /// The broker cancelled a consumer, usually because its queue was deleted.
    fn on_cancel(&mut self, event: CancelEvent) -> CancelVerdict {
        CancelVerdict::Forward
    }
}

/// The proxy's connections to brokers. Subscribe with [`Subscriptions::links`].
#[allow(unused_variables)]
pub trait Links: Plugin {
    /// A link with clients on it is gone. `None` leaves the decision to the next plugin.
    fn lost(&mut self, loss: Loss) -> Option<Recovery> {
        None
    }

    /// A dial failed while held clients were waiting.
    fn dial_failed(&mut self, failure: DialFailure) -> DialVerdict {
        DialVerdict::Pass
    }

    /// A held client is working again.
    fn restored(&mut self, restoration: Restoration) {}
}

/// Making losses good, or telling clients of them. It is called along with [`Links`].
#[allow(unused_variables)]
pub trait Outages: Links {
    /// What the proxy keeps for this client. `None` leaves the decision to the next plugin.
    fn choose_terms(&mut self, client: Client) -> Option<Terms> {
        None
    }

    fn on_setback(&mut self, client: Client, setback: Setback) -> SetbackVerdict {
        SetbackVerdict::Pass
    }
}
