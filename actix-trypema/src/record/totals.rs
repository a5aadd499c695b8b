//! A calendar month's total, which outlasts its month so that it can be invoiced.
//!
//! It is a copy that is kept with each charge. The window's own count cannot serve, as it expires with its
//! period in every release that reads a record.

use super::{
    ledger::Entry,
    open::OpenRecord,
    series::{Kind, MAX_TOTAL, Series, SeriesId},
};
use crate::clock::{Nanos, SECOND};

/// The latest month that has a charge, and the one before that.
const LATEST: SeriesId = Kind::MONTH_TOTAL.of(0);
const EARLIER: SeriesId = Kind::EARLIER_TOTAL.of(0);

const DAY: Nanos = 86_400 * SECOND;
/// A total expires this long after its month, which covers any month that follows.
const KEPT_FOR: Nanos = 32 * DAY;
/// A month that ended this long before the present one began is not the one before it.
const LONG_AGO: Nanos = 20 * DAY;

pub fn month_end(total: Entry) -> Nanos {
    total.expires.saturating_sub(KEPT_FOR)
}

/// Whether the series is the total of a month that has ended by that time of day.
pub fn has_ended(series: &Series, unix: Nanos) -> bool {
    (series.is(LATEST) || series.is(EARLIER)) && month_end(series.newest) <= unix
}

/// Counts an amount in the month that ends then, whose window has now counted `used`.
pub fn add(open: &mut OpenRecord<'_>, ends: Nanos, amount: u64, used: u64) {
    let (unix, mut total) = (open.now.unix, amount);
    // The clock has stepped back into that month.
    if let Some(earlier) = open.live(EARLIER).filter(|it| month_end(*it) > unix) {
        total += earlier.amount;
        open.record.end(EARLIER);
    }
    match open.live(LATEST) {
        Some(latest) if month_end(latest) > unix => total += latest.amount,
        Some(latest) => open.put(EARLIER, latest.expires, latest.amount),
        None => {}
    }
    // The window has more if an earlier release has charged it.
    open.put(LATEST, ends + KEPT_FOR, total.max(used).min(MAX_TOTAL));
}

/// Takes an amount out of the month that it was charged in, at that time of day.
pub fn refund(open: &mut OpenRecord<'_>, charged_at: Nanos, amount: u64) {
    for id in [EARLIER, LATEST] {
        let Some(total) = open.live(id).filter(|it| month_end(*it) > charged_at) else { continue };
        match total.amount.saturating_sub(amount) {
            0 => open.record.end(id),
            rest => open.put(id, total.expires, rest),
        }
        return;
    }
}

/// The total of the month before the one that began then.
pub fn previous(open: &OpenRecord<'_>, began: Nanos) -> u64 {
    let mut totals = [LATEST, EARLIER].into_iter().filter_map(|id| open.live(id));
    let ended = totals.find(|total| month_end(*total) <= open.now.unix);
    ended.filter(|total| month_end(*total) + LONG_AGO > began).map_or(0, |total| total.amount)
}
