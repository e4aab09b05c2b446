//! What a client's queues, exchanges, vhost and login are called at the broker.
//!
//! Frames are translated where they meet the client's socket, so all else works with the broker's names.

mod frames;
mod rule;

pub use frames::Translator;
pub use rule::{Kind, NameMap, Rule, Way};

/// They are fixed at the login.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Names {
    pub maps: Vec<NameMap>,
    pub vhost: Option<String>,
    /// The user and the password.
    pub login: Option<(String, Vec<u8>)>,
}

impl Names {
    /// Those of a later plugin.
    pub fn add(&mut self, later: Self) {
        self.maps.extend(later.maps);
        self.vhost = later.vhost.or(self.vhost.take());
        self.login = later.login.or(self.login.take());
    }

    pub(crate) fn weight(&self) -> usize {
        let login = self.login.as_ref().map_or(0, |(user, password)| user.len() + password.len());
        size_of::<Self>()
            + self.maps.iter().map(NameMap::weight).sum::<usize>()
            + self.vhost.as_ref().map_or(0, String::len)
            + login
    }
}

impl std::fmt::Debug for Names {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Names").field("maps", &self.maps).field("vhost", &self.vhost).finish_non_exhaustive()
    }
}
