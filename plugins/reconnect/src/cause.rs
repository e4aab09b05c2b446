//! Tells lasting failures from passing ones. RabbitMQ gives both the same codes, so its texts decide.

use amqplug_sdk::{Cause, Reply};

const CONNECTION_FORCED: u16 = 320;
const INVALID_PATH: u16 = 402;
const ACCESS_REFUSED: u16 = 403;
const NOT_ALLOWED: u16 = 530;

/// A link was closed because its user or vhost no longer exists.
pub fn login_was_deleted(cause: &Cause) -> bool {
    matches!(cause, Cause::Closed(reply) if reply.code == CONNECTION_FORCED && says(reply, "' is deleted"))
}

/// A dial failed in a way that trying again will not cure.
pub fn login_was_refused(cause: &Cause) -> bool {
    let Cause::Closed(reply) = cause else { return false };
    match reply.code {
        INVALID_PATH | ACCESS_REFUSED => true,
        NOT_ALLOWED => !["connection limit", " is down", " is starting"].iter().any(|passing| says(reply, passing)),
        _ => login_was_deleted(cause),
    }
}

pub fn describe(cause: &Cause) -> String {
    match cause {
        Cause::Closed(reply) => format!("{} {}", reply.code, reply.text),
        Cause::Dropped(reason) => reason.clone(),
        Cause::Silent => "its heartbeats stopped".into(),
        Cause::Drained => "drained by an operator".into(),
    }
}

/// `str::contains` would add kilobytes of searcher to a plugin that is compiled at every cold start.
fn says(reply: &Reply, phrase: &str) -> bool {
    reply.text.as_bytes().windows(phrase.len()).any(|window| window == phrase.as_bytes())
}
