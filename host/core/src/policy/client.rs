//! What a policy knows of a client, and what it can tell one.

use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::names::{Names, Translator, Way};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reply {
    pub code: u16,
    pub text: String,
}

impl Reply {
    pub fn new(code: u16, text: impl Into<String>) -> Self {
        Self { code, text: text.into() }
    }
}

/// Where a client connects from.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Peer {
    /// None on a Unix socket. With the PROXY protocol, the address that its header gave.
    pub address: Option<SocketAddr>,
    pub tls: bool,
}

#[derive(Clone, Debug, Default)]
pub struct ClientInfo {
    pub id: u64,
    pub peer: Peer,
    pub user: Box<str>,
    pub vhost: Box<str>,
    /// The checked entries of its client properties; see `frame::Table`.
    pub properties: Box<[u8]>,
    /// What a plugin has said of it at its login.
    pub names: Option<Arc<Names>>,
    /// Its pool's, once it has named a vhost.
    pub login: Option<Arc<Login>>,
    /// It makes a plugin's calls, and no plugin hears of it.
    pub is_caller: bool,
}

impl ClientInfo {
    #[inline]
    pub fn broker_user(&self) -> &str {
        self.names.as_ref().and_then(|names| names.login.as_ref()).map_or(&self.user, |(user, _)| user)
    }

    #[inline]
    pub fn broker_vhost(&self) -> &str {
        self.names.as_ref().and_then(|names| names.vhost.as_deref()).unwrap_or(&self.vhost)
    }

    #[inline]
    pub fn translator(&self, way: Way) -> Option<Translator<'_>> {
        let maps = &self.names.as_ref()?.maps;
        Some(Translator {
            maps,
            way,
            user: (&self.user, self.broker_user()),
            vhost: (&self.vhost, self.broker_vhost()),
        })
    }

    pub fn has_other_login(&self) -> bool {
        self.names.as_ref().is_some_and(|names| names.login.is_some())
    }
}

/// What a broker is dialled with.
#[derive(Clone)]
pub struct Login {
    pub(crate) group: Arc<str>,
    /// None for an auth pool, which only checks a password before its client has named a vhost.
    pub(crate) vhost: Option<Vec<u8>>,
    pub(crate) user: Vec<u8>,
    pub(crate) password: Vec<u8>,
}

impl std::fmt::Debug for Login {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Login")
    }
}
