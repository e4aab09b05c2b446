//! Settings that are named by a variable or a file, and the mask that keeps them out of all output.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::load::read_file;

const MAX_SIZE: u64 = 1 << 20;
const HIDDEN: &str = "***";
/// A part of a secret that is shorter than this gives nothing away, and would hide much else.
const SHORTEST_PART: usize = 4;

/// Where a secret is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = r#"a secret is named by { env = "NAME" } or { file = "PATH" }"#)]
pub enum Secret {
    Env { env: String },
    File { file: PathBuf },
}

impl Secret {
    pub fn within(self, folder: &Path) -> Result<Self> {
        Ok(match self {
            Self::File { file } => {
                Self::File { file: std::path::absolute(folder.join(file)).context("a secret's path is empty")? }
            }
            variable => variable,
        })
    }

    pub fn read(&self) -> Result<String> {
        let (place, text) = match self {
            // The error's own text would quote the value.
            Self::Env { env } => {
                (format!("the variable {env}"), std::env::var(env).map_err(|_| anyhow!("it is not set")))
            }
            Self::File { file } => (file.display().to_string(), read_text(file)),
        };
        let text = text.with_context(|| format!("cannot read {place}"))?;
        let text = text.trim_end_matches(['\r', '\n']);
        ensure!(!text.is_empty(), "{place} is empty");
        Ok(text.into())
    }
}

fn read_text(path: &Path) -> Result<String> {
    let bytes = read_file(path, MAX_SIZE)?;
    let (text, _, is_garbled) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_garbled, "it is not text; write a binary key in hexadecimal or base64");
    Ok(text.into_owned())
}

/// Has the shape of the settings that it fills in. A number is a place in an array.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Table")]
pub struct Secrets(BTreeMap<String, Node>);

/// Serde's usual error would quote a secret that was written in its place.
#[derive(Deserialize)]
#[serde(untagged, expecting = r#"a secret is named by SETTING = { env = "NAME" } or SETTING = { file = "PATH" }"#)]
enum Table {
    Of(BTreeMap<String, Node>),
}

impl From<Table> for Secrets {
    fn from(Table::Of(entries): Table) -> Self {
        Self(entries)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = r#"a secret is named by { env = "NAME" } or { file = "PATH" }"#)]
enum Node {
    Secret(Secret),
    Table(Secrets),
}

impl Secrets {
    pub fn within(self, folder: &Path) -> Result<Self> {
        let entries = self.0.into_iter().map(|(key, node)| match node {
            Node::Secret(secret) => Ok((key, Node::Secret(secret.within(folder)?))),
            Node::Table(inner) => Ok((key, Node::Table(inner.within(folder)?))),
        });
        entries.collect::<Result<_>>().map(Self)
    }

    /// Reads each secret into its place, and returns what hides them.
    pub fn fill_in(&self, settings: &mut Value) -> Result<Mask> {
        let mut found = Vec::new();
        self.fill_in_at("secrets", settings, &mut found)?;
        Ok(Mask::of(&found))
    }

    fn fill_in_at(&self, outer: &str, settings: &mut Value, found: &mut Vec<String>) -> Result<()> {
        for (key, node) in &self.0 {
            let path = format!("{outer}.{key}");
            let place = match settings {
                Value::Null | Value::Object(_) => &mut settings[key],
                Value::Array(items) => {
                    let item = key.parse().ok().and_then(|index: usize| items.get_mut(index));
                    item.with_context(|| format!("{path}: the array in `config` has no such place; the first is 0"))?
                }
                _ => bail!("{outer} is a table, but in `config` it is not"),
            };
            match node {
                Node::Table(inner) => inner.fill_in_at(&path, place, found)?,
                Node::Secret(secret) => {
                    ensure!(place.is_null(), "{path} is also set in `config`");
                    let text = secret.read().context(path)?;
                    *place = text.as_str().into();
                    found.push(text);
                }
            }
        }
        Ok(())
    }
}

/// Settings that are read from files as secrets are, and are not hidden.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Files(BTreeMap<String, FileNode>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = r#"a file is named by SETTING = "PATH""#)]
enum FileNode {
    Path(PathBuf),
    Table(Files),
}

impl Files {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn within(self, folder: &Path) -> Result<Self> {
        let entries = self.0.into_iter().map(|(key, node)| match node {
            FileNode::Path(path) => {
                Ok((key, FileNode::Path(std::path::absolute(folder.join(path)).context("a path in files is empty")?)))
            }
            FileNode::Table(inner) => Ok((key, FileNode::Table(inner.within(folder)?))),
        });
        entries.collect::<Result<_>>().map(Self)
    }

    pub fn fill_in(&self, settings: &mut Value) -> Result<()> {
        self.places().fill_in_at("files", settings, &mut Vec::new())
    }

    fn places(&self) -> Secrets {
        let place = |node: &FileNode| match node {
            FileNode::Path(file) => Node::Secret(Secret::File { file: file.clone() }),
            FileNode::Table(inner) => Node::Table(inner.places()),
        };
        Secrets(self.0.iter().map(|(key, node)| (key.clone(), place(node))).collect())
    }
}

/// The texts to hide, longest first.
#[derive(Clone, Default)]
pub struct Mask(Vec<String>);

impl Mask {
    /// Covers each secret as it is, as programs quote it, and line by line as they print it.
    pub fn of(secrets: &[String]) -> Self {
        let mut forms = Vec::new();
        for secret in secrets {
            let quoted = [Value::from(secret.as_str()).to_string(), format!("{secret:?}")];
            forms.extend(quoted.map(|quoted| quoted[1..quoted.len() - 1].to_owned()));
            forms.extend(secret.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_PART).map(String::from));
            forms.push(secret.clone());
        }
        forms.retain(|form| !form.is_empty());
        forms.sort_by(|a, b| b.len().cmp(&a.len()).then_with(|| a.cmp(b)));
        forms.dedup();
        Self(forms)
    }

    #[inline]
    pub fn hide<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.0
            .iter()
            .fold(text.into(), |text, form| if text.contains(form) { text.replace(form, HIDDEN).into() } else { text })
    }

