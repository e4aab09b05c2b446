//! Checks an application's own password, and logs it in to the broker as someone else.

mod file;
mod service;
mod settings;

use std::time::Duration;

use amqplug_sdk::calls::{self, CallResult, Context, Failure};
use amqplug_sdk::{
    Client, Clients, LoginVerdict, Plugin, Reply, Results, Subscriptions, hashes, http, info, metrics, names,
    passwords, random, store, verdicts, views, warn,
};
use common::{ACCESS_REFUSED, keys, note};
use serde::{Deserialize, Serialize};

use crate::file::PasswordFile;
use crate::service::{Mapping, Service};
use crate::settings::{Rule, Settings};

/// Some libraries never try again after a 403, so an outage is not one.
const CONNECTION_FORCED: u16 = 320;
/// Long enough for those who wait for an answer to see it, and to spare a check for each try of a wrong password.
const KEEP_AT_LEAST: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(10);
const SALT: &str = "salt";

struct Login {
    source: Source,
    rules: Vec<Rule>,
    cache: Duration,
    timeout: Duration,
}

enum Source {
    File(PasswordFile),
    Service(Service),
}

/// An entry of the cache, and the note of a resumed login.
#[derive(Serialize, Deserialize)]
enum Answer {
    /// Another client with the same login is being checked.
    Pending,
    Admitted(Mapping),
    Refused,
    Unavailable,
}

#[derive(Serialize, Deserialize)]
enum Call {
    /// An unknown user's password is checked too, so that the time does not tell who is known.
    Verify {
        key: String,
        is_known: bool,
    },
    Ask {
        key: String,
    },
    Poll {
        key: String,
    },
}

impl Plugin for Login {
    type Settings = Settings;

    fn configure(settings: Settings) -> Result<(Self, Subscriptions), String> {
        settings.check()?;
        let Settings { passwords, url, headers, rules, cache, timeout } = settings;
        let source = match (passwords, url) {
            (Some(text), None) => Source::File(PasswordFile::parse(&text)?),
            (None, Some(url)) => Source::Service(Service::new(url, headers)?),
            _ => return Err(r#"give either a file, as secrets.passwords.file = "PATH", or a service, as url"#.into()),
        };
        Ok((Self { source, rules, cache: cache.0, timeout: timeout.0 }, Subscriptions::new().clients()))
    }
}

/// It keeps the cache's keys from being tested against guesses by anyone who has only those.
fn salt() -> Vec<u8> {
    store::get(SALT).unwrap_or_else(|| {
        let fresh = random::secure_bytes(16);
        let _ = store::compare_and_set(SALT, None, &fresh, None);
        store::get(SALT).unwrap_or(fresh)
    })
}

impl Login {
    /// It covers all that the answer depends on, so a changed hash or service is never answered from the cache.
    fn key(&self, client: &Client, password: &[u8]) -> String {
        let parts = match &self.source {
            Source::File(file) => vec![file.hash_of(&client.user).unwrap_or_default()],
            Source::Service(service) => vec![service.identity(), &client.vhost, &client.address],
        };
        keys::digest(
            [&salt(), client.user.as_bytes(), password].into_iter().chain(parts.into_iter().map(str::as_bytes)),
        )
    }

    /// None while the login is deferred.
    fn answer(&self, client: &Client) -> Option<Answer> {
        if matches!(&self.source, Source::File(file) if file.is_empty()) {
            return Some(Answer::Refused);
        }
        let password = passwords::password().unwrap_or_default();
        let (key, is_cached) = (self.key(client, &password), !self.cache.is_zero());
        let patience = self.timeout + KEEP_AT_LEAST;
        let pending = note::write(&Answer::Pending);
        let is_first = !is_cached || store::compare_and_set(&key, None, &pending, Some(patience)).unwrap_or(true);
        if !is_first && let Some(answer) = note::stored(&key).filter(|answer| !matches!(answer, Answer::Pending)) {
            metrics::count("cache_hits_total", &[], 1);
            return Some(answer);
        }
        let ticket = verdicts::defer(patience + KEEP_AT_LEAST);
        let context = |timeout, call| Context::new(client.id, timeout).ticket(ticket).note(note::write(&call));
        match &self.source {
            _ if !is_first => calls::wait(&context(POLL, Call::Poll { key })),
            Source::File(file) => {
                let hash = file.hash_of(&client.user);
                let call = context(self.timeout, Call::Verify { key, is_known: hash.is_some() });
                hashes::verify(&call, &password, hash.unwrap_or(file.any_hash()));
            }
            Source::Service(service) => {
                http::send(&context(self.timeout, Call::Ask { key }), &service.request(client, &password))
            }
        }
        None
    }

