//! Random numbers.

/// Not for keys or secrets.
pub fn next() -> u64 {
    crate::host::random::next()
}

/// From the operating system, fit for keys and nonces. More than 64 KiB is a fault.
pub fn secure_bytes(count: u32) -> Vec<u8> {
    crate::host::random::secure_bytes(count)
}
