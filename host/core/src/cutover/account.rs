//! A login that the proxy can make calls under.

use std::sync::Arc;

use crate::policy::{ClientInfo, Login};

/// It shows no password.
#[derive(Clone)]
pub struct Account {
    /// A client that has it, whose token may be newer. 0 if there is none now.
    pub(crate) client: u64,
    pub(crate) login: Arc<Login>,
}

impl Account {
    pub(crate) fn of(client: &ClientInfo) -> Option<Self> {
        Some(Self { client: client.id, login: client.login.clone()? })
    }

    pub fn user(&self) -> String {
        String::from_utf8_lossy(&self.login.user).into_owned()
    }

    pub fn group(&self) -> &str {
        &self.login.group
    }

    pub fn is_same(&self, other: &Self) -> bool {
        (&self.login.user, &self.login.password) == (&other.login.user, &other.login.password)
    }
}
