//! amqproxy's INI file.

use super::explain::unknown;
use super::file::{File, Listen};
use super::upstream::UpstreamUrl;

const MAIN_KEYS: &[&str] = &[
    "upstream",
    "log_level",
    "idle_connection_timeout",
    "max_upstream_channels",
    "term_timeout",
    "term_client_close_timeout",
    "http_port",
];
const LISTEN_KEYS: &[&str] = &["address", "bind", "port", "http_port", "log_level"];

pub fn has_main_section(text: &str) -> bool {
    text.lines().any(|line| section(content(line)).is_some_and(|name| name == "main"))
}

/// TOML would have it in quotes.
pub fn has_bare_url(text: &str) -> bool {
    text.lines().filter_map(|line| content(line).split_once('=')).any(|(_, value)| value.trim().starts_with("amqp"))
}

/// Whatever its faults: it names a broker, or has amqproxy's sections alone and one of its keys.
pub fn is_amqproxys(text: &str) -> bool {
    let lines = || text.lines().map(content);
    let is_known = |key: &str| MAIN_KEYS.contains(&key) || LISTEN_KEYS.contains(&key);
    let names_a_broker = lines().filter_map(pair).any(|(key, value)| key == "upstream" && value.starts_with("amqp"));
    let sections: Vec<_> = lines().filter_map(section).collect();
    names_a_broker
        || (!sections.is_empty()
            && sections.iter().all(|name| name == "main" || name == "listen")
            && lines().filter_map(pair).any(|(key, _)| is_known(&key)))
}

pub fn parse(text: &str) -> Result<File, String> {
    let mut file = File::default();
    let mut listen = Listen::default();
    let mut keys = MAIN_KEYS;
    for (index, line) in text.lines().map(content).enumerate().filter(|(_, line)| !line.is_empty()) {
        let here = |problem: String| format!("line {}: {problem}", index + 1);
        if let Some(name) = section(line) {
            keys = match &*name {
                "main" => MAIN_KEYS,
                "listen" => LISTEN_KEYS,
                _ => return Err(here(unknown("section", &name, &["main", "listen"]))),
            };
            continue;
        }
        let (key, value) = pair(line).ok_or_else(|| here("expected `key = value` or `[section]`".into()))?;
        if !keys.contains(&&*key) {
            return Err(here(unknown("key", &key, keys)));
        }
        if !value.is_empty() {
            set(&mut file, &mut listen, &key, value).map_err(|problem| here(format!("{key}: {problem}")))?;
        }
    }
    file.listen.0.push(listen);
    Ok(file)
}

fn set(file: &mut File, listen: &mut Listen, key: &str, value: &str) -> Result<(), String> {
    match key {
        "upstream" => file.upstream.0 = UpstreamUrl::list(value)?,
        "log_level" => file.log.level = Some(value.parse()?),
        "idle_connection_timeout" => file.pool.idle_timeout = Some(value.parse()?),
        "max_upstream_channels" => file.pool.max_channels = Some(value.parse()?),
        "term_timeout" => file.shutdown.timeout = Some(value.parse()?),
        "term_client_close_timeout" => file.shutdown.client_close_timeout = Some(value.parse()?),
        "http_port" => file.http.port = Some(value.parse()?),
        "address" | "bind" => listen.address = Some(value.parse()?),
        "port" => listen.port = Some(value.parse()?),
        _ => return Err("not a setting".into()),
    }
    Ok(())
}

/// The line without its comment. A `#` or `;` inside a word, as in a password, starts none.
fn content(line: &str) -> &str {
    let starts_word = |at: &usize| line[..*at].chars().next_back().is_none_or(char::is_whitespace);
    let comment = line.match_indices(['#', ';']).map(|(at, _)| at).find(starts_word);
    line[..comment.unwrap_or(line.len())].trim()
}

fn pair(line: &str) -> Option<(String, &str)> {
    line.split_once(['=', ':']).map(|(key, value)| (key.trim().to_lowercase(), unquote(value.trim())))
}

fn section(line: &str) -> Option<String> {
    Some(line.strip_prefix('[')?.strip_suffix(']')?.trim().to_lowercase())
}

fn unquote(value: &str) -> &str {
    ['"', '\''].iter().find_map(|&quote| value.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(value)
}
