//! Flags, the environment and files.

pub mod units;
