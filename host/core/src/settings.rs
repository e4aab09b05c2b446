//! What the operator can set, as the core sees it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::upstream::Upstream;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// The group that serves every vhost without a route.
pub const DEFAULT_GROUP: &str = "default";

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub groups: Vec<Group>,
    /// The first match wins.
    pub routes: Vec<Route>,
    pub auth: AuthSettings,
    pub pool: PoolSettings,
    pub limits: Limits,
}

/// Brokers that can stand in for one another.
#[derive(Clone, Debug)]
pub struct Group {
    pub name: Arc<str>,
    pub upstreams: Vec<Arc<Upstream>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// `*` stands for any run of characters.
    pub vhost: String,
    pub group: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AuthSettings {
    pub recheck_after: Duration,
    pub allow_remote_guest: bool,
    /// For how long after a broker accepted a login it is admitted while none answers. Zero is off.
    pub admit_in_outage: Duration,
    /// The user is the name that comes with an OAuth token, and not the token's subject.
    pub trust_name_with_token: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PoolSettings {
    pub idle_timeout: Duration,
    /// Channels on one shared link; the broker's channel_max also applies.
    pub max_channels: u16,
    pub share_consumers: bool,
    /// For one dial, from the name lookup to connection.open-ok.
    pub connect_timeout: Duration,
    /// Asked of brokers, in seconds; 0 turns it off.
    pub heartbeat: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    pub handshake_timeout: Duration,
    /// Offered to clients, in seconds.
    pub heartbeat: u16,
    /// The frame_max offered to clients; 4096 at least.
    pub frame_size: u32,
    pub message_size: u64,
    pub table_depth: u32,
    pub channels_per_client: u16,
    pub clients: usize,
    pub links: usize,
    /// How long a client waits for its turn at `links`.
    pub link_wait: Duration,
    /// What may wait in each direction, apart from one message in transit.
    pub buffer_per_client: usize,
    /// All memory that peers can make grow, buffers or not.
    pub buffer_total: usize,
    /// State up to this is part of the proxy's fixed cost, so that a small `buffer_total` still has room for clients.
    pub uncounted_state: usize,
    /// For how long clients wait for memory before one that holds it and does not read is closed.
    pub memory_wait: Duration,
    /// The longest that any plugin can make a client wait, and that publishes are kept in an outage.
    pub max_hold: Duration,
    /// The longest that a held client's close or cancel goes unanswered.
    pub close_wait: Duration,
    /// Past this many in a row, the rest of a worker's tasks wait until other clients have been served.
    pub tasks_at_once: usize,
}

impl Default for AuthSettings {
    fn default() -> Self {
        Self {
            recheck_after: Duration::from_secs(60),
            allow_remote_guest: false,
            admit_in_outage: Duration::ZERO,
            trust_name_with_token: false,
        }
    }
}

impl Default for PoolSettings {
    fn default() -> Self {
        Self {
            idle_timeout: Duration::from_secs(5),
            max_channels: u16::MAX,
            share_consumers: false,
            connect_timeout: Duration::from_secs(5),
            heartbeat: 10,
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            handshake_timeout: Duration::from_secs(10),
            heartbeat: 60,
            frame_size: 128 * KIB as u32,
            message_size: 256 * MIB as u64,
            table_depth: 64,
            channels_per_client: 2047,
            clients: 100_000,
            links: 20_000,
            link_wait: Duration::from_secs(10),
            buffer_per_client: 4 * MIB,
            buffer_total: 1024 * MIB,
            uncounted_state: 4 * MIB,
            memory_wait: Duration::from_secs(20),
            max_hold: Duration::from_secs(15 * 60),
            close_wait: Duration::from_secs(4),
            tasks_at_once: 4096,
        }
    }
}

impl Limits {
    /// One message may be as large as its own limit allows; those on a client's other channels share the rest.
    pub(crate) fn most_unfinished(&self) -> usize {
        (self.message_size.min(self.buffer_total as u64) as usize).saturating_add(self.buffer_per_client)
    }
}

impl Settings {
    pub fn group(&self, name: &str) -> Option<&Group> {
        self.groups.iter().find(|group| &*group.name == name)
    }

    pub fn upstreams(&self) -> impl Iterator<Item = &Arc<Upstream>> {
        self.groups.iter().flat_map(|group| &group.upstreams)
    }

    pub fn in_rotation(&self, group: &str) -> Vec<Arc<Upstream>> {
        let upstreams = self.group(group).into_iter().flat_map(|group| &group.upstreams);
        upstreams.filter(|upstream| !upstream.draining.load(Relaxed)).cloned().collect()
    }

    pub fn group_name_for(&self, vhost: &str) -> &str {
        let route = self.routes.iter().find(|route| matches_pattern(&route.vhost, vhost));
        route.map_or(DEFAULT_GROUP, |route| &route.group)
    }
}

/// `*` stands for any run of characters.
pub fn matches_pattern(pattern: &str, text: &str) -> bool {
    let mut parts = pattern.split('*');
    let Some(mut rest) = parts.next().and_then(|head| text.strip_prefix(head)) else {
        return false;
    };
    let Some(tail) = parts.next_back() else {
        return rest.is_empty();
    };
    for part in parts {
        match rest.split_once(part) {
            Some((_, after)) => rest = after,
            None => return false,
        }
    }
    rest.ends_with(tail)
}

#[cfg(test)]
mod tests {
    use super::matches_pattern as matches;

    #[test]
    fn a_star_matches_any_run() {
        for (pattern, text) in [("/", "/"), ("*", ""), ("eu-*", "eu-1"), ("*-prod", "a-prod"), ("a*b*c", "abbc")] {
            assert!(matches(pattern, text), "{pattern} {text}");
        }
        for (pattern, text) in [("/", "/a"), ("eu-*", "us-1"), ("a*a", "a"), ("a*b*c", "acb")] {
            assert!(!matches(pattern, text), "{pattern} {text}");
        }
    }
}
