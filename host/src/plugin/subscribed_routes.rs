//! Which publishes a plugin wants, by the routes that it added to its subscription.

use amqplug_core::batch::{self, Batch, Places};
use amqplug_core::matches_pattern;

use super::convert::{short, text};
use super::fault::Fault;

/// A publish is compared with each.
const MOST_ROUTES: usize = 64;

/// Patterns for an exchange and a routing key. With none, it has every publish.
#[derive(Clone, Debug, Default)]
pub struct SubscribedRoutes(Vec<(String, String)>);

impl SubscribedRoutes {
    pub fn add(&mut self, exchange: String, routing_key: String) -> Result<(), Fault> {
        short("a route's exchange", &exchange)?;
        short("a route's routing key", &routing_key)?;
        // Taken as it stands, it would let the publishes that were meant pass unseen.
        if routing_key.split('.').any(|word| word == "#") {
            return Err(Fault::invalid(format_args!(
                "the route's key {routing_key:?} has a #; write *, which here stands for any text, dots included"
            )));
        }
        let route = (exchange, routing_key);
        if !self.0.contains(&route) {
            if self.0.len() == MOST_ROUTES {
                return Err(Fault::invalid(format_args!("it added more than {MOST_ROUTES} routes")));
            }
            self.0.push(route);
        }
        Ok(())
    }

    #[inline]
    pub fn is_everything(&self) -> bool {
        self.0.is_empty()
    }

    /// Names are compared as the plugin would be shown them.
    #[inline]
    pub fn includes(&self, exchange: &[u8], routing_key: &[u8]) -> bool {
        self.is_everything() || {
            let (exchange, routing_key) = (text(exchange), text(routing_key));
            self.0.iter().any(|route| matches_pattern(&route.0, &exchange) && matches_pattern(&route.1, &routing_key))
        }
    }

    pub fn select(&self, batch: &Batch) -> Places {
        if self.is_everything() {
            return batch::places(0..batch.len());
        }
        let included = batch.runs().filter(|(publish, _)| self.includes(publish.exchange, publish.routing_key));
        included.fold(0, |all, (_, places)| all | places)
    }

    /// For people. It is empty for every publish.
    pub fn describe(&self) -> String {
        let routes = self.0.iter().map(|(exchange, key)| format!(" to {exchange:?} with key {key:?}"));
        routes.collect::<Vec<_>>().join(" or")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_names_must_match_one_route() {
        let mut routes = SubscribedRoutes::default();
        assert!(routes.includes(b"any", b"thing"));
        for (exchange, key) in [("", "jobs"), ("eu.*", "*\u{fffd}")] {
            routes.add(exchange.into(), key.into()).unwrap();
        }
        assert!(routes.includes(b"", b"jobs") && routes.includes(b"eu.a.b", b"k\xff"));
        assert!(!routes.includes(b"eu.a", b"jobs") && !routes.includes(b"", b"jobs.next"));
    }

    #[test]
    fn a_topic_bindings_wildcard_is_refused() {
        let add = |key: &str| SubscribedRoutes::default().add("x".into(), key.into());
        assert!(["#", "eu.#", "#.paid"].into_iter().all(|key| add(key).unwrap_err().text.contains("write *")));
        assert!(add("issue#4").is_ok());
    }

    #[test]
    fn only_different_routes_count_toward_its_bound() {
        let mut routes = SubscribedRoutes::default();
        (0..3 * MOST_ROUTES).for_each(|number| routes.add("x".into(), (number % MOST_ROUTES).to_string()).unwrap());
        assert!(routes.add("y".into(), String::new()).unwrap_err().text.contains("more than 64 routes"));
    }
}
