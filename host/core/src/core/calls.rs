//! Stands in for the sockets of callers, which make the plugins' calls to the broker.

use std::io::IoSlice;

use super::callers::Key;
use super::{Core, Policy};
use crate::caller::{Caller, Need};
use crate::channel::Pin;
use crate::close_reason::CloseReason;
use crate::frame::code;
use crate::id::Endpoint;
use crate::policy::{Call, CallResult, Login, Peer};
use crate::rabbitmq::token::Claims;
use crate::socket::Action;

impl<P: Policy> Core<P> {
    /// What is to be done to a real socket. Calls are made on the way, between two events.
    pub fn next_action(&mut self) -> Option<Action> {
        while let Some(call) = self.cx.policy.next_call() {
            self.start_call(call);
        }
        loop {
            if let Some((_, key)) = self.callers.first_due().filter(|&(due, _)| due <= self.cx.now) {
                self.serve_caller(key);
                continue;
            }
            let action = self.cx.actions.pop_front()?;
            match self.caller_of(&action) {
                Some(key) => self.serve_caller(key),
                None => return Some(action),
            }
        }
    }

    #[inline]
    fn caller_of(&self, action: &Action) -> Option<Key> {
        match *action {
            _ if self.callers.is_empty() => None,
            Action::Write(Endpoint::Client(id))
            | Action::Read(Endpoint::Client(id))
            | Action::Close(Endpoint::Client(id))
            | Action::Reset(Endpoint::Client(id)) => self.callers.find(id),
            _ => None,
        }
    }

    #[cold]
    pub(super) fn start_call(&mut self, call: Call) {
        if call.client.login.is_none() {
            let reason = CloseReason::general(code::ACCESS_REFUSED, "the client has not logged in yet");
            return (call.on_result)(CallResult::Refused(reason.reply));
        }
        let deadline = self.cx.after_hold(call.timeout);
        self.follow_cutover(&call);
        let key = self.callers.add(call, deadline);
        self.serve_caller(key);
    }

    /// A caller goes where its client has gone, and repeats there what is open.
    fn follow_cutover(&mut self, call: &Call) {
        let key = (call.client.id, call.author);
        if self.callers.get(key).is_some_and(|caller| caller.is_left_behind_by(&call.client))
            && let Some(mut caller) = self.callers.take(key)
        {
            self.hang_up(&mut caller);
            caller.follow(call.client.clone());
            self.callers.put_back(key, caller, self.cx.now);
        }
    }

    pub(super) fn serve_all_callers(&mut self) {
        self.callers.keys().into_iter().for_each(|key| self.serve_caller(key));
    }

    #[cold]
    fn serve_caller(&mut self, key: Key) {
        let Some(mut caller) = self.callers.take(key) else { return };
        loop {
            self.read_for(&mut caller);
            match caller.review(self.cx.now, self.cx.stopping) {
                Need::LogIn => self.log_in(&mut caller),
                _ if self.write_for(&mut caller) => {}
                Need::Wait(due) => return self.callers.put_back(key, caller, due),
                Need::End => return self.hang_up(&mut caller),
            }
        }
    }

    fn log_in(&mut self, caller: &mut Caller) {
        let owner = caller.client().clone();
        let login = owner.login.as_deref().filter(|_| self.cx.budget.levels().admits_socket());
        let Some(login) = login else { return caller.disconnected(self.cx.now, self.cx.stopping) };
        // The token that it logged in with may have expired since.
        let secret =
            self.clients.find_by_number(owner.id).and_then(|id| self.clients[id].session().secret()?.password());
        let password = secret.filter(|secret| Claims::of(secret).is_some()).unwrap_or(&login.password).to_vec();
        let (id, login) = (self.clients.accept(Peer::default(), &mut self.cx), Login { password, ..login.clone() });
        caller.logged_in(id, self.cx.limits().frame_size);
        let name = if owner.is_caller { "cutover".into() } else { format!("plugin calls for client {}", owner.id) };
        self.with_client(id, |client, env| client.log_in_as_caller(&name, &login, env));
        self.run();
    }

    fn read_for(&mut self, caller: &mut Caller) {
        let Some(endpoint) = caller.id().map(Endpoint::Client) else { return };
        let mut bytes = Vec::with_capacity(self.output_len(endpoint));
        while self.output_len(endpoint) > 0 {
            let (mut slices, before) = ([IoSlice::new(&[]); 16], bytes.len());
            let count = self.output(endpoint, &mut slices);
            slices[..count].iter().for_each(|slice| bytes.extend_from_slice(slice));
            self.sent(endpoint, bytes.len() - before);
        }
        if !caller.receive(&bytes, self.cx.now) || !self.is_connected(endpoint) {
            self.hang_up(caller);
        }
    }

    /// False if nothing could be written. If there was something, an `Action::Read` or open-ok follows.
    fn write_for(&mut self, caller: &mut Caller) -> bool {
        let Some(id) = caller.id().filter(|&id| !self.clients[id].is_in_handshake()) else { return false };
        if caller.is_suspect() {
            self.with_client(id, |client, env| client.with_each_channel(env, |it, env| it.add_pin(Pin::Suspect, env)));
        }
        let output = caller.output(self.cx.now);
        let count = if output.is_empty() { 0 } else { output.len().min(self.request_read(Endpoint::Client(id))) };
        if count > 0 {
            self.receive(Endpoint::Client(id), &output[..count]);
            caller.sent(count);
        }
        count > 0
    }

    fn hang_up(&mut self, caller: &mut Caller) {
        caller.id().into_iter().for_each(|id| self.ended(Endpoint::Client(id), "its calls are over"));
        caller.disconnected(self.cx.now, self.cx.stopping);
    }
}
