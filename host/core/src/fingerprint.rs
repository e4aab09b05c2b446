//! Recognises a message when the broker delivers it again.

use arrayvec::ArrayVec;
use highway::{HighwayHash, HighwayHasher, Key};

use crate::frame::{Method, Properties, Table, TableBuilder};
use crate::message::Content;
use crate::rabbitmq::changes_at_redelivery;

/// It is keyed, so that no publisher can make one message pass for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fingerprint([u64; 2]);

impl Fingerprint {
    /// `method` is the basic.deliver or basic.get-ok of `content`.
    #[inline]
    pub fn of(key: [u64; 4], queue: &[u8], mut method: Method, content: &Content) -> Option<Self> {
        let (exchange, routing_key) = method.route_mut()?;
        Some(Self::of_parts(key, queue, (exchange, routing_key), content))
    }

    #[inline]
    pub fn of_parts(key: [u64; 4], queue: &[u8], (exchange, routing_key): (&[u8], &[u8]), content: &Content) -> Self {
        let steady = steady_properties(content.properties);
        let parts = [queue, exchange, routing_key, steady.as_deref().unwrap_or(content.properties)];
        let mut hasher = HighwayHasher::new(Key(key));
        let lengths = parts.map(|part| (part.len() as u32).to_le_bytes());
        append_padded(&mut hasher, [lengths.as_flattened(), parts[0], parts[1], parts[2], parts[3]]);
        content.body().pieces().for_each(|piece| hasher.append(piece));
        Self(hasher.finalize128())
    }

    #[cfg(test)]
    pub fn numbered(number: u64) -> Self {
        Self([number, 0])
    }
}

/// The hasher is quicker at whole blocks than at gathering them. The first part has the others' lengths.
#[inline]
fn append_padded(hasher: &mut HighwayHasher, parts: [&[u8]; 5]) {
    const BLOCK: usize = 32;
    let mut gathered = ArrayVec::<u8, { 8 * BLOCK }>::new();
    if parts.iter().any(|part| gathered.try_extend_from_slice(part).is_err()) {
        return parts.iter().for_each(|part| hasher.append(part));
    }
    gathered.extend(std::iter::repeat_n(0, gathered.len().wrapping_neg() % BLOCK));
    hasher.append(&gathered);
}

/// The properties without what a broker changes at a redelivery. None if they are so already.
#[inline]
fn steady_properties(properties: &[u8]) -> Option<Vec<u8>> {
    let parsed = Properties::parse(properties).ok()?;
    let headers = parsed.headers?;
    if !headers.0.is_empty() && !headers.entries().any(|entry| changes_at_redelivery(entry.name)) {
        return None;
    }
    let kept = TableBuilder::filtered(headers, |name| !changes_at_redelivery(name));
    // A message without headers gains a table for them.
    Some(Properties { headers: Some(kept.table()).filter(|it| *it != Table::default()), ..parsed }.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::{Value, flag};

    const FIRST: Method =
        Method::BasicDeliver { tag: b"a", delivery_tag: 1, flags: 0, exchange: b"x", routing_key: b"k" };

    fn of(queue: &[u8], method: Method, headers: Option<&[&str]>, body: &[u8]) -> Fingerprint {
        let add = |table: TableBuilder, name: &&str| table.with(name, Value::Int(1));
        let headers = headers.map(|names| names.iter().fold(TableBuilder::default(), add));
        let properties = Properties { headers: headers.as_ref().map(TableBuilder::table), ..Properties::default() };
        Fingerprint::of([7; 4], queue, method, &Content::new(&[], &properties.to_vec(), body)).unwrap()
    }

    #[test]
    fn a_redelivery_has_the_same_one() {
        let again = Method::BasicGetOk {
            delivery_tag: 9,
            flags: flag::REDELIVERED,
            exchange: b"x",
            routing_key: b"k",
            messages: 3,
        };
        for (first, second) in [
            (None, &["x-delivery-count"][..]),
            (Some(&[][..]), &["x-acquired-count", "x-delivery-count"]),
            (Some(&["trace"]), &["x-delivery-count", "trace"]),
        ] {
            assert_eq!(of(b"q", FIRST, first, b"job"), of(b"q", again, Some(second), b"job"));
        }
    }

    #[test]
    fn any_other_difference_counts() {
        let shifted = Method::BasicDeliver { tag: b"a", delivery_tag: 1, flags: 0, exchange: b"", routing_key: b"xk" };
        let others = [
            of(b"r", FIRST, None, b"job"),
            of(b"q", shifted, None, b"job"),
            of(b"q", FIRST, Some(&["n"]), b"job"),
            of(b"q", FIRST, None, b"jog"),
        ];
        assert!(!others.contains(&of(b"q", FIRST, None, b"job")));
    }

    #[test]
    fn every_byte_counts_whatever_the_lengths() {
        let mut seen = std::collections::BTreeSet::new();
        for (queue, properties) in (1..=255).flat_map(|queue| [1, 40, 300].map(|properties| (queue, properties))) {
            for changed in 0..5 {
                let mut parts = [vec![0; queue], vec![0; 9], vec![1; properties], vec![0; 3]];
                parts.get_mut(changed).into_iter().for_each(|part| *part.last_mut().unwrap() = 2);
                let content = Content::new(&[], &parts[2], &parts[3]);
                assert!(seen.insert(Fingerprint::of_parts([7; 4], &parts[0], (b"", &parts[1]), &content)));
            }
        }
    }
}
