//! Properties of the parsers.

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::method::Argument;
use super::*;

const DEPTH: u32 = 64;

fn bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), 0..=most)
}

fn sized(tag: u8, bytes: &[u8]) -> Vec<u8> {
    [&[tag][..], &(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// An encoded value, written without the code under test, and how many levels it nests.
fn value() -> impl Strategy<Value = (Vec<u8>, u32)> {
    let widths = [("V", 0), ("tbB", 1), ("su", 2), ("Ii", 4), ("D", 5), ("lLT", 8)];
    let fixed: Vec<_> = widths.iter().flat_map(|&(tags, width)| tags.bytes().map(move |tag| (tag, width))).collect();
    let leaf = prop_oneof![
        4 => (select(fixed), any::<[u8; 8]>()).prop_map(|((tag, width), bytes)| [&[tag], &bytes[..width]].concat()),
        1 => prop::num::f32::NORMAL.prop_map(|number| [&b"f"[..], &number.to_be_bytes()].concat()),
        1 => prop::num::f64::NORMAL.prop_map(|number| [&b"d"[..], &number.to_be_bytes()].concat()),
        2 => (select(&b"Sx"[..]), bytes(20)).prop_map(|(tag, bytes)| sized(tag, &bytes)),
    ];
    leaf.prop_map(|leaf| (leaf, 0)).prop_recursive(4, 24, 4, |inner| {
        (any::<bool>(), vec(inner, 0..4)).prop_map(|(is_table, values)| {
            let (tag, name) = if is_table { (b'F', &b"\x01k"[..]) } else { (b'A', &b""[..]) };
            let body: Vec<_> = values.iter().flat_map(|(value, _)| [name, value].concat()).collect();
            (sized(tag, &body), 1 + values.iter().map(|&(_, depth)| depth).max().unwrap_or(0))
        })
    })
}

#[derive(Clone, Debug)]
struct Sample {
    entries: Vec<(Vec<u8>, Vec<u8>)>,
    encoded: Vec<u8>,
    depth: u32,
}

fn table() -> impl Strategy<Value = Sample> {
    vec((bytes(6), value()), 0..6).prop_map(|all| Sample {
        encoded: all.iter().flat_map(|(name, (value, _))| [&[name.len() as u8][..], name, value].concat()).collect(),
        depth: 1 + all.iter().map(|&(_, (_, depth))| depth).max().unwrap_or(0),
        entries: all.into_iter().map(|(name, (value, _))| (name, value)).collect(),
    })
}

fn method_ids() -> Vec<MethodId> {
    let all = (0..=90).flat_map(|class| (0..=120).map(move |method| MethodId(class, method)));
    all.filter(|id| id.name().is_some()).collect()
}

/// Mostly zeros, so that lengths are short and some prefix is often a whole method.
fn method_like() -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![12 => Just(0), 2 => 1..4u8, 1 => any::<u8>()];
    (select(method_ids()), vec(byte, 60))
        .prop_map(|(MethodId(class, method), rest)| [&class.to_be_bytes()[..], &method.to_be_bytes(), &rest].concat())
}

fn frames() -> impl Strategy<Value = Vec<(Kind, u16, Vec<u8>)>> {
    vec((select(&[Kind::Method, Kind::Header, Kind::Body, Kind::Heartbeat][..]), any::<u16>(), bytes(40)), 1..6)
}

proptest! {
    #[test]
    fn any_split_of_a_stream_gives_the_same_frames(frames in frames(), reads in vec(1..30usize, 1..20)) {
        let mut stream = Vec::new();
        for (kind, channel, payload) in &frames {
            Frame { kind: *kind, channel: *channel, payload }.encode(&mut stream);
        }
        let (mut unread, mut buffer, mut found) = (&stream[..], Vec::new(), Vec::new());
        for &count in reads.iter().cycle().take(stream.len()) {
            buffer.extend(unread.split_off(..count.min(unread.len())).unwrap());
            while let Parsed::Frame(frame, rest) = Frame::parse(&buffer, 40).unwrap() {
                found.push((frame.kind, frame.channel, frame.payload.to_vec()));
                buffer = rest.to_vec();
            }
        }
        prop_assert_eq!((found, buffer), (frames, Vec::new()));
    }

    #[test]
    fn a_frame_never_asks_for_bytes_past_its_end(payload in bytes(40), cut in any::<Index>()) {
        let mut whole = Vec::new();
        Frame { kind: Kind::Body, channel: 1, payload: &payload }.encode(&mut whole);
        let len = cut.index(whole.len());
        let end = if len < PREFIX_LEN { PREFIX_LEN } else { whole.len() };
        prop_assert_eq!(Frame::parse(&whole[..len], 40), Ok(Parsed::Missing(end - len)));
    }

    #[test]
    fn a_bad_frame_is_refused_as_early_as_it_shows(size in 1..u32::MAX, kind in 9..=u8::MAX, end in 0..FRAME_END) {
        let large = prefix(Kind::Method, 1, size as usize);
        prop_assert_eq!(Frame::parse(&large, size - 1), Err(Malformed::FrameTooLarge(size)));
        prop_assert_eq!(Frame::parse(&large, size), Ok(Parsed::Missing(size as usize + 1)));
        let (odd, unended) = ([kind, 0, 0, 0, 0, 0, 0], [8, 0, 0, 0, 0, 0, 0, end]);
        prop_assert_eq!(Frame::parse(&odd, size), Err(Malformed::FrameType(kind)));
        prop_assert_eq!(Frame::parse(&unended, size), Err(Malformed::FrameEnd));
    }

    #[test]
    fn a_method_has_one_length_and_encodes_to_the_same_bytes(input in method_like()) {
        let whole = (0..=input.len()).find(|&len| Method::parse(&input[..len]).is_ok());
        for len in 0..=input.len() {
            let payload = &input[..len];
            match Method::parse(payload) {
                Ok(method) => {
                    prop_assert_eq!((Some(len), method.id()), (whole, MethodId::of(payload)));
                    prop_assert_eq!(method.to_vec(), payload);
                    prop_assert!(describe(&method).len() <= method.arguments().len());
                }
                Err(why) if whole.is_some_and(|whole| len > whole) => prop_assert_eq!(why, Malformed::TrailingBytes),
                Err(why) => prop_assert_eq!(why, Malformed::Truncated),
            }
        }
    }

    #[test]
    fn the_quick_publish_parser_agrees_with_the_full_one(mut input in method_like()) {
        input[..4].copy_from_slice(&[0, 60, 0, 40]);
        for payload in (0..input.len()).map(|len| &input[..len]) {
            let full = Method::parse(payload).map(|method| match method {
                Method::BasicPublish { exchange, routing_key, flags, .. } => Publish { exchange, routing_key, flags },
                other => panic!("{other:?}"),
            });
            prop_assert_eq!(Publish::parse(payload), full);
        }
    }

    #[test]
    fn a_long_text_is_cut_between_characters(text in "\\PC{0,300}") {
        let payload = Method::ChannelClose { code: 200, text: text.as_bytes(), class: 0, method: 0 }.to_vec();
        let Ok(Method::ChannelClose { text: kept, .. }) = Method::parse(&payload) else { panic!("{payload:?}") };
        prop_assert_eq!(kept, &text.as_bytes()[..text.floor_char_boundary(255)]);
    }

    #[test]
    fn a_table_gives_back_its_entries(sample in table()) {
        let table = Table(&sample.encoded);
        let entries: Vec<_> = table.entries().map(|entry| (entry.name.to_vec(), entry.encoded.to_vec())).collect();
        prop_assert_eq!(entries, sample.entries);
        let copy = TableBuilder::filtered(table, |_| true);
        prop_assert_eq!(copy.table(), table);
        for entry in table.entries() {
            let mut encoded = Vec::new();
            entry.value.encode(&mut encoded);
            prop_assert_eq!(Value::parse(&encoded), Ok(entry.value));
        }
    }

    #[test]
    fn a_table_passes_at_its_own_depth_and_no_less(sample in table()) {
        prop_assert_eq!(Table(&sample.encoded).check(sample.depth), Ok(()));
        prop_assert_eq!(Table(&sample.encoded).check(sample.depth - 1), Err(Malformed::TooDeep));
    }

    #[test]
    fn a_damaged_table_passes_only_if_all_of_it_can_be_read(sample in table(), at in any::<Index>(), byte: u8, cut: bool) {
        let mut damaged = [&sample.encoded[..], b"\0V"].concat();
        let at = at.index(damaged.len());
        if cut { damaged.truncate(at) } else { damaged[at] = byte }
        let read: usize = Table(&damaged).entries().map(|entry| 1 + entry.name.len() + entry.encoded.len()).sum();
        prop_assert!(Table(&damaged).check(DEPTH).is_err() || read == damaged.len());
    }

    #[test]
    fn properties_survive_a_round_trip(
        texts in vec(option::of(bytes(255)), 10),
        headers in option::of(table()),
        (delivery_mode, priority, timestamp, body_size) in any::<(Option<u8>, Option<u8>, Option<u64>, u64)>(),
    ) {
        let text = |at: usize| texts[at].as_deref();
        let properties = Properties {
            content_type: text(0),
            content_encoding: text(1),
            headers: headers.as_ref().map(|sample| Table(&sample.encoded)),
            delivery_mode,
            priority,
            correlation_id: text(2),
            reply_to: text(3),
            expiration: text(4),
            message_id: text(5),
            timestamp,
            kind: text(6),
            user_id: text(7),
            app_id: text(8),
            cluster_id: text(9),
        };
        let (encoded, mut payload) = (properties.to_vec(), Vec::new());
        prop_assert_eq!(Properties::parse(&encoded), Ok(properties));
        prop_assert_eq!(Properties::check(&encoded, DEPTH), Ok(properties.headers));
        prop_assert_eq!(Properties::parse(&encoded[..encoded.len() - 1]), Err(Malformed::Truncated));
        let longer = [&encoded[..], &[0]].concat();
        prop_assert_eq!(Properties::parse(&longer), Err(Malformed::TrailingBytes));
        let header = ContentHeader { body_size, properties: &encoded };
        header.encode(&mut payload);
        prop_assert_eq!(ContentHeader::parse(&payload), Ok(header));
    }

    #[test]
    fn no_bytes_make_a_parser_panic(input in prop_oneof![bytes(80), method_like()]) {
        let _ = (Frame::parse(&input, u32::MAX), Method::parse_checked(&input, DEPTH), Publish::parse(&input));
        let _ = (ContentHeader::parse(&input), Properties::check(&input, DEPTH), Value::parse(&input));
        let _ = (Table(&input).check(DEPTH), Table(&input).entries().count(), Body::Framed(&input).to_vec());
    }
}

#[test]
fn a_table_nested_far_too_deep_is_refused_without_following_it() {
    const LEVELS: u32 = 200_000;
    let level = |inside: u32| [&b"\0F"[..], &(inside * 6).to_be_bytes()].concat();
    let nested: Vec<_> = (0..LEVELS).rev().flat_map(level).collect();
    assert_eq!(Table(&nested).check(DEPTH), Err(Malformed::TooDeep));
}

#[test]
fn what_the_broker_cannot_decode_is_refused() {
    for number in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
        let single = [&b"\0f"[..], &(number as f32).to_be_bytes()].concat();
        assert_eq!(Table(&single).check(DEPTH), Err(Malformed::NotFinite));
        let double = TableBuilder::default().with("", Value::Float(number));
        assert_eq!(double.table().check(DEPTH), Err(Malformed::NotFinite));
    }
    assert_eq!(Table(b"\0U\0\0").check(DEPTH), Err(Malformed::FieldType(b'U')));
    for queue in [&b"\xff"[..], "\u{ffff}".as_bytes()] {
        assert_eq!(Method::QueuePurge { ticket: 0, queue, flags: 0 }.check(DEPTH), Err(Malformed::NotUtf8));
    }
}

#[test]
fn every_request_is_answered_by_its_own_ok() {
    for (request, answer) in method_ids().into_iter().filter_map(|id| Some((id, id.answer()?))) {
        assert_eq!(answer.to_string(), format!("{request}-ok"));
    }
}

#[test]
fn a_secret_is_never_described() {
    let update = Method::UpdateSecret { secret: b"hunter2", reason: b"" };
    assert!(matches!(update.arguments()[0], ("secret", Argument::Secret)));
    let properties = TableBuilder::default().with("Api-Token", Value::Text(b"hunter2"));
    let login = Method::ConnectionStartOk {
        properties: properties.table(),
        mechanism: b"PLAIN",
        response: b"\0user\0hunter2",
        locale: b"",
    };
    assert!(!format!("{:?}", [describe(&update), describe(&login)]).contains("hunter2"));
}
