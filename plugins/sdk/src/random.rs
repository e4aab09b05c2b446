//! Random numbers, not for keys or secrets.

pub fn next() -> u64 {
    crate::host::random::next()
}
