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
pub(crate) const ENOUGH_BYTES: usize = buffer::LARGE / 4;

/// A bit for each message of a batch, the lowest for the first.
pub type Places = u64;

/// `range` is not empty.
#[inline]
pub fn places(range: Range<usize>) -> Places {
    Places::MAX >> (LONGEST_BATCH - range.len()) << range.start
}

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
    fn parse(
        frames: &[u8],
        start: u32,
        (channel, id): (u16, MethodId),
        max_payload: u32,
        admits: impl Fn(&[u8], &[u8]) -> bool,
    ) -> Option<Self> {
        let Ok(Parsed::Frame(method, rest)) = Frame::parse(&frames[start as usize..], max_payload) else { return None };
        if (method.kind, method.channel, MethodId::of(method.payload)) != (Kind::Method, channel, id) {
            return None;
        }
        let (content, after) = Content::following(method, rest, max_payload)?;
        let (header, end) = (frames.len() - rest.len(), frames.len() - after.len());
        let body = header + content.header_len() + OVERHEAD;
        let has_one_body_frame = content.size == 0 || (end - body - OVERHEAD) as u64 == content.size;
        let at = Self { method: start, header: header as u32, body: body as u32, end: end as u32 };
        (has_one_body_frame && admits(content.method, content.properties)).then_some(at)
    }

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

    /// The next message, if it differs from this one in its body alone. Most do, and two comparisons then check it.
    #[inline(always)]
    fn next_alike(self, frames: &[u8], channel: u16, max_payload: u32) -> Option<Self> {
        let (method, header, body) =
            (self.end, self.end + self.header - self.method, self.end + self.body - self.method);
        let head = &frames[self.method as usize..self.body as usize];
        let (next, rest) = frames[method as usize..].split_at_checked(head.len())?;
        let properties = self.properties().start - self.method as usize;
        let (before_size, size) = next[..properties].split_last_chunk()?;
        if !(head.starts_with(before_size) && head[properties..] == next[properties..]) {
            return None;
        }
        let end = match (u64::from_be_bytes(*size), Frame::parse(rest, max_payload)) {
            (0, _) => body,
            (size, Ok(Parsed::Frame(it, _)))
                if (it.kind, it.channel, it.payload.len() as u64) == (Kind::Body, channel, size) =>
            {
                body + (it.payload.len() + OVERHEAD) as u32
            }
            _ => return None,
        };
        Some(Self { method, header, body, end })
    }
}

/// Whole publishes or deliveries, back to back, each with one body frame at most.
pub struct Batch<'a> {
    frames: &'a [u8],
    messages: ArrayVec<Offsets, LONGEST_BATCH>,
}

impl<'a> Batch<'a> {
    /// Takes up to `most` from the start of `bytes`, while `admits` takes their method and properties. Whatever stops
    /// it, errors included, is left to the path that handles one frame at a time.
    #[inline(always)]
    pub(crate) fn scan(
        bytes: &'a [u8],
        (channel, id): (u16, MethodId),
        (most, max_payload): (usize, u32),
        admits: impl Fn(&[u8], &[u8]) -> bool,
    ) -> Self {
        let (mut messages, mut last, mut end) = (ArrayVec::new(), None::<Offsets>, 0);
        while messages.len() < most.min(LONGEST_BATCH)
            && (end as usize) < ENOUGH_BYTES
            && let Some(at) = last
                .and_then(|last| last.next_alike(bytes, channel, max_payload))
                .or_else(|| Offsets::parse(bytes, end, (channel, id), max_payload, &admits))
        {
            messages.push(at);
            (last, end) = (Some(at), at.end);
        }
        Self { frames: &bytes[..end as usize], messages }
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
    pub(crate) fn routes(&self) -> impl Iterator<Item = (Publish<'a>, u32)> {
        self.messages.iter().filter_map(|at| Some((Publish::parse(&self.frames[at.method_payload()]).ok()?, at.size())))
    }

    /// Each method that publishes in a row have, with their places.
    #[inline]
    pub fn runs(&self) -> impl Iterator<Item = (Publish<'a>, Places)> {
        let (method, mut start) = (|at: &Offsets| &self.frames[at.method_payload()], 0);
        self.messages.chunk_by(move |a, b| method(a) == method(b)).filter_map(move |run| {
            start += run.len();
            Some((Publish::parse(method(&run[0])).ok()?, places(start - run.len()..start)))
        })
    }

    /// Those of the bodies at these places.
    #[inline]
    pub fn sizes(&self, places: Places) -> impl Iterator<Item = u32> {
        self.at(places).map(Offsets::size)
    }

    #[inline]
    pub fn properties(&self, places: Places) -> impl Iterator<Item = &'a [u8]> {
        self.at(places).map(|at| &self.frames[at.properties()])
    }

