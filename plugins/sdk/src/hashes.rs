//! Checks passwords against bcrypt and Argon2 hashes, without holding up the worker.

use crate::calls::Context;
use crate::host;

/// Its result is `Done` if they match, and otherwise `Refused`.
pub fn verify(context: &Context, password: &[u8], hash: &str) {
    host::hashes::verify(context, password, hash);
}

/// Says why a hash cannot be used.
pub fn check_hash(hash: &str) -> Result<(), String> {
    host::hashes::check_hash(hash)
}
