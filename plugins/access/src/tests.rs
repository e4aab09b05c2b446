use amqplug_sdk::testing::{self, string_array};
use amqplug_sdk::{Binding, Consume, ExchangeDeclare, Field, Get, QueueDeclare, QueueDelete, Value};

use super::*;

fn load(default: &str, rules: &str) -> Access {
    testing::load(&format!(r#"{{"default": "{default}", "rules": [{rules}]}}"#))
}

fn allows(access: &mut Access, method: Method) -> bool {
    access.on_method(testing::method(method)) == MethodVerdict::Forward
}

fn publishes(access: &mut Access, exchange: &str, key: &str, headers: &[(&str, Value)]) -> bool {
    access.on_publish(testing::message(exchange, key, headers, b"")) == MessageVerdict::Forward
}

fn binding(source: &str, destination: &str, key: &str) -> Binding {
    Binding { source: source.into(), destination: destination.into(), routing_key: key.into(), arguments: Vec::new() }
}

fn declare(queue: &str, arguments: &[(&str, &str)]) -> Method {
    let arguments = arguments.iter().map(|&(name, value)| Field::new(name, value)).collect();
    let queue = queue.into();
    Method::QueueDeclare(QueueDeclare {
        queue,
        passive: false,
        durable: true,
        exclusive: false,
        auto_delete: false,
        arguments,
    })
}

fn consume(queue: &str, no_ack: bool) -> Method {
    Method::BasicConsume(Consume {
        queue: queue.into(),
        tag: "t".into(),
        no_ack,
        exclusive: false,
        arguments: Vec::new(),
    })
}

#[test]
fn logins_are_judged_by_user_vhost_and_address() {
    let mut access = load(
        "deny",
        r#"{"action": "deny", "address": "10.0.0.13"},
           {"action": "allow", "user": "app-*", "vhost": "/", "address": ["10.0.0.0/8", "fd00::/8", "unix"]}"#,
    );
    for (user, vhost, address, allowed) in [
        ("app-1", "/", "10.1.2.3", true),
        ("app-1", "/", "::ffff:10.1.2.3", true),
        ("app-1", "/", "fd00::1", true),
        ("app-1", "/", "unix", true),
        ("app-1", "/", "10.0.0.13", false),
        ("app-1", "/", "11.0.0.1", false),
        ("app-1", "other", "10.1.2.3", false),
        ("guest", "/", "10.1.2.3", false),
    ] {
        let client = Client { user: user.into(), vhost: vhost.into(), address: address.into(), ..testing::client(1) };
        assert_eq!(access.login(client) == LoginVerdict::Allow, allowed, "{user} {vhost} {address}");
    }
    assert_eq!(testing::metric("denied_total", &[("operation", "connect")]), 4.0);
}

#[test]
fn a_queue_rule_covers_every_way_to_the_queue() {
    let mut access = load("allow", r#"{"action": "deny", "queue": "secret"}"#);
    for (queue, allowed) in [("secret", false), ("sec\r\nret", false), ("public", true)] {
        for method in [
            consume(queue, true),
            declare(queue, &[]),
            Method::BasicGet(Get { queue: queue.into(), no_ack: false }),
            Method::QueuePurge(queue.into()),
            Method::QueueDelete(QueueDelete { queue: queue.into(), if_unused: false, if_empty: false }),
            Method::QueueBind(binding("x", queue, "k")),
            Method::QueueUnbind(binding("x", queue, "k")),
        ] {
            assert_eq!(allows(&mut access, method.clone()), allowed, "{method:?}");
        }
    }
    assert!(!publishes(&mut access, "", "secret", &[]));
    assert!(publishes(&mut access, "x", "secret", &[]) && publishes(&mut access, "", "public", &[]));
    assert_eq!(access.login(testing::client(1)), LoginVerdict::Allow);
}

#[test]
fn copies_are_judged_like_the_routing_key() {
    let mut access =
        load("allow", r#"{"action": "deny", "routing_key": "admin.*"}, {"action": "deny", "queue": "secret"}"#);
    let harmless = ("CC", string_array(&["a", "b"]));
    assert!(publishes(&mut access, "x", "k", std::slice::from_ref(&harmless)));
    for header in ["CC", "BCC"] {
        assert!(!publishes(&mut access, "x", "k", &[harmless.clone(), (header, string_array(&["a", "admin.x"]))]));
        assert!(!publishes(&mut access, "", "k", &[(header, string_array(&["secret"]))]));
    }
}

#[test]
fn the_broker_cannot_be_made_to_publish_for_a_client() {
    let mut access = load(
        "allow",
        r#"{"action": "deny", "operation": "publish", "exchange": "billing", "routing_key": "refund"},
           {"action": "deny", "operation": "publish", "queue": "secret"}"#,
    );
    let alternate = |name: &str| {
        let (exchange, kind, arguments) =
            ("mine".into(), "direct".into(), vec![Field::new("alternate-exchange", name)]);
        let (passive, durable, auto_delete, internal) = (false, false, false, false);
        Method::ExchangeDeclare(ExchangeDeclare { exchange, kind, passive, durable, auto_delete, internal, arguments })
    };
    let (exchange, key) = ("x-dead-letter-exchange", "x-dead-letter-routing-key");
    for (method, allowed) in [
        (Method::ExchangeBind(binding("mine", "billing", "harmless")), false),
        (Method::ExchangeBind(binding("billing", "mine", "#")), true),
        (Method::QueueBind(binding("mine", "secret", "k")), false),
        (alternate("billing"), false),
        (alternate("other"), true),
        (declare("q", &[(exchange, "billing")]), false),
        (declare("q", &[(exchange, "billing"), (key, "refund")]), false),
        (declare("q", &[(exchange, "billing"), (key, "charge")]), true),
        (declare("q", &[(exchange, "billing"), (key, "charge"), (key, "refund")]), false),
        (declare("q", &[(exchange, "")]), false),
        (declare("q", &[(exchange, ""), (key, "secret")]), false),
        (declare("q", &[(exchange, ""), (key, "retry")]), true),
    ] {
        assert_eq!(allows(&mut access, method.clone()), allowed, "{method:?}");
    }
}

#[test]
fn a_wildcard_binding_stands_for_all_of_its_keys() {
    let mut denying = load("allow", r#"{"action": "deny", "operation": "bind", "routing_key": ["hr.pay.*", "top"]}"#);
    let mut allowing = load("deny", r#"{"action": "allow", "operation": "bind", "routing_key": "news.*"}"#);
    for (key, not_denied, allowed) in [
        ("#", false, false),
        ("*.pay.x", false, false),
        ("hr.#", false, false),
        ("hr.pay.may.*", false, false),
        ("top.#", false, false),
        ("hr.leave.*", true, false),
        ("news.#", true, true),
        ("news.eu", true, true),
        ("news#", true, false),
    ] {
        let bind = Method::QueueBind(binding("x", "q", key));
        assert_eq!((allows(&mut denying, bind.clone()), allows(&mut allowing, bind)), (not_denied, allowed), "{key}");
    }
}

#[test]
fn a_subscriber_needs_no_right_to_publish() {
    let mut access =
        load("deny", r#"{"action": "deny", "operation": "publish"}, {"action": "allow", "queue": "amq.gen-*"}"#);
    for method in [declare("", &[]), Method::QueueBind(binding("x", "amq.gen-1", "#")), consume("amq.gen-1", false)] {
        assert!(allows(&mut access, method.clone()), "{method:?}");
    }
    assert!(!allows(&mut access, declare("named", &[])) && !publishes(&mut access, "x", "k", &[]));
}

#[test]
fn prefetch_has_a_default_and_a_ceiling() {
    let (mut access, subscriptions) =
        testing::configure::<Access>(r#"{"default_prefetch": 10, "max_prefetch": 100}"#).unwrap();
    assert_eq!(subscriptions.publishes, None);
    let qos = |prefetch| Method::BasicQos(Qos { prefetch, global: true });
    assert_eq!(access.on_method(testing::method(qos(101))), MethodVerdict::Replace(qos(100)));
    assert!(allows(&mut access, qos(100)));
    for (had, no_ack, gets) in [(0, false, Some(10)), (50, false, None), (500, false, Some(100)), (0, true, None)] {
        access.on_method(MethodEvent { prefetch: had, ..testing::method(consume("q", no_ack)) });
        let expected = gets.map(|prefetch| testing::Action::SetPrefetch { client: 1, channel: 1, prefetch });
        assert_eq!(testing::take_actions().pop(), expected);
    }
}

#[test]
fn bad_settings_name_their_key() {
    for (json, error) in [
        (r#"{"rules": [{"action": "deny", "queues": "a"}]}"#, "rules[0]: unknown setting `queues`"),
        (r#"{"rules": [{"action": "deny", "address": "10.0.0/8"}]}"#, "rules[0].address[0]: expected an IP address"),
        (r#"{"rules": [{"action": "deny", "operation": "get"}]}"#, "rules[0].operation[0]: unknown value `get`"),
        (r#"{"rules": [{"action": "deny", "operation": "consume", "exchange": "x"}]}"#, "rules[0]: one of its"),
        (r#"{"default_prefetch": 2, "max_prefetch": 1}"#, "default_prefetch"),
        (r#"{"max_prefetch": 0}"#, "max_prefetch: out of range"),
    ] {
        let found = testing::configure::<Access>(json).err().unwrap();
        assert!(found.starts_with(error), "{found}");
    }
}
