//! A file of `USER:HASH` lines, as `htpasswd` writes it.

use std::collections::BTreeMap;

use amqplug_sdk::hashes;

pub struct PasswordFile(BTreeMap<String, String>);

impl PasswordFile {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut users = BTreeMap::new();
        for (number, line) in (1..).zip(text.lines().map(str::trim)) {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let mistake = |why: &str| format!("passwords: line {number}: {why}");
            let parts = line.rsplit_once(':').map(|(user, hash)| (user.trim_end(), hash.trim_start()));
            let (user, hash) = parts
                .filter(|(user, _)| !user.is_empty())
                .ok_or_else(|| mistake(r#"expected USER:HASH; a file is named by secrets.passwords.file = "PATH""#))?;
            if user.contains(char::is_control) {
                return Err(mistake("it has a control character; lines must end in LF or CRLF"));
            }
            hashes::check_hash(hash).map_err(|why| mistake(&why))?;
            if users.insert(user.into(), hash.into()).is_some() {
                return Err(mistake(&format!("the user '{user}' is on an earlier line too")));
            }
        }
        Ok(Self(users))
    }

    pub fn hash_of(&self, user: &str) -> Option<&str> {
        self.0.get(user).map(String::as_str)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn any_hash(&self) -> &str {
        self.0.values().next().map_or("", String::as_str)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_blanks_and_line_ends_change_nothing() {
        let file = PasswordFile::parse("# ours\r\n\r\n shop : $2y$a \r\nurn:app:$argon2id$b").unwrap();
        assert_eq!(
            ["shop", "urn:app", "# ours"].map(|user| file.hash_of(user)),
            [Some("$2y$a"), Some("$argon2id$b"), None]
        );
    }

    #[test]
    fn a_mistake_is_named_by_its_line() {
        for (text, error) in [
            ("a:$2y$\nb", "line 2: expected USER:HASH"),
            ("\n:$2y$", "line 2: expected USER:HASH"),
            ("a:$2y$\rb:$2y$", "line 1: it has a control character"),
            ("a:plain", "line 1: it is neither"),
            ("a:$2y$\na:$2y$", "line 2: the user 'a'"),
        ] {
            assert!(PasswordFile::parse(text).err().unwrap().contains(error), "{text}");
        }
    }
}
