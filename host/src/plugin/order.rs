//! Finds orders of the chain in which one plugin defeats another.

use super::{Source, Subscribed, Version};

/// What is known of a plugin without running it.
#[derive(Clone, Copy, Default)]
pub struct Outline<'a> {
    name: &'a str,
    /// What any other plugin does with what it sees is not known.
    bundled: Option<&'a str>,
    sees_publishes: bool,
    sees_deliveries: bool,
    calls_broker: bool,
}

impl<'a> Outline<'a> {
    pub fn of(version: &'a Version, subscribed: &Subscribed) -> Self {
        Self {
            name: &version.spec.name,
            bundled: if let Source::Bundled(name) = version.spec.source { Some(name) } else { None },
            sees_publishes: subscribed.publishes.is_some(),
            sees_deliveries: subscribed.deliveries.is_some(),
            calls_broker: version.code.imports_interface("broker"),
        }
    }
}

/// For the plugins that are enforced, in their order.
pub fn warnings(chain: &[Outline]) -> Vec<String> {
    let pairs =
        chain.iter().enumerate().flat_map(|(place, first)| chain[place + 1..].iter().map(move |it| (first, it)));
    pairs.filter_map(|(first, second)| warning(first, second)).collect()
}

fn warning(first: &Outline, second: &Outline) -> Option<String> {
    let (a, b) = (first.name, second.name);
    Some(match (first.bundled, second.bundled) {
        (Some("access" | "validate"), None) if first.sees_publishes && second.sees_publishes => {
            format!("{b} can change a publish that {a} has passed; if it changes routes, put it before {a}")
        }
        (None, Some("access" | "validate")) if first.calls_broker && first.sees_publishes && second.sees_publishes => {
            format!("{a} can copy a publish that {b} then refuses; if it copies publishes, put it after {b}")
        }
        (Some("delay"), Some("access" | "validate" | "stamp" | "deduplicate")) => {
            format!("{a} changes the exchange of a delayed publish, so the rules of {b} miss it; put {b} before {a}")
        }
        (Some("compat"), Some("access" | "validate")) => {
            format!("{a} declares a queue that {b} would refuse; put {b} before {a}")
        }
        (Some("deduplicate"), Some("access")) => {
            format!("{a} confirms a repeat that {b} would deny; put {b} before {a}")
        }
        (None, Some("retry")) if first.sees_deliveries => {
            format!(
                "{b} stores a delivery as {a} has changed it; if {a} decrypts or changes deliveries, put it after {b}"
            )
        }
        (Some("chaos"), Some("retry")) => {
            format!("{b} takes the redeliveries of {a} for failures; put {b} before {a}")
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bundled(name: &str) -> Outline<'_> {
        Outline { name, bundled: Some(name), sees_publishes: true, ..Outline::default() }
    }

    #[test]
    fn the_manuals_order_is_sound_and_its_reverse_is_not() {
        let mut chain =
            ["access", "validate", "stamp", "compat", "deduplicate", "delay", "retry", "chaos"].map(bundled);
        assert_eq!(warnings(&chain), [""; 0]);
        chain.reverse();
        assert_eq!(warnings(&chain).len(), 8);
    }

    #[test]
    fn a_users_plugin_counts_by_what_it_can_do() {
        let (guard, own) = (bundled("validate"), Outline { name: "own", ..Outline::default() });
        let filter = Outline { sees_publishes: true, ..own };
        let chains =
            [[guard, own], [guard, filter], [filter, guard], [Outline { calls_broker: true, ..filter }, guard]];
        assert_eq!(chains.map(|chain| warnings(&chain).len()), [0, 1, 0, 1]);
    }
}
