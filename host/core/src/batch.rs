//! Messages that follow one another on a channel, and can be checked, filtered and copied together.

use std::ops::Range;
use std::sync::Arc;

use arrayvec::ArrayVec;

use crate::buffer::{self, Outbox};
use crate::frame::{ContentHeader, FRAME_END, Frame, Kind, MethodId, OVERHEAD, PREFIX_LEN, Parsed, Publish, prefix};
use crate::header_edit::HeaderEdit;
use crate::message::Content;
use crate::policy::{ChannelMode, ClientInfo, MessageEvent, MessageVerdict};

/// A bit for each fits in a word, and a call into a plugin is spread thinly enough.
pub const LONGEST_BATCH: usize = u64::BITS as usize;
/// No further message is added past this, so that a batch stays in the processor's nearest cache.
const ENOUGH_BYTES: usize = buffer::LARGE / 4;

/// Where one message's frames start. A message without a body has `body == end`.
#[derive(Clone, Copy)]
struct Offsets {
    method: u32,
    header: u32,
    body: u32,
    end: u32,
}

impl Offsets {
    #[inline(always)]
    fn size(self) -> u32 {
        (self.end - self.body).saturating_sub(OVERHEAD as u32)
    }

    #[inline(always)]
    fn method_payload(self) -> Range<usize> {
        self.method as usize + PREFIX_LEN..self.header as usize - 1
    }

    #[inline(always)]
    fn properties(self) -> Range<usize> {
        self.header as usize + PREFIX_LEN + ContentHeader::FIXED_LEN..self.body as usize - 1
    }

    #[inline(always)]
    fn content(self, frames: &[u8]) -> Content<'_> {
        let header = ContentHeader { body_size: self.size().into(), properties: &frames[self.properties()] };
        Content::received(&frames[self.method_payload()], header, &frames[self.header as usize..self.end as usize])
    }
}

/// Whole publishes or deliveries, back to back, each with one body frame at most.
pub struct Batch<'a> {
    frames: &'a [u8],
    messages: ArrayVec<Offsets, LONGEST_BATCH>,
}

impl<'a> Batch<'a> {
    /// Takes up to `most` from the start of `bytes`, while they pass `admits`. Whatever stops it, errors included, is
    /// left to the path that handles one frame at a time.
    #[inline(always)]
    pub(crate) fn scan(
        bytes: &'a [u8],
        (channel, id): (u16, MethodId),
        (most, max_payload): (usize, u32),
        mut admits: impl FnMut(&Content<'a>) -> bool,
    ) -> Self {
        let (mut messages, mut start) = (ArrayVec::new(), 0);
        while messages.len() < most.min(LONGEST_BATCH)
            && start < ENOUGH_BYTES
            && let Ok(Parsed::Frame(method, rest)) = Frame::parse(&bytes[start..], max_payload)
            && (method.kind, method.channel, MethodId::of(method.payload)) == (Kind::Method, channel, id)
            && let Some((content, after)) = Content::following(method, rest, max_payload)
        {
            let (header, end) = (bytes.len() - rest.len(), bytes.len() - after.len());
            let body = header + content.header_len() + OVERHEAD;
            let has_one_body_frame = content.size == 0 || (end - body - OVERHEAD) as u64 == content.size;
            if !(has_one_body_frame && admits(&content)) {
                break;
            }
            messages.push(Offsets { method: start as u32, header: header as u32, body: body as u32, end: end as u32 });
            start = end;
        }
        Self { frames: &bytes[..start], messages }
    }

    pub fn len(&self) -> usize {
        self.messages.len()
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub(crate) fn frames(&self) -> &'a [u8] {
        self.frames
    }

    /// Each publish's method, and the size of its body.
    #[inline]
    pub fn routes(&self) -> impl Iterator<Item = (Publish<'a>, u32)> {
        self.messages.iter().filter_map(|at| Some((Publish::parse(&self.frames[at.method_payload()]).ok()?, at.size())))
    }

    #[inline]
    pub(crate) fn contents(&self) -> impl Iterator<Item = Content<'a>> {
        self.messages.iter().map(|at| at.content(self.frames))
    }

