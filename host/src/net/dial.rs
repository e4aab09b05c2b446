//! Connections to brokers.

use std::sync::Arc;

use rustls::ClientConfig;
use rustls::pki_types::ServerName;

use crate::state::Upstream;

pub struct Target {
    pub upstream: Arc<Upstream>,
    pub host: String,
    pub port: u16,
    pub tls: Option<(Arc<ClientConfig>, ServerName<'static>)>,
}

pub struct Dialer {
    pub targets: Vec<Target>,
}

impl Dialer {
    /// Succeeds if the broker answers a protocol header with connection.start.
    pub async fn probe(&self, _upstream: &Arc<Upstream>) -> std::io::Result<()> {
        todo!()
    }
}
