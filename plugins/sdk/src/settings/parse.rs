//! The grammar of durations and sizes. The proxy compiles this file too, for its own settings.

use std::time::Duration;

/// Spellings that humantime lacks, and its own.
const ALIASES: [(&str, &str); 3] = [("milliseconds", "ms"), ("millisecond", "ms"), ("micros", "us")];

/// A number of seconds, or humantime's `1h 30m` in either case. A sum that overflows is `Duration::MAX`.
pub fn duration(text: &str) -> Option<Duration> {
    // Lower case also keeps humantime from reading "5M" as five months.
    let text = lowercase(text.trim());
    if let Ok(seconds) = text.parse() {
        return Duration::try_from_secs_f64(seconds).ok();
    }
    // humantime gets one term at a time, because its own sum can panic.
    let (mut rest, mut sum) = (text.as_str(), Duration::ZERO);
    loop {
        let (number, tail) = rest.split_at_checked(rest.find(is_in_unit)?)?;
        let (unit, tail) = tail.split_at_checked(tail.find(|c| !is_in_unit(c)).unwrap_or(tail.len()))?;
        // It also refuses a fraction that does not come out even, such as "0.333h".
        let (whole, digits) = number.split_once('.').unwrap_or((number, ""));
        sum = sum.saturating_add(term(whole, unit)?).saturating_add(fraction(digits, unit)?);
        if tail.is_empty() {
            return Some(sum);
        }
        rest = tail;
    }
}

/// `to_lowercase` would link Unicode's tables, for the sake of the Kelvin sign alone.
fn lowercase(text: &str) -> String {
    text.chars().map(|c| if c == '\u{212a}' { 'k' } else { c.to_ascii_lowercase() }).collect()
}

fn term(whole: &str, unit: &str) -> Option<Duration> {
    let alias = ALIASES.iter().find_map(|(long, short)| Some((*short, unit.strip_prefix(long)?)));
    let (start, end) = alias.unwrap_or((unit, ""));
    match humantime::parse_duration(&format!("{whole}{start}{end}")) {
        Err(humantime::DurationError::NumberOverflow) => Some(Duration::MAX),
        parsed => parsed.ok(),
    }
}

fn is_in_unit(character: char) -> bool {
    character.is_ascii_alphabetic() || character == 'µ'
}

/// `0.<digits>` of a unit, rounded down to a nanosecond.
fn fraction(digits: &str, unit: &str) -> Option<Duration> {
    let unit = u64::try_from(term("1", unit)?.as_nanos()).ok()?;
    let mut digits = digits.chars().rev().filter(|digit| !digit.is_whitespace());
    let nanos = digits.try_fold(0, |sum, digit| Some((sum + unit * u64::from(digit.to_digit(10)?)) / 10))?;
    Some(Duration::from_nanos(nanos))
}

/// A number of bytes, or bytesize's `1.5 MB` and `64KiB`.
pub fn size(text: &str) -> Option<u64> {
    let text = lowercase(text.trim()).replace('_', "").replace("bytes", "b");
    let plain = text.parse().ok().map(|bytesize::ByteSize(bytes)| bytes);
    // JSON may write a number with an exponent, which bytesize does not read.
    let float = || text.parse().ok().filter(|number: &f64| number.is_sign_positive() && number.is_finite());
    // The conversion saturates, so the largest value means an overflow.
    plain.or_else(|| Some(float()? as u64)).filter(|&bytes| bytes < u64::MAX)
}
