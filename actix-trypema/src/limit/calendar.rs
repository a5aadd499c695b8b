//! When calendar windows turn.

use std::{cell::Cell, fmt, ops::Range};

use time::{Date, Month, UtcDateTime};

use super::zone::Zone;

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
/// 5 January 1970. Weeks are counted from it, and anything that goes evenly into a day.
const FIRST_MONDAY: i64 = 4 * DAY;

/// What a calendar window's turns are counted from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Anchor {
    pub(super) zone: Zone,
    /// In Unix seconds: one of the turns. Without it, they are midnight, Monday or the 1st.
    pub(super) start: Option<u32>,
}

impl Anchor {
    /// Midnight in UTC.
    pub const UTC: Self = Self { zone: Zone::UTC, start: None };

    /// Midnight in a zone whose name the attribute has checked.
    #[cfg(feature = "time-zones")]
    #[must_use]
    #[expect(clippy::missing_panics_doc, reason = "it cannot")]
    pub fn in_zone(name: &str) -> Self {
        Self { zone: Zone::named(name).expect("the attribute has the same zones"), start: None }
    }

    /// One whose turns include that time, in Unix seconds.
    pub(crate) fn at(turn: u64) -> Self {
        Self { start: turn.try_into().ok(), ..Self::UTC }
    }

    /// The period of that many seconds that `time` is in, all in Unix seconds.
    pub(super) fn period(self, seconds: u32, time: u64) -> Range<u64> {
        let (length, time) = (i64::from(seconds), time.cast_signed());
        let origin = self.start.map_or(FIRST_MONDAY, |start| self.zone.to_local(start.into()));
        let local = self.zone.to_local(time);
        // The hour that is repeated when clocks go back is a period of its own.
        let to_unix =
            |turn| if length <= HOUR { turn - (local - time) } else { self.zone.to_unix(turn) };
        around(time, (local - origin).div_euclid(length), |index| to_unix(origin + index * length))
    }

    /// The month, or the year of 12, that `time` is in. A month that lacks the start's day turns on its last.
    pub(super) fn months(self, count: u8, time: u64) -> Range<u64> {
        thread_local! {
            /// Working a period out takes as long as the rest of a decision, and most requests are in
            /// the same one as the last.
            static LATEST: Cell<Option<(Anchor, u8, u64, u64)>> = const { Cell::new(None) };
        }
        if let Some((anchor, its_count, start, end)) = LATEST.get()
            && (anchor, its_count) == (self, count)
            && (start..end).contains(&time)
        {
            return start..end;
        }
        let period = self.find_months(count.into(), time.cast_signed());
        LATEST.set(Some((self, count, period.start, period.end)));
        period
    }

    fn find_months(self, count: i64, time: i64) -> Range<u64> {
        let civil = |time| {
            UtcDateTime::from_unix_timestamp(self.zone.to_local(time)).unwrap_or(UtcDateTime::MAX)
        };
        let number =
            |it: UtcDateTime| 12 * i64::from(it.year()) + i64::from(u8::from(it.month())) - 1;
        let origin = self.start.map_or(UtcDateTime::UNIX_EPOCH, |start| civil(start.into()));
        let turn = |index: i64| {
            let number = number(origin) + index * count;
            let year = i32::try_from(number / 12).ok()?;
            let month = Month::January.nth_next(u8::try_from(number % 12).ok()?);
            let date = Date::from_calendar_date(year, month, origin.day().min(month.length(year)));
            Some(self.zone.to_unix(origin.replace_date(date.ok()?).unix_timestamp()))
        };
        let index = (number(civil(time)) - number(origin)).div_euclid(count);
        around(time, index, |index| turn(index).unwrap_or(i64::MAX))
    }
}

/// The turns on either side of `time`, starting from a guess at the index of the one before it.
fn around(time: i64, mut index: i64, turn: impl Fn(i64) -> i64) -> Range<u64> {
    let (mut start, mut end) = (turn(index), turn(index + 1));
    while start > time {
        index -= 1;
        (start, end) = (turn(index), start);
    }
    while end <= time {
        index += 1;
        (start, end) = (end, turn(index + 1));
    }
    start.max(0).cast_unsigned()..end.cast_unsigned()
}

/// What follows the window in a limit's text. It is empty for [`Anchor::UTC`].
impl fmt::Display for Anchor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Ok(name) = self.zone.spelling() {
            write!(f, " {name}")?;
        }
        let Some(start) = self.start else { return Ok(()) };
        let offset = self.zone.spelling().err().unwrap_or(0);
        let local = Zone::Offset(offset).to_local(start.into());
        let local = UtcDateTime::from_unix_timestamp(local).map_err(|_| fmt::Error)?;
        let (hour, minute, second) = local.as_hms();
        write!(f, " from {}T{hour:02}:{minute:02}:{second:02}", local.date())?;
        match offset {
            0 => f.write_str("Z"),
            ..0 => write!(f, "-{:02}:{:02}", -offset / 60, -offset % 60),
            1.. => write!(f, "+{:02}:{:02}", offset / 60, offset % 60),
        }
    }
}
