//! OAuth 2. The token is the password, and the broker ignores the user name that comes with it.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD_INDIFFERENT as BASE64;
use serde_json::{Map, Value};

/// The signature alone has 43 characters.
const SHORTEST_TOKEN: usize = 64;

/// What a JSON web token says of itself.
#[derive(Debug, PartialEq, Eq)]
pub struct Claims {
    /// Empty if it names nobody.
    pub user: String,
    /// Since 1970.
    pub expires_at: Option<Duration>,
}

impl Claims {
    /// None for any other password. A broker reads spellings that are not read here, so what only looks
    /// like a token is taken for one that names nobody and has run out.
    pub fn of(password: &[u8]) -> Option<Self> {
        let mut parts = password.split(|&byte| byte == b'.');
        let (_header, payload, _signature) = (parts.next()?, parts.next()?, parts.next()?);
        let unreadable = || Self { user: String::new(), expires_at: Some(Duration::ZERO) };
        Self::read(payload).or_else(|| (password.len() >= SHORTEST_TOKEN).then(unreadable))
    }

    fn read(payload: &[u8]) -> Option<Self> {
        let claims: Map<String, Value> = serde_json::from_slice(&BASE64.decode(payload).ok()?).ok()?;
        let user = ["sub", "client_id"].into_iter().find_map(|name| claims.get(name)?.as_str());
        let seconds = claims.get("exp").and_then(Value::as_f64);
        let expires_at = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        Some(Self { user: user.unwrap_or_default().into(), expires_at })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token(claims: &str) -> Option<Claims> {
        Claims::of(format!("e30.{}.c2ln", BASE64.encode(claims)).as_bytes())
    }

    #[test]
    fn a_token_names_its_subject_or_else_its_client() {
        let claims = |user: &str, seconds: Option<u64>| Claims {
            user: user.into(),
            expires_at: seconds.map(Duration::from_secs),
        };
        assert_eq!(token(r#"{"client_id": "app", "sub": "ann", "exp": 12}"#), Some(claims("ann", Some(12))));
        assert_eq!(token(r#"{"client_id": "app", "exp": -1}"#), Some(claims("app", Some(0))));
        assert_eq!(token(r#"{"sub": 7, "exp": 1e300}"#), Some(claims("", None)));
    }

    #[test]
    fn a_token_in_another_spelling_names_nobody() {
        let respelled = format!("e30.e31.{}", "s".repeat(60));
        assert_eq!(
            Claims::of(respelled.as_bytes()),
            Some(Claims { user: "".into(), expires_at: Some(Duration::ZERO) })
        );
    }

    #[test]
    fn a_password_with_dots_is_no_token() {
        assert_eq!((Claims::of(b"my.own.secret"), token("[]"), Claims::of(b"e30.e30")), (None, None, None));
    }
}
