//! Whether and when to ask again for what the broker refuses after a loss.

use std::time::Duration;

use crate::frame::code;
use crate::id::Time;
use crate::policy::Reply;
use crate::rabbitmq::{FAILOVER_TIME, replies};

/// For a queue that is still being deleted, or that another client is about to declare again.
const SHORT_TIMEOUT: Duration = Duration::from_secs(2);
/// What is left of a recovery's time when one item is given up to save the rest.
const RESERVE: Duration = Duration::from_secs(1);
pub const LEAST_GAP: Duration = Duration::from_millis(25);
const LONGEST_GAP: Duration = Duration::from_millis(500);

/// `deadline` is the recovery's.
pub fn is_worthwhile(reply: &Reply, failing_since: Time, now: Time, deadline: Time) -> bool {
    if reply.code != code::NOT_FOUND && !replies::is_lock(reply) {
        return false;
    }
    let will_pass = replies::is_lock(reply) || replies::is_unavailable(reply);
    now < failing_since + if will_pass { FAILOVER_TIME } else { SHORT_TIMEOUT } && has_time(now, deadline)
}

pub fn has_time(now: Time, deadline: Time) -> bool {
    now + RESERVE < deadline
}

pub fn next_try(failing_since: Time, now: Time) -> Time {
    now + ((now - failing_since) / 2).clamp(LEAST_GAP, LONGEST_GAP)
}
