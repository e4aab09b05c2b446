//! Checks passwords against bcrypt and Argon2 hashes, on other threads than the workers.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use amqplug_core::frame::code;
use argon2::{Algorithm, Argon2, Params, PasswordHash, PasswordVerifier};
use tokio::sync::Semaphore;

use super::bindings::calls::{CallResult, Failure};
use super::bindings::types::Reply;

const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// A check cannot be stopped, so these keep it to a few seconds.
const MOST_BCRYPT_COST: u32 = 15;
const MOST_ARGON2_KIB: u32 = 128 << 10;
const MOST_ARGON2_PASSES: u32 = 16;

/// A flood of logins leaves half of the cores to traffic.
static PLACES: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new(std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, 4)))
});

pub enum Hash {
    Bcrypt(String),
    Argon2(Box<PasswordHash>),
}

impl Hash {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.starts_with("$2") {
            let parts: bcrypt::HashParts = text.parse().map_err(|_| "the bcrypt hash is damaged")?;
            return match parts.get_cost() {
                4..=MOST_BCRYPT_COST => Ok(Self::Bcrypt(text.into())),
                _ => Err(format!("the cost of a bcrypt hash must be from 4 to {MOST_BCRYPT_COST}")),
            };
        }
        if !text.starts_with("$argon2") {
            return Err("it is neither a bcrypt hash, as `htpasswd -B` writes, nor an Argon2 one".into());
        }
        let is_whole = |it: &PasswordHash| it.hash.is_some() && Algorithm::try_from(it.algorithm.as_str()).is_ok();
        let hash = PasswordHash::new(text).ok().filter(is_whole);
        let params = hash.as_ref().and_then(|hash| Params::try_from(hash).ok());
        let (hash, params) = hash.zip(params).ok_or("the Argon2 hash is damaged")?;
        if params.m_cost() > MOST_ARGON2_KIB || params.t_cost() > MOST_ARGON2_PASSES {
            return Err(format!("an Argon2 hash may ask for m={MOST_ARGON2_KIB} and t={MOST_ARGON2_PASSES} at most"));
        }
        Ok(Self::Argon2(Box::new(hash)))
    }

    fn matches(&self, password: &[u8]) -> bool {
        match self {
            Self::Bcrypt(hash) => bcrypt::verify(password, hash).unwrap_or(false),
            Self::Argon2(hash) => Argon2::default().verify_password(password, &**hash).is_ok(),
        }
    }
}

pub struct Verification {
    password: Vec<u8>,
    hash: Hash,
}

impl Verification {
    pub fn new(password: Vec<u8>, hash: &str) -> Result<Self, String> {
        Ok(Self { password, hash: Hash::parse(hash)? })
    }

    pub fn weight(&self) -> usize {
        self.password.len() + size_of::<PasswordHash>()
    }

    /// Blocks.
    pub fn run(&self) -> CallResult {
        if self.hash.matches(&self.password) {
            return CallResult::Done;
        }
        let text = "ACCESS_REFUSED - the password does not match".into();
        CallResult::Failed(Failure::Refused(Reply { code: code::ACCESS_REFUSED, text }))
    }

    /// Must run on a worker. The time that it waits for a place counts toward its timeout.
    pub fn start(self, timeout: Duration, answer: impl FnOnce(CallResult) + Send + 'static) {
        let deadline = Instant::now() + timeout.min(LONGEST_WAIT);
        let check = async {
            let place = PLACES.acquire().await.ok()?;
            // The place stays taken until the thread is done, even past the timeout.
            tokio::task::spawn_blocking(move || (self.run(), place).0).await.ok()
        };
        tokio::spawn(async move {
            let result = tokio::time::timeout_at(deadline.into(), check).await;
            answer(result.ok().flatten().unwrap_or(CallResult::Failed(Failure::TimedOut)));
        });
    }
}

#[cfg(test)]
mod tests {
    use argon2::PasswordHasher;

    use super::*;

    fn hashes() -> [String; 2] {
        let argon2 = Argon2::from(Params::new(64, 1, 1, None).unwrap());
        [
            bcrypt::hash_with_salt("pässword", 4, [7; 16]).unwrap().to_string(),
            argon2.hash_password_with_salt("pässword".as_bytes(), &[7; 16]).unwrap().to_string(),
        ]
    }

    #[test]
    fn only_the_password_matches_its_hash() {
        for hash in hashes() {
            let matches = |password: &str| Hash::parse(&hash).unwrap().matches(password.as_bytes());
            assert_eq!(["pässword", "password", ""].map(matches), [true, false, false], "{hash}");
        }
    }

    #[test]
    fn a_damaged_weak_or_costly_hash_is_refused_without_being_quoted() {
        let [bcrypt, argon2] = hashes();
        for (hash, reason) in [
            (bcrypt[..59].into(), "damaged"),
            (bcrypt.replace("$04$", "$31$"), "from 4 to 15"),
            (argon2.rsplit_once('$').unwrap().0.into(), "damaged"),
            (argon2.replace("argon2id", "argon2x"), "damaged"),
            (argon2.replace("m=64", "m=4000000"), "at most"),
            ("$apr1$salt$digest".into(), "htpasswd -B"),
        ] {
            let error = Hash::parse(&hash).err().unwrap();
            assert!(error.contains(reason) && !error.contains(&hash), "{hash}: {error}");
        }
    }
}
