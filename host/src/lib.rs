//! An AMQP 0-9-1 proxy for RabbitMQ with WebAssembly policy plugins.

mod admin;
mod cli;
mod config;
mod crypto;
mod families;
mod logging;
mod net;
mod plugin;

pub use cli::run;
