//! Error messages that point at the mistake and give no secret away.

use super::file::File;

/// The least Jaro-Winkler similarity of a suggestion. An abbreviation such as `eu` for `europe` just reaches it.
const MIN_SIMILARITY: f64 = 0.8;

/// The known word most like `word`, unless none is much like it.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let scored = known.into_iter().filter_map(|known| Some((similarity(&word, &known.to_lowercase())?, known)));
    scored.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, known)| known)
}

/// The parts that differ must be alike too, or `basic.` and `_timeout` would make any two names similar.
fn similarity(a: &str, b: &str) -> Option<f64> {
    let [parts_a, parts_b] = [a, b].map(|name| name.split(['.', '_', '-']).collect::<Vec<_>>());
    // After a separator that is missing or extra, the parts no longer line up.
    let lined_up = |a: &str, b: &str| parts_a.len() == parts_b.len() || !(a.starts_with(b) || b.starts_with(a));
    let mut differing = parts_a.iter().zip(&parts_b).filter(|(a, b)| a != b).take_while(|(a, b)| lined_up(a, b));
    score(a, b).filter(|_| differing.all(|(a, b)| score(a, b).is_some()))
}

fn score(a: &str, b: &str) -> Option<f64> {
    // Jaro sees no moved letter between words of three, such as `gte` and `get`, unless they are padded.
    let pad = if a.len().max(b.len()) < 4 { " " } else { "" };
    Some(strsim::jaro_winkler(&format!("{a}{pad}"), &format!("{b}{pad}"))).filter(|score| *score >= MIN_SIMILARITY)
}

pub(super) fn unknown(what: &str, word: &str, known: &[&str]) -> String {
    let guess = nearest(word, known.iter().copied()).map(|guess| format!("; did you mean `{guess}`?"));
    let list = (!known.is_empty()).then(|| format!(" (known here: {})", known.join(", ")));
    format!("unknown {what} `{word}`{}{}", guess.unwrap_or_default(), list.unwrap_or_default())
}

/// A key that is spelt right may be in the wrong table.
fn unknown_toml_key(key: &str, known: &[&str]) -> String {
    const TABLES: [&str; 9] =
        ["listen", "http", "control", "log", "upstream_tls", "auth", "pool", "limits", "shutdown"];
    let has_key = |header: &str| {
        let parsed = toml::from_str::<File>(&format!("{header}\n{key:?} = 0"));
        !parsed.is_err_and(|error| error.message().starts_with("unknown field"))
    };
    let tables: Vec<_> = TABLES.iter().map(|table| format!("[{table}]")).filter(|header| has_key(header)).collect();
    if has_key("") {
        format!("unknown key `{key}` here; it belongs at the top, above every table")
    } else if !tables.is_empty() {
        format!("unknown key `{key}` here; it belongs in {}", tables.join(" or "))
    } else if known.contains(&"config") && nearest(key, known.iter().copied()).is_none() {
        unknown("key", key, known) + "; a plugin's own settings go in its `config`"
    } else {
        unknown("key", key, known)
    }
}

/// The parser's own rendering quotes the line, which may hold a password.
pub(super) fn toml_error(error: &toml::de::Error, text: &str) -> String {
    let message = error.message().trim().replace('\n', "; ");
    let mut quoted = message.split('`').skip(1).step_by(2);
    let unknown_key = message.starts_with("unknown field");
    let message = match quoted.next() {
        Some(key) if unknown_key => unknown_toml_key(key, &quoted.collect::<Vec<_>>()),
        _ => message.clone(),
    };
    let Some(before) = error.span().and_then(|span| text.get(..span.start)) else {
        return message;
    };
    let line = before.matches('\n').count() + 1;
    let pasted = text.lines().nth(line - 1).is_some_and(|line| line.contains(['\u{a0}', '“', '”', '‘', '’']));
    let message = if pasted { message + "; the line has a no-break space or curly quotes" } else { message };
    let key = before.rsplit('\n').next().and_then(|start| start.split_once('=')).map(|(key, _)| key.trim());
    match key.filter(|key| !unknown_key && key.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c))) {
        Some(key) => format!("line {line}: {key}: {message}"),
        None => format!("line {line}: {message}"),
    }
}

/// Gives the plugin SDK's refusal of an unknown setting the nearest known one, and its line in `text`
/// if only one line can be meant. None for any other message.
pub(super) fn unknown_plugin_setting(message: &str, text: &str) -> Option<String> {
    let (start, rest) = message.split_once("unknown setting `")?;
    let (key, known) = rest.split_once("`; expected one of: ")?;
    let sets_key = |line: &str| {
        let mut keys = line.split('#').next().unwrap_or(line).rsplit('=').skip(1);
        keys.any(|before| before.trim_end().rsplit([' ', '\t', '{', ',', '.']).next() == Some(key))
    };
    let lines: Vec<_> = text.lines().zip(1..).filter(|(line, _)| sets_key(line)).map(|(_, number)| number).collect();
    let place = if let [line] = lines[..] { format!("line {line}: ") } else { String::new() };
    Some(format!("{place}{start}{}", unknown("setting", key, &known.split(", ").collect::<Vec<_>>())))
}

/// Takes the login out of any URL that a message quotes.
pub fn redact(message: &str) -> String {
    let lines = message.split_inclusive('\n').map(|line| match (line.find("://"), line.rfind('@')) {
        (Some(scheme), Some(at)) if scheme < at && !line[..at].ends_with(' ') => {
            format!("{}{}", &line[..scheme + 3], &line[at + 1..])
        }
        _ => line.into(),
    });
    lines.collect()
}
