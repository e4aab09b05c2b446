use amqplug_sdk::testing::{self, message};

use super::*;
use crate::topology::Delayed;

#[test]
fn a_delay_is_a_positive_number_in_any_form() {
    let delay = |value| delay_of(&message("x", "k", &[(DELAY, value)], b""));
    assert_eq!([5.into(), Value::Real(5.9), " 5".into(), "5.0".into()].map(delay), [Some(5); 4]);
    assert_eq!([0.into(), (-5).into(), "soon".into(), true.into(), Value::Void].map(delay), [None; 5]);
}

#[test]
fn a_publisher_cannot_steer_its_message() {
    known::note_delayed(1, &Delayed { name: "x".into(), durable: true, internal: false });
    let forged = [(DELAY, 250.into()), ("x-amqplug-delay-v1-to", "y".into()), ("x-amqplug-delay-v1-09", true.into())];
    let verdict = testing::load::<Delay>("{}").on_publish(message("x", "k", &forged, b""));
    let MessageVerdict::Change(change) = verdict else { panic!("not delayed") };
    assert_eq!(change.exchange.as_deref(), Some("x.amqplug-delay-v1"));
    assert_eq!(Field::find(&change.set_headers, forged[1].0), Some(&"x".into()));
    assert!(change.remove_headers.contains(&forged[2].0.into()));
}

#[test]
fn a_loss_has_the_broker_asked_again() {
    known::note_delayed(1, &Delayed { name: "x".into(), durable: true, internal: false });
    known::note_levels(1);
    assert_eq!((known::is_delayed(1, "x"), known::has_levels(1)), (Some(true), true));
    known::doubt_all();
    assert_eq!((known::is_delayed(1, "x"), known::has_levels(1)), (None, false));
}
