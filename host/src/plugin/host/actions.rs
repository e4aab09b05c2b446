//! The `actions` import.

use amqplug_core::policy::{ActionKind, PluginAction};
use wasmtime::Result;

use super::Host;
use crate::plugin::bindings::actions;
use crate::plugin::bindings::types::{ConsumerRef, Reply};
use crate::plugin::convert::{reason, short};
use crate::plugin::fault::Fault;

const MAX_PER_CALL: usize = 1024;

impl Host {
    fn request(&mut self, client: u64, mut kind: ActionKind) -> Result<()> {
        if let ActionKind::CancelConsumer { reason, .. }
        | ActionKind::CloseChannel { reason, .. }
        | ActionKind::CloseClient { reason } = &mut kind
        {
            reason.text = self.version.settings.mask.hide_in_reply(&reason.text);
        }
        if self.actions.len() == MAX_PER_CALL {
            return Err(Fault::invalid(format_args!("more than {MAX_PER_CALL} actions in one call")).into());
        }
        self.actions.push(PluginAction { client, kind });
        Ok(())
    }
}

impl actions::Host for Host {
    fn cancel_consumer(&mut self, ConsumerRef { client, channel, tag }: ConsumerRef, why: Reply) -> Result<()> {
        short("the consumer tag", &tag)?;
        self.request(client, ActionKind::CancelConsumer { channel, tag, reason: reason(&why)? })
    }

    fn resubscribe_consumer(&mut self, ConsumerRef { client, channel, tag }: ConsumerRef) -> Result<()> {
        short("the consumer tag", &tag)?;
        self.request(client, ActionKind::Resubscribe { channel, tag })
    }

    fn set_prefetch(&mut self, client: u64, channel: u16, prefetch: u16) -> Result<()> {
        self.request(client, ActionKind::SetPrefetch { channel, prefetch })
    }

    fn close_channel(&mut self, client: u64, channel: u16, why: Reply) -> Result<()> {
        self.request(client, ActionKind::CloseChannel { channel, reason: reason(&why)? })
    }

    fn close_client(&mut self, client: u64, why: Reply) -> Result<()> {
        self.request(client, ActionKind::CloseClient { reason: reason(&why)? })
    }
}
