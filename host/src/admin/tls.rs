//! Certificates and keys, from files to rustls configurations.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use rustls::client::WebPkiServerVerifier;

use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use super::verifier::BrokerVerifier;
use crate::config::{ClientTls, ServerTls};
use crate::crypto::provider;

pub fn toward_clients(tls: &ServerTls) -> Result<TlsAcceptor> {
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let builder = match &tls.client_ca {
        Some(path) => {
            let verifier = WebPkiClientVerifier::builder_with_provider(Arc::new(roots(path)?), provider()).build()?;
            builder.with_client_cert_verifier(verifier)
        }
        None => builder.with_no_client_auth(),
    };
    let config = builder.with_single_cert(certificates(&tls.cert)?, key(&tls.key)?);
    Ok(Arc::new(config.with_context(|| unusable(&tls.cert, &tls.key))?).into())
}

pub fn toward_brokers(tls: &ClientTls) -> Result<Arc<ClientConfig>> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let roots = Arc::new(tls.ca.as_deref().map_or_else(system_roots, roots)?);
    let authorities = tls.ca.as_deref().map(certificates).transpose()?.unwrap_or_default();
    let verifier =
        BrokerVerifier::new(WebPkiServerVerifier::builder_with_provider(roots, provider()).build()?, authorities);
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    Ok(Arc::new(match (&tls.cert, &tls.key) {
        (Some(cert), Some(key_path)) => {
            let config = builder.with_client_auth_cert(certificates(cert)?, key(key_path)?);
            config.with_context(|| unusable(cert, key_path))?
        }
        _ => builder.with_no_client_auth(),
    }))
}

fn unusable(cert: &Path, key: &Path) -> String {
    format!("cannot use the certificate {} with the key {}", cert.display(), key.display())
}

fn system_roots() -> Result<RootCertStore> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    ensure!(!store.is_empty(), "this system has no CA certificates; install them, or set `ca` in [upstream_tls]");
    Ok(store)
}

fn roots(path: &Path) -> Result<RootCertStore> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(certificates(path)?);
    ensure!(!store.is_empty(), "{} holds no usable CA certificate", path.display());
    Ok(store)
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let chain = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain = chain.and_then(|chain| if chain.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(chain) });
    chain.map_err(|error| unreadable(path, "certificate", error))
}

fn key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_file(path).map_err(|error| unreadable(path, "unencrypted private key", error))
}

/// The parser's other errors quote the file, which may be a key.
fn unreadable(path: &Path, what: &str, error: pem::Error) -> anyhow::Error {
    match error {
        pem::Error::Io(error) => anyhow!("cannot read {}: {error}", path.display()),
        _ => anyhow!("{} holds no {what} in PEM form", path.display()),
    }
}
