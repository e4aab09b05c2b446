//! The HTTP client with which plugins are fetched.

use std::time::Duration;

use ureq::Agent;
use ureq::config::ConfigBuilder;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// It trusts the system's authorities, or those that `SSL_CERT_FILE` names.
pub fn client(timeout: Duration) -> ConfigBuilder<AgentScope> {
    let found = rustls_native_certs::load_native_certs().certs;
    let roots: Vec<_> = found.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .unversioned_rustls_crypto_provider(crate::crypto::provider());
    Agent::config_builder()
        .tls_config(tls.build())
        .http_status_as_error(false)
        .timeout_global(Some(timeout))
        .user_agent(concat!("amqplug/", env!("CARGO_PKG_VERSION")))
}
