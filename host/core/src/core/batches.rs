//! Takes the messages of one read to the other side, many at a time.

use super::{Core, Policy};
use crate::batch::{Batch, BatchEvent, BatchVerdict, LONGEST_BATCH};
use crate::channel::handlers::{batch, publish};
use crate::channel::{Command, check_verdict};
use crate::frame::{Deliver, Frame, Kind, MethodId, Publish};
use crate::id::{ChannelId, ClientId, LaneId, LinkId};

impl<P: Policy> Core<P> {
    /// Takes a batch off `bytes`, which start with `first`. None if that frame is to be handled alone.
    #[inline]
    pub(super) fn deliver_batch(&mut self, link: LinkId, first: Frame, bytes: &mut &[u8]) -> Option<()> {
        if first.kind != Kind::Method || MethodId::of(first.payload) != MethodId::BASIC_DELIVER {
            return None;
        }
        let links = self.pools.links();
        let lane = links[link].lanes().get(first.channel).filter(|&lane| !links[lane].is_assembling())?;
        let tag = Deliver::parse(first.payload).ok()?.tag;
        self.with_channel(links[lane].channel()?, |channel, env| batch::deliver(channel, lane, tag, bytes, env))
    }

    /// Takes a batch off `bytes`, which follow a publish on this channel. None if the next frame is to be handled alone.
    pub(super) fn publish_batch(&mut self, client: ClientId, id: ChannelId, bytes: &mut &[u8]) -> Option<()> {
        self.apply_plugin_actions();
        let (is_filtered, info) = (self.cx.interests.publishes, self.clients[client].session().info());
        let most = if is_filtered { self.cx.policy.longest_batch(info) } else { LONGEST_BATCH };
        let (lane, batch) = self.with_channel(id, |channel, env| batch::find_publishes(channel, bytes, most, env))?;
        if is_filtered {
            let waiting = self.filter_batch(client, id, lane, batch, |_, _, len| *bytes = &bytes[len..]);
            waiting.into_iter().for_each(|publish| self.queue_publish(client, id, publish, true));
            return Some(());
        }
        *bytes = &bytes[batch.frames().len()..];
        self.with_channel(id, |channel, env| batch::publish(channel, lane, &batch, env));
        Some(())
    }

    /// The same from the channel's backlog, so that a slow plugin can catch up. Returns how many it took.
    pub(super) fn publish_waiting(&mut self, client: ClientId, id: ChannelId, frames: &mut Vec<u8>) -> usize {
        let (is_filtered, info) = (self.cx.interests.publishes, self.clients[client].session().info());
        let (most, mut taken) = (if is_filtered { self.cx.policy.longest_batch(info) } else { 0 }, 0);
        if let Some((lane, batch)) = self.with_channel(id, |it, env| batch::copy_waiting(it, frames, most, env)) {
            let waiting = self.filter_batch(client, id, lane, batch, |core, count, _| {
                taken = count;
                core.with_channel(id, |channel, env| channel.drop_waiting(count, env.session.usage_mut()));
            });
            // It was admitted when it first had to wait.
            if let Some(publish) = waiting {
                self.with_channel(id, |channel, env| channel.put_back(publish, env.session.usage_mut()));
            }
        }
        taken
    }

    /// `take` is told how many publishes have been judged, and their length, before any verdict takes effect.
    /// Returns the last of them if it has to wait.
    fn filter_batch(
        &mut self,
        client: ClientId,
        id: ChannelId,
        lane: LaneId,
        mut batch: Batch,
        take: impl FnOnce(&mut Self, usize, usize),
    ) -> Option<Command> {
        let (info, channel) = (self.clients[client].session().info(), &self.clients.channels()[id]);
        let event =
            BatchEvent { client: info, channel: channel.number(), mode: channel.publishes().mode(), batch: &batch };
        let BatchVerdict { passed, edits, next: verdict } = self.cx.policy.batch(&event);
        let next = batch.truncate(passed);
        let len = batch.frames().len() + next.as_ref().map_or(0, |(_, len)| *len);
        take(self, batch.len() + usize::from(next.is_some()), len);

        let mut scratch = std::mem::take(&mut self.cx.scratch);
        let batch = if edits.is_empty() { batch } else { batch.edited(&edits, &mut scratch) };
        self.with_channel(id, |channel, env| batch::publish(channel, lane, &batch, env));
        self.cx.scratch = scratch;

        let (content, _) = next?;
        let (publish, verdict) =
            (Publish::parse(content.method).ok()?, check_verdict(content.method, verdict, &self.cx));
        self.apply_plugin_actions();
        self.with_channel(id, |it, env| publish::apply_verdict(it, verdict, publish, content, env))
    }
}