    /// Counts and logs the outcome. Returns the user, the password and any other vhost for the broker.
    fn judge<'a>(&'a self, client: &Client, answer: &'a Answer) -> Result<(&'a str, &'a str, Option<&'a str>), Reply> {
        let (outcome, code, text) = match answer {
            Answer::Admitted(given) => {
                let rule =
                    self.rules.iter().find(|it| it.user.matches(&client.user) && it.vhost.matches(&client.vhost));
                let login = given.user.as_ref().zip(given.password.as_ref());
                if let Some((user, password)) = login.or(rule.map(|rule| (&rule.broker_user, &rule.broker_password))) {
                    metrics::count("logins_total", &[("outcome", "admitted")], 1);
                    return Ok((user, password, given.vhost.as_deref().or_else(|| rule?.broker_vhost.as_deref())));
                }
                ("no_rule", ACCESS_REFUSED, "ACCESS_REFUSED - this user has no access to this vhost")
            }
            Answer::Refused => ("refused", ACCESS_REFUSED, "ACCESS_REFUSED - the user or the password is wrong"),
            Answer::Unavailable | Answer::Pending => {
                ("unavailable", CONNECTION_FORCED, "CONNECTION_FORCED - the login cannot be checked now")
            }
        };
        metrics::count("logins_total", &[("outcome", outcome)], 1);
        info!("refused user '{}' on vhost '{}' from {}: {text}", client.user, client.vhost, client.address);
        Err(Reply::new(code, text))
    }

    fn resume(&self, context: &Context, answer: &Answer) {
        if !views::is_shadow() {
            verdicts::resume(context.ticket, note::write(answer));
        } else if let Some(client) = views::client(context.client) {
            // The login went on at once and is not offered again, so it is only counted.
            let _ = self.judge(&client, answer);
        }
    }
}

impl Clients for Login {
    fn login(&mut self, client: Client) -> LoginVerdict {
        let Some(answer) = note::resumed().or_else(|| self.answer(&client)) else { return LoginVerdict::Allow };
        match self.judge(&client, &answer) {
            Ok((user, password, vhost)) => {
                names::use_login(user, password);
                vhost.into_iter().for_each(names::use_vhost);
                LoginVerdict::Allow
            }
            Err(reply) => LoginVerdict::Refuse(reply),
        }
    }
}

fn unavailable(why: &str) -> Answer {
    warn!("cannot check a login: {why}");
    Answer::Unavailable
}

impl Results for Login {
    fn on_result(&mut self, context: Context, result: CallResult) {
        let Some(call) = note::read(&context.note) else { return };
        let (key, answer) = match (call, result) {
            (Call::Poll { key }, _) => match note::stored(&key) {
                Some(Answer::Pending) => return calls::wait(&context),
                Some(answer) => return self.resume(&context, &answer),
                // With no answer in its note, the login starts anew.
                None => return verdicts::resume(context.ticket, []),
            },
            (Call::Ask { key }, CallResult::Failed(Failure::Shadow)) => {
                store::delete(&key);
                return metrics::count("logins_total", &[("outcome", "unchecked")], 1);
            }
            (Call::Verify { key, is_known: true }, CallResult::Done) => (key, Answer::Admitted(Mapping::default())),
            (Call::Ask { key }, CallResult::Responded(response)) => match service::read(&response) {
                Ok(mapping) => (key, mapping.map_or(Answer::Refused, Answer::Admitted)),
                Err(why) => (key, unavailable(&why)),
            },
            (Call::Verify { key, .. }, CallResult::Failed(Failure::Refused(_))) => (key, Answer::Refused),
            (Call::Verify { key, .. } | Call::Ask { key }, CallResult::Failed(failure)) => {
                (key, unavailable(common::explain(&failure)))
            }
            (Call::Verify { key, .. } | Call::Ask { key }, _) => (key, Answer::Refused),
        };
        metrics::count("checks_total", &[], 1);
        if !self.cache.is_zero() {
            let lifetime = if let Answer::Admitted(_) = answer { self.cache.max(KEEP_AT_LEAST) } else { KEEP_AT_LEAST };
            note::remember(&key, &answer, lifetime);
        }
        self.resume(&context, &answer);
    }
}

amqplug_sdk::export!(Login: Clients, Results);

#[cfg(test)]
mod tests;
