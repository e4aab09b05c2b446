//! Who has been told of a client, and so must be told when it goes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::close_reason::{Checked, CloseReason};
use crate::context::Context;
use crate::frame::MethodId;
use crate::frame::code;
use crate::memory::Growth;
use crate::policy::{ClientInfo, LoginVerdict, Resumed};
use crate::rabbitmq::errors;

#[derive(Default)]
pub struct Registration {
    /// Toward `limits.clients`.
    is_counted: bool,
    /// To the policy.
    is_announced: bool,
}

impl Registration {
    pub fn count(&mut self, cx: &Context) -> Checked {
        if !cx.has_memory_for(Growth::Modest) {
            return Err(errors::out_of_memory(MethodId::default(), "client"));
        }
        let most = cx.limits().clients;
        self.is_counted = cx.shared.reserve_client(most);
        if self.is_counted {
            return Ok(());
        }
        let detail = format_args!("the proxy has {most} clients, the most that limits.clients allows");
        Err(CloseReason::general(code::RESOURCE_ERROR, detail))
    }

    pub fn announce(
        &mut self,
        client: &Arc<ClientInfo>,
        password: &[u8],
        resumed: Resumed,
        cx: &mut Context,
    ) -> LoginVerdict {
        self.is_announced = true;
        cx.policy.login(client, password, resumed)
    }

    pub fn is_announced(&self) -> bool {
        self.is_announced
    }

    /// To the policy, the client has gone.
    pub fn withdraw(&mut self, client: &Arc<ClientInfo>, cx: &mut Context) {
        if std::mem::take(&mut self.is_announced) {
            cx.policy.gone(client);
        }
    }

    pub fn end(mut self, client: &Arc<ClientInfo>, cx: &mut Context) {
        if self.is_counted {
            cx.shared.clients.fetch_sub(1, Relaxed);
        }
        self.withdraw(client, cx);
    }
}
