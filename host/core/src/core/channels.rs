//! Runs a channel's commands in order: at once where it can, else from its backlog.
//!
//! A plugin that is shown a command may ask for actions on any client, so those are applied here:
//! before the next command, and for a request or a message before its verdict takes effect.

use super::{Core, Policy};
use crate::channel::handlers::{publish, request, run, settle, stand_in};
use crate::channel::{Channel, Command, Next, Request};
use crate::client::input::{self, Input};
use crate::close_reason::CloseReason;
use crate::frame::{MethodId, Publish, code};
use crate::id::{ChannelId, ClientId, Task};
use crate::memory::Need;
use crate::message::{Content, Edit, Unfinished};
use crate::names::Way;
use crate::policy::{CloseOrigin, Direction, Filtering};
use crate::session::Phase;

impl<P: Policy> Core<P> {
    /// Handles the first frame or message of `bytes` and takes it off. False if it is not whole.
    #[inline]
    pub(super) fn client_input(&mut self, client: ClientId, bytes: &mut &[u8]) -> bool {
        match self.with_client(client, |client, env| input::receive(client, bytes, env)) {
            None => return false,
            Some(Input::Nothing) => {}
            Some(Input::Publish(id, content)) => {
                self.offer_publish(client, id, content);
                while !bytes.is_empty() && self.publish_batch(client, id, bytes).is_some() {}
            }
            Some(Input::Assembled(id, mut assembly)) => self.offer_publish(client, id, assembly.content()),
            Some(Input::Command(id, command)) => self.offer(client, id, command),
        }
        self.apply_plugin_actions();
        true
    }

    #[inline(always)]
    fn offer_publish(&mut self, client: ClientId, id: ChannelId, content: Content) {
        let (session, channel) = (self.clients[client].session(), &self.clients.channels()[id]);
        if !channel.takes_publishes(session) {
            return;
        }
        session.tap(channel.number(), Direction::ToBroker, content.method, Some(content.size), &mut self.cx);
        let mapped =
            match session.info().translator(Way::ToBroker).map(|names| Edit::mapping(&content, names)).transpose() {
                Ok(mapped) => mapped,
                Err(why) => {
                    let reason = CloseReason::error(code::PRECONDITION_FAILED, MethodId::BASIC_PUBLISH, why);
                    return self.with_channel(id, |channel, env| channel.close(reason, CloseOrigin::Plugin, env));
                }
            };
        let content = content.edited(mapped.as_ref());
        if !channel.is_ready(session, self.cx.now) {
            self.clients[client].session_mut().block_if_held(&mut self.cx);
            self.queue_publish(
                client,
                id,
                Command::Publish { message: content.into_owned(), filtering: Filtering::NEW },
                false,
            );
        } else if let Some(publish) = self.publish(id, content, Filtering::NEW) {
            self.queue_publish(client, id, publish, true);
        }
    }

    /// Not reading bounds what one client has waiting, but in an alarm or an outage ever more clients
    /// bring a first publish. Those are closed while there is still room for consumers to work.
    pub(super) fn queue_publish(&mut self, client: ClientId, id: ChannelId, publish: Command, has_run: bool) {
        let session = self.clients[client].session();
        if (session.flow().is_blocked() || session.is_held())
            && session.usage().backlog() == 0
            && self.cx.budget.levels().is_full_of_publishes()
            // One that has had a turn was counted before it came.
            && !Need(Unfinished { held: publish.weight() / 2, missing: 0 }).is_under_way(self.cx.budget.even_share())
        {
            let detail = "the publishes that wait for the broker fill limits.buffer_total";
            return self.close(client, &CloseReason::general(code::RESOURCE_ERROR, detail));
        }
        // One that has been run, and has to wait, is ahead of whatever that has queued.
        let queue = if has_run { Channel::put_back } else { Channel::enqueue };
        self.with_channel(id, |it, env| queue(it, publish, env.session.usage_mut()));
    }

