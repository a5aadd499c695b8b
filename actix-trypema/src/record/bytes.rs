//! A record as stored format v2, which docs/stored-format.md lays out. Its times are microseconds.

use super::{
    ledger::Entry,
    open::Moment,
    record::Record,
    series::{Kind, Series},
};
use crate::clock::{MAX_NANOS, Nanos};

const MICROSECOND: Nanos = 1000;
const MILLISECOND: Nanos = 1_000_000;
/// 50 years. Only overrides and credit last longer.
const LONGEST_LIFETIME: Nanos = 5 * MAX_NANOS;

/// Reads a value at the store's time `unix`, without what has expired. `None` if it is not a record.
///
/// If the store's clock has stepped back since the value was written, the record's own goes on from
/// where it was.
pub fn decode(mut value: &[u8], unix: Nanos) -> Option<(Record, Moment)> {
    let bytes = &mut value;
    let written = number(bytes, 7)?.checked_mul(MICROSECOND)?;
    let stored_skew = number(bytes, 5)? * MILLISECOND;
    let step = written.saturating_sub(unix).next_multiple_of(MILLISECOND);
    let skew = if bytes.is_empty() { 0 } else { stored_skew.checked_add(step)? };
    let now = Moment { steady: unix.checked_add(skew)?, unix };
    let mut record = Record::default();
    while !bytes.is_empty() {
        let mut series = read_series(bytes, stored_skew)?;
        if series.kind != Kind::HELD_TOKENS {
            series.drop_expired(now.of(series.kind));
        }
        if series.newest.expires > 0 {
            let id = series.id();
            *record.series(id) = series;
        }
    }
    Some((record, now))
}

fn read_series(bytes: &mut &[u8], skew: Nanos) -> Option<Series> {
    let kind = Kind(*bytes.split_off_first()?);
    let window = number(bytes, 4)?.try_into().ok()?;
    let older = number(bytes, 2)?;
    let newest = read_entry(bytes, kind, skew)?;
    let mut series = Series { window, kind, newest, ..Series::default() };
    if older > 0 {
        let total = number(bytes, 7)?;
        for _ in 0..older {
            let entry = read_entry(bytes, kind, skew).filter(|it| it.amount <= total)?;
            series.ledger().push(entry);
            (series.ledger().total <= total).then_some(())?;
        }
        (series.ledger().total == total).then_some(())?;
    }
    Some(series)
}

fn read_entry(bytes: &mut &[u8], kind: Kind, skew: Nanos) -> Option<Entry> {
    let (expires, amount) = (number(bytes, 7)?.checked_mul(MICROSECOND)?, number(bytes, 7)?);
    Some(match kind {
        _ if kind.follows_calendar() => Entry { expires: expires.saturating_sub(skew), amount },
        Kind::BUCKET => {
            Entry { expires: expires.checked_sub(amount % 1000)?, amount: amount / 1000 }
        }
        Kind::BLOCK | Kind::LAST_RESET => {
            Entry { expires, amount: amount.checked_mul(MICROSECOND)? }
        }
        _ => Entry { expires, amount },
    })
}

fn number(bytes: &mut &[u8], width: usize) -> Option<u64> {
    let mut number = [0; 8];
    number[..width].copy_from_slice(bytes.split_off(..width)?);
    Some(u64::from_le_bytes(number))
}

/// The record's series that have not expired, in the order of their ids.
pub fn encode(record: &mut Record, now: Moment) -> Vec<u8> {
    let skew = now.steady - now.unix;
    let mut value = Vec::new();
    put(&mut value, now.unix / MICROSECOND, 7);
    put(&mut value, skew / MILLISECOND, 5);
    record.retain(|series| {
        match series.kind {
            Kind::HELD_TOKENS => {}
            Kind::ABSOLUTE | Kind::SUPPRESSED => series.drop_empty_newest(),
            kind => series.drop_expired(now.of(kind)),
        }
        series.newest.expires > 0
    });
    let mut all: Vec<_> = record.iter().filter(|_| !record.is_empty()).collect();
    all.sort_by_key(|series| series.id());
    for series in all {
        let older = series.entries().count() - 1;
        value.push(series.kind.0);
        put(&mut value, series.window.into(), 4);
        put(&mut value, older as u64, 2);
        put_entry(&mut value, series.newest, series.kind, skew);
        if older > 0 {
            put(&mut value, series.total() - series.newest.amount, 7);
            for entry in series.entries().take(older) {
                put_entry(&mut value, entry, series.kind, skew);
            }
        }
    }
    value
}

/// Whether two values differ in more than the time at which they were written.
pub fn differ(a: &[u8], b: &[u8]) -> bool {
    a.get(7..) != b.get(7..)
}

/// The time of day at which nothing is left of a record. `None` if it has what never expires.
pub fn expiry(record: &Record, now: Moment) -> Option<Nanos> {
    let left =
        record.iter().map(|series| series.newest.expires.saturating_sub(now.of(series.kind)));
    left.max().filter(|&left| left <= LONGEST_LIFETIME).map(|left| now.unix + left)
}

fn put_entry(value: &mut Vec<u8>, Entry { expires, amount }: Entry, kind: Kind, skew: Nanos) {
    let expires = if kind.follows_calendar() { expires + skew } else { expires };
    let rounded = expires.div_ceil(MICROSECOND);
    let amount = match kind {
        Kind::BUCKET => amount * 1000 + (rounded * MICROSECOND - expires),
        Kind::BLOCK | Kind::LAST_RESET => amount.div_ceil(MICROSECOND),
        _ => amount,
    };
    put(value, rounded, 7);
    put(value, amount, 7);
}

fn put(value: &mut Vec<u8>, number: u64, width: usize) {
    value.extend_from_slice(&number.to_le_bytes()[..width]);
}
