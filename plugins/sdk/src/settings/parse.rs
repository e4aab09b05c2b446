//! The grammar of durations and sizes. The proxy compiles this file too, for its own settings.

use std::time::Duration;

/// A number of seconds, or humantime's `1h 30m` in either case.
pub fn duration(text: &str) -> Option<Duration> {
    // Lower case also keeps humantime from reading "5M" as five months.
    let text = text.trim().to_lowercase();
    if let Ok(seconds) = text.parse() {
        return Duration::try_from_secs_f64(seconds).ok();
    }
    let text = text.replace("milliseconds", "ms").replace("millisecond", "ms").replace("micros", "us");
    // humantime refuses a fraction that does not come out even, such as "0.333h", so it gets the whole numbers.
    let mut pieces = text.split('.');
    let (mut whole, mut fractions) = (pieces.next()?.to_owned(), Duration::ZERO);
    for piece in pieces {
        let (digits, rest) = piece.split_at(piece.find(is_in_unit)?);
        fractions = fractions.checked_add(fraction(digits, rest.split(|c| !is_in_unit(c)).next()?)?)?;
        whole += rest;
    }
    humantime::parse_duration(&whole).ok()?.checked_add(fractions)
}

fn is_in_unit(character: char) -> bool {
    character.is_ascii_alphabetic() || character == 'µ'
}

/// `0.<digits>` of a unit, rounded down to a nanosecond.
fn fraction(digits: &str, unit: &str) -> Option<Duration> {
    let unit = u64::try_from(humantime::parse_duration(&format!("1{unit}")).ok()?.as_nanos()).ok()?;
    let mut digits = digits.chars().rev().filter(|digit| !digit.is_whitespace());
    let nanos = digits.try_fold(0, |sum, digit| Some((sum + unit * u64::from(digit.to_digit(10)?)) / 10))?;
    Some(Duration::from_nanos(nanos))
}

/// A number of bytes, or bytesize's `1.5 MB` and `64KiB`.
pub fn size(text: &str) -> Option<u64> {
    let text = text.trim().to_lowercase().replace('_', "").replace("bytes", "b");
    // The conversion saturates, so the largest value means an overflow.
    text.parse().ok().map(|bytesize::ByteSize(bytes)| bytes).filter(|&bytes| bytes < u64::MAX)
}