    #[inline]
    fn offer(&mut self, client: ClientId, id: ChannelId, command: Command) {
        let command = match command {
            Command::Request(request) if self.clients[client].session().is_held() => {
                let Some(request) = self.with_channel(id, |it, env| stand_in::answer(it, request, env)) else { return };
                Command::Request(request)
            }
            command => command,
        };
        let channel = &self.clients.channels()[id];
        if !channel.closing().is_open() {
        } else if channel.is_ready(self.clients[client].session(), self.cx.now) {
            self.execute(id, command);
        } else {
            self.with_channel(id, |channel, env| channel.enqueue(command, env.session.usage_mut()));
        }
    }

    /// Returns how many commands it ran.
    pub(super) fn run_channel(&mut self, id: ChannelId) -> usize {
        let (mut count, mut frames) = (0, Vec::new());
        let client = self.clients.channels()[id].client();
        loop {
            match self.with_channel(id, run::next) {
                Next::Run(command) => {
                    let is_publish = matches!(command, Command::Publish { .. });
                    if self.execute(id, command) {
                        self.apply_plugin_actions();
                        count += 1;
                        while is_publish && let taken @ 1.. = self.publish_waiting(client, id, &mut frames) {
                            self.apply_plugin_actions();
                            count += taken;
                        }
                        continue;
                    }
                }
                Next::Wait => {}
                Next::Remove => self.with_client(client, |client, env| client.remove_channel(id, env)),
            }
            break;
        }
        let session = self.clients[client].session_mut();
        self.pools.links_mut().resume_reading(session, &mut self.cx);
        if session.is_held() || session.phase() != Phase::Open {
            self.cx.schedule(Task::Client(client));
        }
        count
    }

    /// False if the command has to wait, as the channel's next. Whatever it waits for wakes the channel.
    #[inline]
    fn execute(&mut self, id: ChannelId, command: Command) -> bool {
        let until = command.deferral().and_then(|deferral| deferral.waits_until(self.cx.now));
        let waiting = match command {
            command if let Some(until) = until => {
                self.cx.timers.arm(Task::Channel(id), until);
                Some(command)
            }
            Command::Publish { mut message, filtering } => self.publish(id, message.content(), filtering),
            Command::Request(request) => self.request(id, request).map(Command::Request),
            Command::Settle(settlement, deferred) => {
                self.with_channel(id, |channel, env| settle::settle(channel, settlement, deferred, env))
            }
            Command::Release => {
                self.with_channel(id, Channel::release);
                None
            }
        };
        let Some(command) = waiting else { return true };
        self.with_channel(id, |channel, env| channel.put_back(command, env.session.usage_mut()));
        false
    }

    /// Returns the request if it has to wait.
    fn request(&mut self, id: ChannelId, mut request: Request) -> Option<Request> {
        let was_deferred = request.deferral().is_some();
        if !request.is_filtered() {
            let filtered = self.with_channel(id, |channel, env| channel.filter_request(request, env));
            self.apply_plugin_actions();
            request = filtered?;
        }
        if request.deferral().is_some() {
            self.cx.schedule(Task::Channel(id));
            return Some(request);
        }
        self.with_channel(id, |channel, env| {
            let request =
                if was_deferred && env.session.is_held() { stand_in::answer(channel, request, env)? } else { request };
            request::forward(channel, request, env)
        })
    }

    /// Returns the publish if it has to wait.
    #[inline]
    fn publish(&mut self, id: ChannelId, content: Content, filtering: Filtering) -> Option<Command> {
        let publish = Publish::parse(content.method).ok()?;
        let resumed = match filtering.asking(self.cx.interests.publishes || !self.cx.interests.methods.is_empty()) {
            Ok(resumed) => resumed,
            Err(mark) => {
                return self.with_channel(id, |channel, env| publish::forward(channel, publish, content, mark, env));
            }
        };
        let verdict = self.with_channel(
            id,
            #[inline(always)]
            |channel, env| publish::filter(channel, publish, &content, resumed, env),
        )?;
        self.apply_plugin_actions();
        self.with_channel(id, |channel, env| publish::apply_verdict(channel, verdict, publish, content, env))
    }
}
