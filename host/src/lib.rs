//! An AMQP 0-9-1 proxy for RabbitMQ with WebAssembly policy plugins.

mod config;
mod frame;
mod net;
mod state;
