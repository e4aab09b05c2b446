//! Who may see the console.

use std::net::IpAddr;

use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, HOST, HeaderMap};
use hyper::http::uri::Authority;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::config::Console;

/// A web server on this machine that passes requests on makes all of them look local.
const FORWARDED: [&str; 3] = ["forwarded", "x-forwarded-for", "x-real-ip"];

/// With a token, the page itself is open to all, since it is what asks for the token.
pub fn check(
    console: &Console,
    headers: &HeaderMap,
    peer: IpAddr,
    is_data: bool,
) -> Result<(), (StatusCode, &'static str)> {
    let is_local = peer.to_canonical().is_loopback() && !FORWARDED.iter().any(|name| headers.contains_key(*name));
    match &console.token {
        None if !is_local => {
            Err((StatusCode::FORBIDDEN, "the console answers only on loopback until console.token_file is set\n"))
        }
        _ if !has_known_host(console, headers) => {
            Err((StatusCode::MISDIRECTED_REQUEST, "the console does not go by this name; add it to console.hosts\n"))
        }
        Some(token) if is_data && !has_token(token, headers) => {
            Err((StatusCode::UNAUTHORIZED, "the console's token is missing or wrong\n"))
        }
        _ => Ok(()),
    }
}

/// Another site can point its own name at this address, but cannot make a browser send any of these.
fn has_known_host(console: &Console, headers: &HeaderMap) -> bool {
    let Some(authority) = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok()) else {
        return false;
    };
    let host = authority.host().trim_matches(['[', ']']).trim_end_matches('.').to_lowercase();
    host == "localhost" || host.parse::<IpAddr>().is_ok() || console.hosts.contains(&host)
}

fn has_token(token: &str, headers: &HeaderMap) -> bool {
    let given = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    given.is_some_and(|(scheme, given)| {
        scheme.eq_ignore_ascii_case("bearer") && Sha256::digest(given.trim()).ct_eq(&Sha256::digest(token)).into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(token: Option<&str>, peer: &str, headers: &[(&'static str, &str)]) -> u16 {
        let console = Console { token: token.map(String::from), hosts: vec!["proxy.example".into()] };
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        check(&console, &headers, peer.parse().unwrap(), true).map_or_else(|(status, _)| status.as_u16(), |()| 200)
    }

    #[test]
    fn without_a_token_only_this_machine_is_answered() {
        assert_eq!(status(None, "::ffff:127.0.0.1", &[("host", "[::1]:15673")]), 200);
        assert_eq!(status(None, "192.0.2.7", &[("host", "localhost")]), 403);
        assert_eq!(status(None, "127.0.0.1", &[("host", "localhost"), ("x-forwarded-for", "192.0.2.7")]), 403);
    }

    #[test]
    fn a_token_is_needed_from_everywhere_and_does_not_excuse_the_host() {
        let right = ("authorization", "bearer secret");
        assert_eq!(status(Some("secret"), "192.0.2.7", &[("host", "Proxy.Example.:80"), right]), 200);
        assert_eq!(status(Some("secret"), "127.0.0.1", &[("host", "localhost")]), 401);
        assert_eq!(status(Some("secrets"), "127.0.0.1", &[("host", "localhost"), right]), 401);
        assert_eq!(status(Some("secret"), "127.0.0.1", &[("host", "localhost.evil.example"), right]), 421);
        assert_eq!(status(Some("secret"), "127.0.0.1", &[right]), 421);
    }
}
