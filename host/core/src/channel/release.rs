//! Every way in which a channel ends leads to `release`, which runs once. That is why the broker
//! never gets a second channel.close.

use super::{Command, ConsumerState};
use crate::client::Notice;
use crate::frame::{Method, MethodId, code};
use crate::policy::{ChannelState, CloseEvent, CloseOrigin, CloseVerdict, Reply};
use crate::timers::Timer;
use crate::{ChannelId, ClientId, Core, Policy, Work};

/// Repeated closes that can wait for the first one's answer.
const MOST_ANSWERS_OWED: u8 = 64;

impl<P: Policy> Core<P> {
    fn announce_close(&mut self, client: ClientId, number: u16, origin: CloseOrigin, reply: &Reply) -> CloseVerdict {
        let client = &self.census.clients[client];
        let state = match client.channel(number) {
            Some(id) if self.census.channels[id].ending.sealed => ChannelState::Closing,
            Some(_) => ChannelState::Open,
            None if client.has_opened(number) => ChannelState::Closed,
            None => ChannelState::NeverOpened,
        };
        self.policy.close(&CloseEvent { client: &client.info, channel: number, origin, state, reply })
    }

    /// Takes nothing more from the client, and releases the channel after what is already queued.
    fn seal(&mut self, id: ChannelId) {
        #[cfg(test)]
        self.close_again_if_sabotaged(id);
        if !std::mem::replace(&mut self.census.channels[id].ending.sealed, true) {
            self.enqueue(id, Command::Release);
        }
        self.work.push_back(Work::Channel(id));
    }

    pub(crate) fn client_closes(&mut self, client: ClientId, number: u16, reply: &Reply) -> Result<(), Box<Notice>> {
        let verdict = self.announce_close(client, number, CloseOrigin::Client, reply);
        let id = self.census.clients[client].channel(number);
        let ending = id.map(|id| &self.census.channels[id].ending);
        let first = ending.is_some_and(|ending| !ending.asked);
        let answerable = ending.is_none_or(|ending| ending.answers_owed < MOST_ANSWERS_OWED);
        if !first && (verdict == CloseVerdict::Forward || !answerable) {
            return Err(Notice::error(code::CHANNEL_ERROR, MethodId::CHANNEL_CLOSE, "expected 'channel.open'"));
        }
        match id {
            _ if !first && verdict == CloseVerdict::Suppress => {}
            None => self.send_to_client(client, number, &Method::ChannelCloseOk {}),
            Some(id) => {
                let ending = &mut self.census.channels[id].ending;
                ending.asked = true;
                ending.answers_owed += 1;
                // Its close-ok, which frees the channel, may be the very next frame.
                if ending.told { self.finish_close(id) } else { self.seal(id) }
            }
        }
        Ok(())
    }

    /// Closes the channel for the client, after what it has already sent.
    pub(crate) fn close_channel(&mut self, id: ChannelId, notice: Box<Notice>, origin: CloseOrigin) {
        let channel = &self.census.channels[id];
        self.announce_close(channel.client, channel.number, origin, &notice.reply);
        let ending = &mut self.census.channels[id].ending;
        if !ending.told {
            ending.notice.get_or_insert(notice);
        }
        self.seal(id);
    }

    /// Closes the channel for an error. As on a broker, what the client sent after that is dropped.
    pub(crate) fn fail_channel(&mut self, id: ChannelId, notice: Box<Notice>, origin: CloseOrigin) {
        self.close_channel(id, notice, origin);
        self.release(id);
    }

    /// For a closing channel that is denied an answer or a confirm. The next would be taken for that one.
    pub(super) fn mute(&mut self, id: ChannelId) {
        self.census.channels[id].ending.muted = true;
        self.release(id);
    }

    /// An error in a channel's command that ends the whole connection.
    pub(super) fn mistake(&mut self, id: ChannelId, notice: &Notice) {
        self.dismiss(self.census.channels[id].client, notice);
        self.release(id);
    }

