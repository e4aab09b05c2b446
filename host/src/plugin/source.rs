//! Where a plugin's file comes from, and the digest that pins it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use url::Url;

use super::load::bundled;

pub const MAX_NAME_LEN: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Bundled(&'static str),
    File(PathBuf),
    /// `https://` or `oci://`.
    Remote(Url),
}

impl Source {
    pub fn bundled(name: &str) -> Result<Self> {
        let names: Vec<_> = bundled::ALL.iter().map(|plugin| plugin.name).collect();
        match names.iter().find(|&&known| known == name) {
            Some(name) => Ok(Self::Bundled(name)),
            None => bail!("no bundled plugin is named {name:?}; give its path, or one of: {}", names.join(", ")),
        }
    }

    /// An address, or a file that is taken from `folder`.
    pub fn at(path: &Path, folder: &Path) -> Result<Self> {
        let Some(address) = address_in(path) else {
            return Ok(Self::File(std::path::absolute(folder.join(path)).context("a plugin's path is empty")?));
        };
        let url = Url::parse(address).map_err(|error| anyhow!("a plugin's address is not valid: {error}"))?;
        ensure!(matches!(url.scheme(), "https" | "oci"), "a plugin's address must start with https:// or oci://");
        ensure!(
            url.username().is_empty() && url.password().is_none(),
            "a plugin's address cannot hold a login; name that in `credentials`"
        );
        ensure!(url.has_host() && url.path().len() > 1, "a plugin's address needs a host and a path");
        Ok(Self::Remote(url))
    }

    /// What `at` takes. None for a bundled plugin.
    pub fn path(&self) -> Option<PathBuf> {
        match self {
            Self::Bundled(_) => None,
            Self::File(path) => Some(path.clone()),
            Self::Remote(url) => Some(url.as_str().into()),
        }
    }

    pub fn is_on_by_default(&self) -> bool {
        bundled::ALL.iter().any(|plugin| plugin.on_by_default && *self == Self::Bundled(plugin.name))
    }

    /// However its path is spelt.
    pub fn is_same_file(&self, other: &Self) -> bool {
        matches!((self, other), (Self::File(one), Self::File(other)) if one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other)))
    }

    pub fn is_on_server_of(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Remote(one), Self::Remote(other)) if one.authority() == other.authority())
    }
}

/// The query is left out, since that of a signed address is a secret.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Bundled(name) => write!(f, "bundled:{name}"),
            Self::File(path) => path.display().fmt(f),
            Self::Remote(url) => f.write_str(&url[..url::Position::AfterPath]),
        }
    }
}

fn address_in(path: &Path) -> Option<&str> {
    let text = path.to_str()?.trim();
    let (scheme, _) = text.split_once("://")?;
    scheme.bytes().all(|byte| byte.is_ascii_alphabetic()).then_some(text)
}

/// The file's name up to its first dot, or an address's up to its tag, with `-` for whatever a name may not hold.
pub fn name_of_file(path: &Path) -> String {
    let (path, ends) = match address_in(path) {
        Some(address) => (Path::new(address.split(['?', '#']).next().unwrap_or(address)), ".:@"),
        None => (path, "."),
    };
    let file = path.file_name().unwrap_or_default().to_string_lossy();
    let stem = file.trim_start_matches('.').chars().take_while(|&letter| !ends.contains(letter));
    stem.map(|letter| if letter.is_ascii_alphanumeric() || letter == '_' { letter } else { '-' })
        .take(MAX_NAME_LEN)
        .collect()
}

/// A file's SHA-256, in lower-case hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Pin(String);

impl Pin {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Pin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_lowercase();
        let digits = text.strip_prefix("sha256:").unwrap_or(&text);
        match digits.len() == 64 && digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            true => Ok(Self(digits.into())),
            false => Err("a SHA-256 is 64 hexadecimal digits, as sha256sum prints them".into()),
        }
    }
}

impl TryFrom<String> for Pin {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_names_its_plugin_and_shows_no_query() {
        for address in
            ["https://a.test/v1/guard.v2.wasm?key=a/b", "oci://a.test:5000/team/guard:1.2", "oci://a/guard@x"]
        {
            assert_eq!(name_of_file(Path::new(address)), "guard");
            assert!(!Source::at(Path::new(address), Path::new("/")).unwrap().to_string().contains("key"));
        }
    }

    #[test]
    fn other_addresses_are_refused_without_being_quoted() {
        for (address, reason) in [
            ("http://a.test/p.wasm", "https:// or oci://"),
            ("https://me:hunter2@a.test/p.wasm", "`credentials`"),
            ("oci://a.test", "a host and a path"),
        ] {
            let error = Source::at(Path::new(address), Path::new("/")).unwrap_err().to_string();
            assert!(error.contains(reason) && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn a_pin_is_taken_as_tools_print_it() {
        let pin = Pin("ab".repeat(32));
        for text in [pin.0.clone(), format!(" sha256:{}\n", pin.0), pin.0.to_uppercase()] {
            assert_eq!(text.parse(), Ok(pin.clone()));
        }
        assert!("abab".parse::<Pin>().is_err() && "zz".repeat(32).parse::<Pin>().is_err());
    }
}
