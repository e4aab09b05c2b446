//! Runs a channel's commands in order: at once where it can, else from its backlog.

use super::{Command, Mode};
use crate::client::{Notice, Phase};
use crate::frame::code;
use crate::message::Content;
use crate::timers::Timer;
use crate::{ChannelId, ClientId, Core, Policy, Time, Work};

impl<P: Policy> Core<P> {
    #[inline]
    fn may_start(&self, id: ChannelId) -> bool {
        let channel = &self.census.channels[id];
        channel.is_idle() && !self.is_held(id)
    }

    /// By a plugin's verdict or fault.
    #[inline]
    pub(crate) fn is_held(&self, id: ChannelId) -> bool {
        let channel = &self.census.channels[id];
        channel.held_until > self.now || self.census.clients[channel.client].slowed_until > self.now
    }

    /// The usual publish goes from the bytes just read to its link's output with one copy.
    #[inline(always)]
    pub(crate) fn offer_publish(&mut self, id: ChannelId, content: Content) {
        let channel = &self.census.channels[id];
        let (client, number) = (channel.client, channel.number);
        // No confirm can reach a client that has been closed, so it will send such a message again.
        let futile = channel.mode != Mode::Plain && self.census.clients[client].phase == Phase::Salvaging;
        if channel.ending.sealed || futile {
            return;
        }
        self.tap_from_client(client, number, content.method, Some(content.size));
        if self.may_start(id) {
            if let Some(command) = self.publish(id, content, false)
                && self.admit_waiting(client, &command)
            {
                self.put_back(id, command);
            }
        } else {
            let command = Command::Publish { message: content.into_owned(), vetted: false };
            self.note_waiting_publish(client);
            if self.admit_waiting(client, &command) {
                self.enqueue(id, command);
            }
        }
    }

    /// Not reading bounds what one client has waiting, but in an alarm or an outage ever more clients
    /// bring a first publish. Those are closed while there is still room for consumers to work.
    fn admit_waiting(&mut self, id: ClientId, command: &Command) -> bool {
        let (client, most) = (&self.census.clients[id], self.settings.limits.buffer_total / 4 * 3);
        let full = client.blocked && client.backlog_bytes == 0 && self.buffered_in_all() > most + command.weight();
        if full {
            let detail = "the publishes that wait for the broker fill limits.buffer_total";
            self.dismiss(id, &Notice::general(code::RESOURCE_ERROR, detail));
        }
        !full
    }

    pub(crate) fn offer(&mut self, id: ChannelId, command: Command) {
        if self.census.channels[id].ending.sealed {
        } else if !self.may_start(id) {
            self.enqueue(id, command);
        } else if let Some(command) = self.execute(id, command) {
            self.put_back(id, command);
        }
    }

    pub(super) fn enqueue(&mut self, id: ChannelId, command: Command) {
        self.weigh(id, &command, true);
        self.census.channels[id].backlog.push_back(command);
    }

    /// Makes `command` the next one, unless the channel has failed meanwhile.
    pub(crate) fn put_back(&mut self, id: ChannelId, command: Command) {
        if !self.census.channels[id].ending.releasing {
            self.weigh(id, &command, true);
            self.census.channels[id].backlog.push_front(command);
        }
    }

    fn dequeue(&mut self, id: ChannelId) -> Option<Command> {
        let command = self.census.channels[id].backlog.pop_front()?;
        self.weigh(id, &command, false);
        Some(command)
    }

    /// Drops the waiting commands that fail `keep`, and says how many were publishes.
    pub(crate) fn filter_backlog(&mut self, id: ChannelId, keep: impl Fn(&Command) -> bool) -> u64 {
        let mut dropped = 0;
        for command in std::mem::take(&mut self.census.channels[id].backlog) {
            if keep(&command) {
                self.census.channels[id].backlog.push_back(command);
            } else {
                self.weigh(id, &command, false);
                dropped += u64::from(matches!(command, Command::Publish { .. }));
            }
        }
        self.resume_reading(self.census.channels[id].client);
        dropped
    }

    fn weigh(&mut self, id: ChannelId, command: &Command, added: bool) {
        let client = &mut self.census.clients[self.census.channels[id].client];
        let weight = command.weight();
        let uncharged = if matches!(command, Command::Publish { .. }) { 0 } else { weight };
        if added {
            client.backlog_bytes += weight;
            client.request_charge.add(uncharged);
        } else {
            client.backlog_bytes -= weight;
            client.request_charge.remove(uncharged);
        }
    }

    /// Returns the command if it has to wait. Whatever it waits for wakes the channel.
    fn execute(&mut self, id: ChannelId, command: Command) -> Option<Command> {
        match command {
            Command::Publish { mut message, vetted } => self.publish(id, message.content(), vetted),
            Command::Request(request) => self.request(id, request).map(Command::Request),
            Command::Settle(settlement) => self.settle(id, settlement).map(Command::Settle),
            Command::Release => {
                self.release(id);
                None
            }
        }
    }

    pub(crate) fn run_channel(&mut self, id: ChannelId) {
        let Some(channel) = self.census.channels.get(id) else { return };
        let client = channel.client;
        loop {
            let channel = &self.census.channels[id];
            if channel.ending.releasing {
                self.finish_close(id);
                break;
            }
            if channel.request.is_some() || channel.busy {
                break;
            }
            if !matches!(channel.backlog.front(), Some(Command::Release))
                && ((channel.has_chores && !self.do_chores(id)) || self.is_held(id))
            {
                break;
            }
            let Some(command) = self.dequeue(id) else {
                self.tidy_lane(id);
                break;
            };
            if let Some(command) = self.execute(id, command) {
                self.put_back(id, command);
                break;
            }
        }
        self.resume_reading(client);
        let state = &self.census.clients[client];
        if state.recovery.is_some() || state.phase != Phase::Open {
            self.work.push_back(Work::Client(client));
        }
    }

    /// Has all of a client's channels, and then the client, try again.
    pub(crate) fn wake(&mut self, id: ClientId) {
        if let Some(client) = self.census.clients.get(id) {
            self.work.extend(client.channels.iter().map(|&(_, channel)| Work::Channel(channel)));
            self.work.push_back(Work::Client(id));
        }
    }

    pub(crate) fn channel_timer(&mut self, id: ChannelId) {
        let Some(channel) = self.census.channels.get_mut(id) else { return };
        if channel.held_until > self.now {
            self.timers.arm(Timer::Channel(id), channel.held_until);
        } else if std::mem::take(&mut channel.held_until) > Time::ZERO {
            self.census.clients[channel.client].resumed_at = self.now;
        }
        self.expire_pin(id);
        self.expire_held_consumers(id);
        self.work.push_back(Work::Channel(id));
    }
}
