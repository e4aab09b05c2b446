//! What tells one pool from another.

use std::hash::{Hash, Hasher};

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

pub use crate::policy::Login;

/// A salted digest of a login, compared in constant time.
#[derive(Clone, Copy, Eq)]
pub struct PoolKey([u8; 32]);

impl PoolKey {
    pub fn of(login: &Login, salt: u64) -> Self {
        let mut digest = Sha256::new_with_prefix(salt.to_le_bytes());
        for part in [login.group.as_bytes(), &login.user, &login.password].into_iter().chain(login.vhost.as_deref()) {
            digest.update((part.len() as u64).to_le_bytes());
            digest.update(part);
        }
        Self(digest.finalize().into())
    }
}

impl PartialEq for PoolKey {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl Hash for PoolKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logins_whose_parts_join_to_the_same_bytes_have_different_keys() {
        let key = |user: &str, password: &str, vhost: Option<&str>| {
            let (user, password, vhost) = (user.into(), password.into(), vhost.map(Vec::from));
            PoolKey::of(&Login { group: "g".into(), vhost, user, password }, 0)
        };
        assert!(key("ab", "c", None) == key("ab", "c", None));
        for other in [key("a", "bc", None), key("ab", "c", Some("")), key("ab", "", Some("c"))] {
            assert!(other != key("ab", "c", None));
        }
    }
}
