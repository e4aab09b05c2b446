//! `amqplug events`

use amqplug_core::history::{Event, Kind};
use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::civil::{DateTime, Time};
use jiff::{Timestamp, ToSpan, ZonedDateTime};

use super::ControlArgs;
use super::control::decode;
use super::table::{print, word};
use crate::admin::control::Request;
use crate::admin::events::Query;
use crate::config::units::Span;
use crate::logging::{escape, json_text};

/// With no time given.
const DEFAULT_COUNT: usize = 100;

#[derive(clap::Args)]
pub struct Args {
    /// Only this kind of event; may be repeated
    #[arg(long = "kind", value_name = "KIND", value_delimiter = ',', value_parser = kind())]
    kinds: Vec<Kind>,

    /// Only this client, by its number, connection name, address or host; may be repeated
    #[arg(long = "client", value_name = "CLIENT")]
    clients: Vec<String>,

    /// Only clients of this user; may be repeated
    #[arg(long = "user", value_name = "USER")]
    users: Vec<String>,

    /// Only this vhost; may be repeated
    #[arg(long = "vhost", value_name = "VHOST")]
    vhosts: Vec<String>,

    /// Only consumers of this queue; may be repeated
    #[arg(long = "queue", value_name = "QUEUE")]
    queues: Vec<String>,

    /// From this time on: 15m (ago), 03:10, or 2026-05-04 03:10. Without an offset it is local time
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<Moment>,

    /// Up to this time
    #[arg(long, value_name = "TIME", value_parser = moment, conflicts_with = "follow")]
    until: Option<Moment>,

    /// Only the newest so many [default: 100, or all with --since]
    #[arg(short = 'n', long)]
    count: Option<usize>,

    /// Go on printing events as they happen
    #[arg(short, long)]
    follow: bool,

    #[command(flatten)]
    control: ControlArgs,
}

pub fn run(Args { kinds, clients, users, vhosts, queues, since, until, count, follow, control }: Args) -> Result<()> {
    let (since, until) = period(since, until, &ZonedDateTime::now());
    let unix_ms = |time: Timestamp| time.as_millisecond().try_into().unwrap_or(0);
    anyhow::ensure!(since.zip(until).is_none_or(|(since, until)| since <= until), "--until is earlier than --since");
    let (since_unix_ms, until_unix_ms) = (since.map_or(0, unix_ms), until.map(unix_ms));
    let most = count.unwrap_or(if since.is_some() { usize::MAX } else { DEFAULT_COUNT });
    let query = Query { kinds, clients, users, vhosts, queues, since_unix_ms, until_unix_ms, most, follow, own: false };
    let (first, mut connection) = control.start(&Request::Events(query))?;
    if !follow && !control.json && first.as_array().is_some_and(Vec::is_empty) {
        eprintln!("no event matches");
    }
    let mut reply = Some(first);
    while let Some(events) = reply {
        for event in decode::<Vec<Event>>(events)? {
            print(&(if control.json { json(&event)? } else { escape(&render(&event)).into_owned() } + "\n"))?;
        }
        reply = if follow { connection.next_reply()? } else { None };
    }
    Ok(())
}

fn kind() -> impl TypedValueParser<Value = Kind> {
    let named = |name: String| Kind::ALL.iter().copied().find(|kind| kind.name() == name).unwrap_or_default();
    PossibleValuesParser::new(Kind::ALL.iter().map(|kind| kind.name())).map(named)
}

#[derive(Clone, Copy)]
enum Moment {
    Exact(Timestamp),
    /// On a day that depends on the other end of the period.
    OfDay(Time),
}

fn moment(text: &str) -> Result<Moment, String> {
    read_moment(text.trim(), &ZonedDateTime::now())
        .ok_or_else(|| "write a time like 15m (ago), 03:10, \"2026-05-04 03:10\" or 2026-05-04T03:10:00Z".into())
}