    /// The client's connection has ended. Its publishes and acks still reach the broker.
    pub(crate) fn clean_up_channel(&mut self, id: ChannelId) {
        let channel = &mut self.census.channels[id];
        let (client, number) = (channel.client, channel.number);
        if let Some(unfinished) = channel.assembly.take() {
            self.census.clients[client].assembling_bytes -= unfinished.message.weight();
        }
        self.announce_close(
            client,
            number,
            CloseOrigin::ClientGone,
            &Reply::new(code::SUCCESS, "the connection ended"),
        );
        self.filter_backlog(id, |command| match command {
            Command::Request(request) => !request.takes_messages(),
            _ => true,
        });
        self.stop_consumers(id);
        self.seal(id);
    }

    /// Releases a channel whose backlog needs a link that it will not get. Returns the publishes dropped.
    pub(crate) fn abandon_if_stranded(&mut self, id: ChannelId) -> u64 {
        let channel = &self.census.channels[id];
        let settling = channel.side_lane.is_some() && matches!(channel.backlog.front(), Some(Command::Settle(_)));
        if channel.lane.is_some() || settling {
            self.work.push_back(Work::Channel(id));
            return 0;
        }
        let dropped = self.filter_backlog(id, |_| false);
        self.release(id);
        dropped
    }

    pub(super) fn release(&mut self, id: ChannelId) {
        let ending = &mut self.census.channels[id].ending;
        ending.sealed = true;
        if std::mem::replace(&mut ending.releasing, true) {
            return;
        }
        self.filter_backlog(id, |_| false);
        self.work.push_back(Work::Channel(id));
        let channel = &self.census.channels[id];
        let attached =
            |consumer: &&super::Consumer| !matches!(consumer.state, ConsumerState::Detached | ConsumerState::Held(_));
        let consumers = channel.consumers.values().map(|&consumer| &self.census.consumers[consumer]);
        let tags = consumers.filter(attached).map(|consumer| consumer.tag.clone()).collect();
        let holds = !channel.unacked.is_empty() || !channel.tx_settled.is_empty();
        let (consuming, other) = (channel.consuming_lane(), channel.lane.filter(|_| channel.side_lane.is_some()));
        if let Some(lane) = consuming {
            self.retire_lane(lane, tags, holds);
        }
        if let Some(lane) = other {
            self.retire_lane(lane, Vec::new(), false);
        }
    }

    /// Completes the client's side of the handshake once the broker has let go.
    pub(super) fn finish_close(&mut self, id: ChannelId) {
        let channel = &mut self.census.channels[id];
        if channel.lanes().next().is_some() {
            return;
        }
        let (client, owed) = (channel.client, std::mem::take(&mut channel.ending.answers_owed));
        let present = self.census.clients[client].is_present();
        if let Some(notice) = channel.ending.notice.take().filter(|_| present) {
            let (code, text, MethodId(class, method)) = (notice.reply.code, notice.reply.text.as_bytes(), notice.about);
            self.tell(id, &Method::ChannelClose { code, text, class, method });
            self.census.channels[id].ending.told = true;
        }
        (0..owed).for_each(|_| self.tell(id, &Method::ChannelCloseOk {}));
        for consumer in self.consumers_of(id) {
            self.remove_consumer(consumer);
        }
        if !(present && self.census.channels[id].ending.told) {
            self.remove_channel(id);
        }
    }

    pub(crate) fn remove_channel(&mut self, id: ChannelId) {
        let Some(channel) = self.census.channels.remove(id) else { return };
        let client = &mut self.census.clients[channel.client];
        client.remove_channel(channel.number);
        client.assembling_bytes -= channel.assembly.map_or(0, |unfinished| unfinished.message.weight());
        self.timers.cancel(Timer::Channel(id));
        self.shared.metrics.channels.dec();
        self.work.push_back(Work::Client(channel.client));
    }
}
