//! OAuth 2. The token is the password, and the broker ignores the user name that comes with it.

use std::time::Duration;

use base64::Engine;
use base64::engine::{GeneralPurpose, general_purpose};
use serde_json::{Map, Value};

const BASE64: GeneralPurpose =
    GeneralPurpose::new(&base64::alphabet::URL_SAFE, general_purpose::NO_PAD.with_decode_allow_trailing_bits(true));

/// What a JSON web token says of itself.
#[derive(Debug, PartialEq, Eq)]
pub struct Claims {
    /// Empty if it names nobody.
    pub user: String,
    /// Since 1970.
    pub expires_at: Option<Duration>,
}

impl Claims {
    /// None for any other password.
    pub fn of(password: &[u8]) -> Option<Self> {
        let mut parts = password.split(|&byte| byte == b'.');
        let (_header, payload, _signature) = (parts.next()?, parts.next()?, parts.next()?);
        let claims: Map<String, Value> = serde_json::from_slice(&BASE64.decode(plain_spelling(payload)).ok()?).ok()?;
        let user = ["sub", "client_id"].into_iter().find_map(|name| claims.get(name)?.as_str());
        let seconds = claims.get("exp").and_then(Value::as_f64);
        let expires_at = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        Some(Self { user: user.unwrap_or_default().into(), expires_at })
    }
}

/// A broker checks the signature against its own spelling of the payload, so a client is free to choose another.
fn plain_spelling(payload: &[u8]) -> Vec<u8> {
    let plain = |&byte: &u8| match byte {
        b'+' | b'-' => Some(b'-'),
        b'/' | b'_' => Some(b'_'),
        _ => byte.is_ascii_alphanumeric().then_some(byte),
    };
    payload.iter().filter_map(plain).collect()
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
    fn a_token_in_another_spelling_names_the_same_user() {
        for payload in ["eyJzdWIiOiI_Pz8-In0", "eyJzdWIiOiI_Pz8-In1", "eyJzdWIiOiI/Pz8+In0=", "eyJz dWIiOiI_\nPz8-In0"]
        {
            assert_eq!(Claims::of(format!("e30.{payload}.c2ln").as_bytes()).unwrap().user, "???>");
        }
    }

    #[test]
    fn a_password_with_dots_is_no_token() {
        assert_eq!(Claims::of(format!("correct.horse.{}", "battery".repeat(10)).as_bytes()), None);
        assert_eq!((Claims::of(b"my.own.secret"), token("[]"), Claims::of(b"e30.e30")), (None, None, None));
    }
}