fn read_moment(text: &str, now: &ZonedDateTime) -> Option<Moment> {
    // A bare number could be seconds or a time of day.
    if let Ok(Span(ago)) = text.trim_end_matches("ago").parse()
        && text.contains(char::is_alphabetic)
    {
        return now.timestamp().checked_sub(ago).ok().map(Moment::Exact);
    }
    let local = || Some(text.parse::<DateTime>().ok()?.to_zoned_datetime(now.time_zone().clone()).ok()?.timestamp());
    // The parser would drop an offset.
    let is_clock = text.contains(':') && !text.contains(['+', '-', '[']);
    let clock = format!("{}{text}", if text.find(':') == Some(1) { "0" } else { "" });
    text.parse()
        .ok()
        .or_else(local)
        .map(Moment::Exact)
        .or_else(|| clock.parse().ok().filter(|_| is_clock).map(Moment::OfDay))
}

/// A period starts at the last such time of day that has passed, and ends at the first after that, or the nearest to now.
fn period(since: Option<Moment>, until: Option<Moment>, now: &ZonedDateTime) -> (Option<Timestamp>, Option<Timestamp>) {
    let first_after = |start: Timestamp, moment: Moment| match moment {
        Moment::Exact(time) => Some(time),
        Moment::OfDay(clock) => {
            let days = start.to_zoned_datetime(now.time_zone().clone()).date().series(1.day()).take(2);
            let times = days.filter_map(|day| day.to_datetime(clock).to_zoned_datetime(now.time_zone().clone()).ok());
            times.map(|time| time.timestamp()).find(|&time| time > start)
        }
    };
    let hours_ago = |hours: i64| now.timestamp().checked_sub(hours.hours()).unwrap_or_default();
    let since = since.and_then(|moment| first_after(hours_ago(24), moment));
    (since, until.and_then(|moment| first_after(since.unwrap_or(hours_ago(12)), moment)))
}

fn time(event: &Event) -> Timestamp {
    Timestamp::from_millisecond(event.unix_ms.cast_signed()).unwrap_or_default()
}

fn json(event: &Event) -> Result<String> {
    let mut value = serde_json::to_value(event)?;
    value["time"] = format!("{:.3}", time(event)).into();
    Ok(json_text(&value))
}

fn render(event: &Event) -> String {
    let (text, number) =
        (|it: &Option<Box<str>>| it.as_deref().map(word), |it: Option<u64>| it.map(|it| it.to_string()));
    let fields = [
        ("client", number(event.client)),
        ("name", text(&event.name)),
        ("address", text(&event.address)),
        ("user", text(&event.user)),
        ("vhost", text(&event.vhost)),
        ("channel", number(event.channel.map(u64::from))),
        ("queue", text(&event.queue)),
        ("upstream", text(&event.upstream)),
        ("plugin", text(&event.plugin)),
        ("code", number(event.code.map(u64::from))),
    ];
    let who: String = fields.into_iter().filter_map(|(name, value)| Some(format!("{name}={} ", value?))).collect();
    let when = time(event).to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%F %T%.3f%:z");
    format!("{when} {:13} {who}{}{}", event.kind.name(), if who.is_empty() { "" } else { "- " }, event.reason)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_people_type_them() {
        let now: ZonedDateTime = "2026-05-04T09:00+02:00[+02:00]".parse().unwrap();
        for (typed, meant) in [
            ("15m", "2026-05-04T06:45:00Z"),
            ("2 hours ago", "2026-05-04T05:00:00Z"),
            ("03:12", "2026-05-04T01:12:00Z"),
            ("3:12", "2026-05-04T01:12:00Z"),
            ("23:59:30", "2026-05-03T21:59:30Z"),
            ("2026-05-01", "2026-04-30T22:00:00Z"),
            ("2026-05-01 03:12", "2026-05-01T01:12:00Z"),
            ("2026-05-01 03:12:07.250+00:00", "2026-05-01T03:12:07.25Z"),
        ] {
            let (since, _) = period(read_moment(typed, &now), None, &now);
            assert_eq!(since.map(|it| it.to_string()).as_deref(), Some(meant), "{typed}");
        }
        for unclear in ["teatime", "15", "0310", "03.10", "04:20+02:00", "04:20-05:00", "04:20Z"] {
            assert!(read_moment(unclear, &now).is_none(), "{unclear}");
        }
        let until =
            |since, until| period(read_moment(since, &now), read_moment(until, &now), &now).1.unwrap().to_string();
        assert_eq!([until("08:55", "09:05"), until("", "09:05")], ["2026-05-04T07:05:00Z"; 2]);
        assert_eq!([until("22:00", "23:00"), until("", "23:00")], ["2026-05-03T21:00:00Z"; 2]);
    }
}