    /// The bytes of all bodies.
    pub(crate) fn size(&self) -> u64 {
        self.messages.iter().map(|at| u64::from(at.size())).sum()
    }

    /// Keeps the first `len`. Returns the message that followed them, with the length of its frames.
    pub(crate) fn truncate(&mut self, len: usize) -> Option<(Content<'a>, usize)> {
        let (at, frames) = (*self.messages.get(len)?, self.frames);
        self.frames = &frames[..at.method as usize];
        self.messages.truncate(len);
        Some((at.content(frames), (at.end - at.method) as usize))
    }

    /// A copy in `out`, with the edits of `passed`, which covers all of it.
    pub(crate) fn edited<'b>(mut self, passed: &[Passed], out: &'b mut Vec<u8>) -> Batch<'b> {
        out.clear();
        let edits = passed.iter().flat_map(|passed| std::iter::repeat_n(passed.edit.as_ref(), passed.count));
        for (at, edit) in self.messages.iter_mut().zip(edits) {
            let [method, header, body, end] = [at.method, at.header, at.body, at.end].map(|offset| offset as usize);
            let (new_method, new_header) = (out.len(), out.len() + header - method);
            out.extend_from_slice(&self.frames[method..at.properties().start]);
            let properties = &self.frames[at.properties()];
            match edit {
                Some(edit) => edit.apply(properties, out),
                None => out.extend_from_slice(properties),
            }
            let channel = u16::from_be_bytes([out[new_header + 1], out[new_header + 2]]);
            let prefix = prefix(Kind::Header, channel, out.len() - new_header - PREFIX_LEN);
            out[new_header..new_header + PREFIX_LEN].copy_from_slice(&prefix);
            out.push(FRAME_END);
            let new_body = out.len();
            out.extend_from_slice(&self.frames[body..end]);
            let [method, header, body, end] = [new_method, new_header, new_body, out.len()].map(|it| it as u32);
            *at = Offsets { method, header, body, end };
        }
        Batch { frames: out, messages: self.messages }
    }

    /// One copy, in which the channel numbers are changed, and each method's payload by `amend`.
    #[inline]
    pub(crate) fn write_to(&self, outbox: &mut Outbox, channel: u16, mut amend: impl FnMut(&mut [u8])) {
        outbox.write(self.frames.len(), |out| {
            let start = out.len();
            out.extend_from_slice(self.frames);
            let frames = &mut out[start..];
            for at in &self.messages {
                for frame in [at.method, at.header, if at.body < at.end { at.body } else { at.header }] {
                    frames[frame as usize + 1..][..2].copy_from_slice(&channel.to_be_bytes());
                }
                amend(&mut frames[at.method_payload()]);
            }
        });
    }
}

/// A batch as a policy is shown it.
#[derive(Clone, Copy)]
pub struct BatchEvent<'a> {
    pub client: &'a Arc<ClientInfo>,
    pub channel: u16,
    pub mode: ChannelMode,
    pub batch: &'a Batch<'a>,
}

impl BatchEvent<'_> {
    /// Lends one of its publishes as the event that it would be alone.
    pub fn with_publish<T>(&self, index: usize, look: impl FnOnce(&MessageEvent) -> T) -> Option<T> {
        let (Self { client, channel, mode, .. }, content) = (*self, self.batch.contents().nth(index)?);
        let Publish { exchange, routing_key, .. } = Publish::parse(content.method).ok()?;
        let (properties, size, body) = (content.properties, content.size, content.body());
        Some(look(&MessageEvent {
            client,
            channel,
            mode,
            exchange,
            routing_key,
            properties,
            size,
            body,
            delivery: None,
        }))
    }
}

/// Publishes in a row that go on, all with the same edit or none.
#[derive(Debug)]
pub struct Passed {
    pub count: usize,
    pub edit: Option<HeaderEdit>,
}

/// The policy has seen no more of the batch than this covers. The rest is offered again.
pub struct BatchVerdict {
    pub passed: Vec<Passed>,
    /// On the publish after those, if there is one.
    pub next: MessageVerdict,
}

#[cfg(test)]
mod tests {
    use std::io::IoSlice;

