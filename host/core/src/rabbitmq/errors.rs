//! The errors that the proxy gives in the broker's place. Applications and libraries match on the
//! broker's codes and words, so these are the same.

use std::fmt::Display;

use crate::close_reason::{Checked, CloseReason};
use crate::frame::{Method, MethodId, Publish, code, flag};

pub const EXPECTED_HEADER: &str = "expected content header for class 60";
pub const EXPECTED_BODY: &str = "expected content body";
pub const BODY_TOO_LONG: &str = "expected content body no longer than its header declared";

/// Lets through the requests that a broker answers.
pub fn check_request(method: Method) -> Checked {
    let unsupported = |detail| Err(CloseReason::error(code::NOT_IMPLEMENTED, method.id(), detail));
    match method {
        Method::BasicQos { prefetch_size: 1.., .. } => unsupported("prefetch_size!=0"),
        Method::ChannelFlow { flags } if flags & flag::FLOW_ACTIVE == 0 => unsupported("active=false"),
        Method::BasicRecover { flags } | Method::BasicRecoverAsync { flags } if flags & flag::REQUEUE == 0 => {
            unsupported("requeue=false")
        }
        Method::BasicRecoverAsync { .. } => Ok(()),
        _ if method.id().answer().is_some() => Ok(()),
        _ => Err(CloseReason::error(code::COMMAND_INVALID, method.id(), "unimplemented method")),
    }
}

#[inline(always)]
pub fn check_publish(payload: &[u8]) -> Checked {
    match Publish::parse(payload) {
        Ok(publish) if publish.flags & flag::PUBLISH_IMMEDIATE == 0 => Ok(()),
        Ok(_) => Err(CloseReason::error(code::NOT_IMPLEMENTED, MethodId::BASIC_PUBLISH, "immediate=true")),
        Err(why) => Err(cannot_decode(MethodId::BASIC_PUBLISH, why)),
    }
}

pub fn parse_method(payload: &[u8], table_depth: u32) -> Checked<Method<'_>> {
    Method::parse_checked(payload, table_depth).map_err(|why| cannot_decode(MethodId::of(payload), why))
}

fn cannot_decode(about: MethodId, why: impl Display) -> Box<CloseReason> {
    CloseReason::error(code::FRAME_ERROR, about, format_args!("cannot decode {about}: {why}"))
}

/// The broker's channel crashes on these, and so this is its code.
pub fn malformed_properties(why: impl Display) -> Box<CloseReason> {
    CloseReason::general(code::INTERNAL_ERROR, format_args!("malformed message properties: {why}"))
}

pub fn frame_too_large(about: MethodId, len: usize, frame_max: u32) -> Box<CloseReason> {
    let detail = format_args!("frame_too_large: {len} bytes is over the broker's frame_max of {frame_max}");
    CloseReason::error(code::FRAME_ERROR, about, detail)
}

pub fn message_too_large(size: u64, most: u64, setting: &str) -> Box<CloseReason> {
    let detail = format_args!("message size {size} is larger than configured max size {most} ({setting})");
    CloseReason::error(code::PRECONDITION_FAILED, MethodId::BASIC_PUBLISH, detail)
}

pub fn expected_method_frame() -> Box<CloseReason> {
    CloseReason::general(code::UNEXPECTED_FRAME, "expected method frame, got non method frame")
}

pub fn heartbeat_on_channel() -> Box<CloseReason> {
    CloseReason::general(code::UNEXPECTED_FRAME, "type 8, a heartbeat, belongs on channel 0")
}

pub fn unexpected_on_connection(about: MethodId) -> Box<CloseReason> {
    CloseReason::error(code::CHANNEL_ERROR, about, "unexpected method in connection state running")
}

pub fn channel_not_open(about: MethodId) -> Box<CloseReason> {
    CloseReason::error(code::CHANNEL_ERROR, about, "expected 'channel.open'")
}

pub fn channel_already_open() -> Box<CloseReason> {
    CloseReason::error(code::CHANNEL_ERROR, MethodId::CHANNEL_OPEN, "second 'channel.open' seen")
}

pub fn too_many_channels(most: u16) -> Box<CloseReason> {
    let detail = format_args!("number of channels opened ({most}) has reached the negotiated channel_max ({most})");
    CloseReason::general(code::NOT_ALLOWED, detail)
}

pub fn too_many_broker_channels(most: u16) -> Box<CloseReason> {
    let detail = format_args!("number of channels opened has reached the broker's channel_max ({most})");
    CloseReason::error(code::NOT_ALLOWED, MethodId::CHANNEL_OPEN, detail)
}

pub fn consumer_tag_in_use(tag: &[u8]) -> Box<CloseReason> {
    let tag = String::from_utf8_lossy(tag);
    CloseReason::error(
        code::NOT_ALLOWED,
        MethodId::BASIC_CONSUME,
        format_args!("attempt to reuse consumer tag '{tag}'"),
    )
}

pub fn out_of_memory(about: MethodId, what: &str) -> Box<CloseReason> {
    CloseReason::error(
        code::RESOURCE_ERROR,
        about,
        format_args!("limits.buffer_total leaves no memory for another {what}"),
    )
}

pub fn too_many_consumers(most: usize) -> Box<CloseReason> {
    let detail = format_args!("reached the maximum of {most} consumers on a channel");
    CloseReason::error(code::NOT_ALLOWED, MethodId::BASIC_CONSUME, detail)
}

pub fn unknown_delivery_tag(about: MethodId, tag: u64) -> Box<CloseReason> {
    CloseReason::error(code::PRECONDITION_FAILED, about, format_args!("unknown delivery tag {tag}"))
}

pub fn remote_guest() -> Box<CloseReason> {
    let detail = "user 'guest' can only connect via localhost; see auth.allow_remote_guest";
    CloseReason::general(code::ACCESS_REFUSED, detail)
}
