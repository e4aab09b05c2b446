//! Whatever a parser accepts must encode to the bytes that it came from.

use amqplug_core::frame::*;

const DEPTH: u32 = 64;

/// The input as a stream of frames, and as one method.
pub fn frames(input: &[u8]) {
    method(input);
    let (mut unread, mut encoded) = (input, Vec::new());
    while let Ok(Parsed::Frame(frame, rest)) = Frame::parse(unread, MIN_FRAME_MAX) {
        frame.encode(&mut encoded);
        method(frame.payload);
        unread = rest;
    }
    assert_eq!([&encoded, unread].concat(), input);
}

fn method(payload: &[u8]) {
    let parsed = Method::parse(payload);
    if MethodId::of(payload) == MethodId::BASIC_PUBLISH {
        assert_eq!(Publish::parse(payload).err(), parsed.err());
    }
    let Ok(method) = parsed else { return };
    assert_eq!(method.to_vec(), payload);
    if method.check(DEPTH).is_ok() {
        describe(&method);
    }
}

/// The input as a table, as properties and as a content header.
pub fn tables(input: &[u8]) {
    table(Table(input));
    if let Ok(properties) = Properties::parse(input) {
        // The two lowest flag bits name no property.
        let encoded = properties.to_vec();
        assert_eq!((encoded[0], encoded[1], &encoded[2..]), (input[0], input[1] & !3, &input[2..]));
        let headers_pass = properties.headers.is_none_or(table);
        assert_eq!(Properties::check(input, DEPTH).is_ok(), headers_pass);
    }
    if let Ok(header) = ContentHeader::parse(input) {
        let mut encoded = Vec::new();
        header.encode(&mut encoded);
        assert_eq!(encoded, input);
    }
}

/// Says whether it passes the check.
fn table(table: Table) -> bool {
    for entry in table.entries() {
        let mut encoded = Vec::new();
        entry.value.encode(&mut encoded);
        assert_eq!(Value::parse(&encoded), Ok(entry.value));
    }
    let passes = table.check(DEPTH).is_ok();
    assert!(!passes || TableBuilder::filtered(table, |_| true).table() == table);
    passes
}