    #[inline]
    fn at(&self, places: Places) -> impl Iterator<Item = Offsets> {
        self.messages.iter().enumerate().filter(move |(place, _)| places >> place & 1 == 1).map(|(_, &at)| at)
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

    /// A copy in `out`. `edits` are in the order of their places.
    pub(crate) fn edited<'b>(mut self, edits: &[Edited], out: &'b mut Vec<u8>) -> Batch<'b> {
        out.clear();
        let mut edits = edits.iter().peekable();
        for (place, at) in self.messages.iter_mut().enumerate() {
            while edits.next_if(|it| it.places >> place == 0).is_some() {}
            let edit = edits.peek().filter(|it| it.places >> place & 1 == 1).map(|it| &it.edit);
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

/// Publishes that go on with the same edit.
#[derive(Debug)]
pub struct Edited {
    pub places: Places,
    pub edit: HeaderEdit,
}

/// The policy has seen no more of the batch than this covers. The rest is offered again.
pub struct BatchVerdict {
    /// How many go on, from the first.
    pub passed: usize,
    pub edits: Vec<Edited>,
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
            let batch = Batch::scan(&bytes, ON_FIRST, LIMITS, |_, properties| properties != b"not admitted");
            assert_eq!((batch.len(), batch.frames().len(), batch.size()), (2, 2 * usual.len(), 8));
        }
    }

    #[test]
    fn a_message_is_checked_behind_its_like_as_it_is_alone() {
        let scan = |bytes: &[u8]| {
            Batch::scan(bytes, ON_FIRST, LIMITS, |method, properties| {
                method == PUBLISH.to_vec() && properties == [0, 0]
            })
            .frames()
            .len()
        };
        let first = publish(1, &[0, 0], &[b"body"]);
        for second in [&[][..], &[&b"body"[..]], &[b"a longer body"]].map(|pieces| publish(1, &[0, 0], pieces)) {
            assert_eq!(scan(&[&first[..], &second].concat()), first.len() + second.len());
            for (place, bit) in (0..second.len()).flat_map(|place| (0..8).map(move |bit| (place, bit))) {
                let mut damaged = second.clone();
                damaged[place] ^= 1 << bit;
                assert_eq!(scan(&[&first[..], &damaged].concat()), first.len() + scan(&damaged), "byte {place}");
            }
        }
    }

    #[test]
    fn it_is_bounded_in_count_and_in_bytes() {
        let count = |body: &[u8], most| {
            Batch::scan(&publish(1, &[0, 0], &[body]).repeat(200), ON_FIRST, (most, 4096), |_, _| true).len()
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
            let batch = Batch::scan(&input, ON_FIRST, LIMITS, |_, _| true);
            prop_assert!(batch.routes().map(|(_, size)| size as usize).eq(publishes.iter().map(|it| it.0)));
            prop_assert_eq!(written(&batch, 700), all(700, false));

            let edited = |(place, _)| Edited { places: 1u64 << place, edit: HeaderEdit::new(mark.clone(), Vec::new()).unwrap() };
            let edits: Vec<_> = publishes.iter().enumerate().filter(|(_, it)| it.1).map(edited).collect();
            prop_assert_eq!(written(&batch.edited(&edits, &mut Vec::new()), 700), all(700, true));
        }
    }
}
