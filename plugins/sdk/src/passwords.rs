//! The plugin's table needs `grant = ["passwords"]`.

/// The client's, during a login.
pub fn password() -> Option<Vec<u8>> {
    crate::host::passwords::password()
}
