//! The proxy's log. Lines carry the plugin's name, and are cut in length and limited in rate.
//!
//! Use [`debug!`](crate::debug), [`info!`](crate::info), [`warn!`](crate::warn) and [`error!`](crate::error):
//! `println!` goes nowhere on `wasm32-unknown-unknown`.

pub use crate::bindings::base::amqplug::plugin::log::Level;

pub fn write(level: Level, text: &str) {
    crate::host::log::write(level, text);
}

/// Logs a line at the debug level, formatted as by `format!`.
#[macro_export]
macro_rules! debug {
    ($($format:tt)+) => { $crate::log::write($crate::log::Level::Debug, &::std::format!($($format)+)) };
}

/// Logs a line at the info level, formatted as by `format!`.
#[macro_export]
macro_rules! info {
    ($($format:tt)+) => { $crate::log::write($crate::log::Level::Info, &::std::format!($($format)+)) };
}

/// Logs a line at the warn level, formatted as by `format!`.
#[macro_export]
macro_rules! warn {
    ($($format:tt)+) => { $crate::log::write($crate::log::Level::Warn, &::std::format!($($format)+)) };
}

/// Logs a line at the error level, formatted as by `format!`.
#[macro_export]
macro_rules! error {
    ($($format:tt)+) => { $crate::log::write($crate::log::Level::Error, &::std::format!($($format)+)) };
}