    #[inline]
    pub fn hide_in(&self, text: &mut String) {
        if let Cow::Owned(hidden) = self.hide(text) {
            *text = hidden;
        }
    }

    pub fn hide_in_json(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.hide_in(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.hide_in_json(item)),
            Value::Object(entries) => entries.values_mut().for_each(|item| self.hide_in_json(item)),
            _ => {}
        }
    }

    /// The proxy logs a reply's text, which has been cut to 255 bytes.
    pub fn hide_in_reply(&self, text: &str) -> String {
        if text.len() > 250 { self.hide_in_cut(text) } else { self.hide(text).into_owned() }
    }

    /// For text that may have been cut in the middle of a secret.
    pub fn hide_in_cut(&self, text: &str) -> String {
        let text = self.hide(text);
        let starts_secret = |at: &usize| self.0.iter().any(|form| form.starts_with(&text[*at..]));
        let starts = text.char_indices().map(|(at, _)| at).take_while(|at| text.len() - at >= SHORTEST_PART);
        starts.into_iter().find(starts_secret).map_or_else(|| text.to_string(), |at| format!("{}{HIDDEN}", &text[..at]))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn filled(secrets: &str, mut settings: Value, content: &[u8]) -> Result<Value> {
        let folder = tempfile::tempdir()?;
        std::fs::write(folder.path().join("key"), content)?;
        toml::from_str::<Secrets>(secrets)?.within(folder.path())?.fill_in(&mut settings)?;
        Ok(settings)
    }

    #[test]
    fn secrets_go_into_tables_and_arrays() {
        let secrets = "a.file = 'key'\nb.file.file = 'key'\nrules.1.password.file = 'key'";
        let settings = filled(secrets, json!({ "rules": [{}, { "user": "u" }] }), b"\xef\xbb\xbf s3 \r\n").unwrap();
        let rules = json!([{}, { "user": "u", "password": " s3 " }]);
        assert_eq!(settings, json!({ "a": " s3 ", "b": { "file": " s3 " }, "rules": rules }));
    }

    #[test]
    fn mistakes_are_named() {
        for (secrets, content, reason) in [
            ("n.file = 'key'", &b"x"[..], "secrets.n is also set"),
            ("n.m.file = 'key'", b"x", "secrets.n is a table"),
            ("list.0.file = 'key'", b"x", "no such place"),
            ("a.file = 'key'", b"\n", "key is empty"),
            ("a.file = 'key'", b"\x80", "not text"),
            ("a.file = 'other'", b"x", "secrets.a: cannot read"),
            ("a = { file = 'key', env = 'A' }", b"x", "a secret is named by"),
        ] {
            let error = format!("{:#}", filled(secrets, json!({ "n": 1, "list": [] }), content).unwrap_err());
            assert!(error.contains(reason), "{error}");
        }
    }

    #[test]
    fn a_mask_covers_quoted_printed_and_cut_secrets() {
        let mask = Mask::of(&["first\"line\nsecond line".into()]);
        assert_eq!(mask.hide(r#"{"key":"first\"line\nsecond line"}"#), r#"{"key":"***"}"#);
        assert_eq!(mask.hide("second line"), "***");
        assert_eq!(mask.hide_in_cut("it is seco"), "it is ***");
        assert_eq!(mask.hide_in_cut("it is not"), "it is not");
    }
}