    use proptest::prelude::*;

    use super::*;
    use crate::frame::{Properties, TableBuilder, Value};
    use crate::testing::{PUBLISH, frame};

    const ON_FIRST: (u16, MethodId) = (1, MethodId::BASIC_PUBLISH);
    const LIMITS: (usize, u32) = (LONGEST_BATCH, 4096);

    fn publish(channel: u16, properties: &[u8], pieces: &[&[u8]]) -> Vec<u8> {
        let (mut bytes, mut header) = (frame(channel, PUBLISH), Vec::new());
        ContentHeader { body_size: pieces.concat().len() as u64, properties }.encode(&mut header);
        Frame { kind: Kind::Header, channel, payload: &header }.encode(&mut bytes);
        pieces.iter().for_each(|payload| Frame { kind: Kind::Body, channel, payload }.encode(&mut bytes));
        bytes
    }

    fn written(batch: &Batch, channel: u16) -> Vec<u8> {
        let (mut outbox, mut slices) = (Outbox::default(), [IoSlice::new(&[]); 4]);
        batch.write_to(&mut outbox, channel, |_| ());
        let used = outbox.slices(&mut slices);
        slices[..used].iter().map(|slice| &**slice).collect::<Vec<_>>().concat()
    }

    #[test]
    fn it_ends_before_whatever_is_not_one_more_of_the_same() {
        let usual = publish(1, &[0, 0], &[b"body"]);
        let others = [
            publish(2, &[0, 0], &[b"body"]),
            publish(1, &[0, 0], &[b"bo", b"dy"]),
            publish(1, &[0, 0], &[b"", b"body"]),
            publish(1, &[0, 0], &[&[0; 4097]]),
            publish(1, b"not admitted", &[b"body"]),
            usual[..usual.len() - 1].to_vec(),
            vec![9; 8],
        ];
        for other in others {
            let bytes = [&usual[..], &usual, &other, &usual].concat();
            let batch = Batch::scan(&bytes, ON_FIRST, LIMITS, |content| content.properties != b"not admitted");
            assert_eq!((batch.len(), batch.frames().len(), batch.size()), (2, 2 * usual.len(), 8));
        }
    }

    #[test]
    fn it_is_bounded_in_count_and_in_bytes() {
        let count = |body: &[u8], most| {
            Batch::scan(&publish(1, &[0, 0], &[body]).repeat(200), ON_FIRST, (most, 4096), |_| true).len()
        };
        assert_eq!([count(b"x", 3), count(b"x", usize::MAX), count(&[0; 4096], usize::MAX)], [3, LONGEST_BATCH, 8]);
    }

    proptest! {
        #[test]
        fn it_leaves_as_its_publishes_would_one_by_one(
            publishes in prop::collection::vec((0..300usize, any::<bool>()), 1..LONGEST_BATCH),
        ) {
            let mark = TableBuilder::default().with("seen", Value::Bool(true));
            let marked = Properties { headers: Some(mark.table()), ..Properties::default() }.to_vec();
            let all = |channel, edits: bool| {
                let one = |&(size, is_edited): &(usize, bool)| {
                    let body = vec![size as u8; size];
                    let pieces = if size == 0 { &[][..] } else { &[&body[..]] };
                    publish(channel, if edits && is_edited { &marked } else { &[0, 0] }, pieces)
                };
                publishes.iter().flat_map(one).collect::<Vec<_>>()
            };
            let input = all(1, false);
            let batch = Batch::scan(&input, ON_FIRST, LIMITS, |_| true);
            prop_assert!(batch.routes().map(|(_, size)| size as usize).eq(publishes.iter().map(|it| it.0)));
            prop_assert_eq!(written(&batch, 700), all(700, false));

            let edit = |is_edited: bool| HeaderEdit::new(mark.clone(), Vec::new()).filter(|_| is_edited);
            let passed: Vec<_> = publishes.iter().map(|it| Passed { count: 1, edit: edit(it.1) }).collect();
            prop_assert_eq!(written(&batch.edited(&passed, &mut Vec::new()), 700), all(700, true));
        }
    }
}
