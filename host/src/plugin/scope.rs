//! Which clients a plugin is for.

use std::sync::Arc;

use amqplug_core::matches_pattern;
use amqplug_core::policy::ClientInfo;

/// As a plugin's table gives it.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Scope {
    pub users: Vec<String>,
    pub vhosts: Vec<String>,
    pub percent: u8,
}

impl Default for Scope {
    fn default() -> Self {
        Self { users: vec!["*".into()], vhosts: vec!["*".into()], percent: 100 }
    }
}

impl Scope {
    fn has_login(&self, user: &str, vhost: &str) -> bool {
        let any_matches = |patterns: &[String], name| patterns.iter().any(|pattern| matches_pattern(pattern, name));
        self.percent > 0 && any_matches(&self.users, user) && any_matches(&self.vhosts, vhost)
    }

    fn has(&self, id: u64, user: &str, vhost: &str) -> bool {
        percentile(id) < self.percent && self.has_login(user, vhost)
    }

    /// One entry for each limit, for people.
    pub fn describe(&self) -> Vec<String> {
        let all = Self::default();
        let parts = [
            (self.users != all.users).then(|| format!("users {}", self.users.join(" "))),
            (self.vhosts != all.vhosts).then(|| format!("vhosts {}", self.vhosts.join(" "))),
            (self.percent != all.percent).then(|| format!("{}% of clients", self.percent)),
        ];
        parts.into_iter().flatten().collect()
    }
}

/// Multiples of the golden ratio spread evenly, also when health checks take every other number.
fn percentile(id: u64) -> u8 {
    (((id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) * 100) >> 32) as u8
}

/// The clients that are in a plugin's scopes, less those of the plugins that run instead of it.
#[derive(Clone, Debug, Default)]
pub struct Audience(Option<Arc<(Vec<Scope>, Vec<Scope>)>>);

impl Audience {
    /// `own` are its own scope and that of the plugin that it runs instead of.
    pub fn new(mut own: Vec<Scope>, taken: Vec<Scope>) -> Self {
        own.retain(|scope| *scope != Scope::default());
        Self((!own.is_empty() || !taken.is_empty()).then(|| Arc::new((own, taken))))
    }

    pub fn is_everyone(&self) -> bool {
        self.0.is_none()
    }

    #[inline]
    pub fn includes(&self, client: &ClientInfo) -> bool {
        self.0.is_none() || self.includes_id(client.id, &client.user, &client.vhost)
    }

    pub fn includes_id(&self, id: u64, user: &str, vhost: &str) -> bool {
        let has = |scope: &Scope| scope.has(id, user, vhost);
        self.0.as_deref().is_none_or(|(own, taken)| own.iter().all(has) && !taken.iter().any(has))
    }

    /// Whether it can include a client with this login.
    pub fn may_include(&self, user: &str, vhost: &str) -> bool {
        let takes_all = |scope: &Scope| scope.percent == 100 && scope.has_login(user, vhost);
        self.0.as_deref().is_none_or(|(own, taken)| {
            own.iter().all(|scope| scope.has_login(user, vhost)) && !taken.iter().any(takes_all)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn share(percent: u8) -> Scope {
        Scope { percent, ..Scope::default() }
    }

    #[test]
    fn a_share_is_even_whatever_step_the_numbers_take() {
        for step in 1..=10 {
            let included = (1..=1000).filter(|n| share(10).has(n * step, "", "")).count();
            assert!((95..=105).contains(&included), "{included} with a step of {step}");
        }
        assert!((1..1000).all(|id| share(100).has(id, "", "") && !share(0).has(id, "", "")));
    }

    #[test]
    fn each_client_has_a_plugin_or_the_one_that_runs_instead() {
        let canary = Scope { users: vec!["shop-*".into()], ..share(30) };
        let (old, new) = (Audience::new(Vec::new(), vec![canary.clone()]), Audience::new(vec![canary], Vec::new()));
        assert!((1..1000).all(|id| old.includes_id(id, "shop-1", "/") != new.includes_id(id, "shop-1", "/")));
        assert!((1..1000).all(|id| old.includes_id(id, "mail", "/") && !new.includes_id(id, "mail", "/")));
        assert!(old.may_include("shop-1", "/") && !new.may_include("mail", "/"));
    }
}
