use trypema::WindowSize;

use super::window::{Rate, Window};
use crate::error::{ConfigError, MAX_DURATION, ParseLimitError};

pub(super) const MAX_WINDOWS: usize = 8;

/// One or more windows, each with its limit. A request must fit in all of them.
///
/// It is read from text as people type it, and written so that it reads back.
///
/// ```
/// use actix_trypema::Limit;
///
/// let limit = Limit::per_minute(100).and(Limit::per_day(5000).utc());
/// assert_eq!(limit, "100 per Minute; 5_000/day utc".parse()?);
/// assert_eq!(limit.to_string(), "100/1m, 5000/1day utc");
/// # Ok::<_, actix_trypema::ParseLimitError>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Limit {
    /// Shortest first.
    pub(super) windows: Vec<(Window, u64)>,
}

impl Limit {
    /// At most `limit` in any second.
    #[must_use]
    pub fn per_second(limit: u64) -> Self {
        Self::new(Window::sliding(1), limit)
    }

    /// At most `limit` in any minute.
    #[must_use]
    pub fn per_minute(limit: u64) -> Self {
        Self::new(Window::sliding(60), limit)
    }

    /// At most `limit` in any hour.
    #[must_use]
    pub fn per_hour(limit: u64) -> Self {
        Self::new(Window::sliding(3600), limit)
    }

    /// At most `limit` in any 24 hours.
    #[must_use]
    pub fn per_day(limit: u64) -> Self {
        Self::new(Window::sliding(86_400), limit)
    }

    /// At most `limit` in a calendar month, in UTC.
    #[must_use]
    pub fn per_month(limit: u64) -> Self {
        Self::new(Window::MONTH, limit)
    }

    /// At most `limit` in any window of that length.
    #[must_use]
    pub fn per(limit: u64, window: WindowSize) -> Self {
        Self::new(Window::sliding(window.as_seconds()), limit)
    }

    /// Both limits. Of two over one window, the lower stays.
    #[must_use]
    pub fn and(mut self, other: Self) -> Self {
        self.windows.extend(other.windows);
        self.windows.sort_unstable();
        self.windows.dedup_by_key(|(window, _)| *window);
        self
    }

    /// Makes its windows calendar ones, so that a day starts anew at midnight UTC. Each must go into
    /// a day a whole number of times.
    #[must_use]
    pub fn utc(mut self) -> Self {
        for (window, _) in self.windows.iter_mut().filter(|(window, _)| !window.is_calendar()) {
            *window = Window::calendar(window.seconds);
        }
        self
    }

    pub(super) fn new(window: Window, limit: u64) -> Self {
        Self { windows: vec![(window, limit)] }
    }

    /// The first window that cannot be enforced, and why.
    pub(super) fn fault(&self) -> Option<(usize, &'static str)> {
        let fault = |(index, &(window, limit)): (usize, &(Window, u64))| {
            let is_repeated =
                self.windows[..index].iter().any(|(it, _)| it.seconds == window.seconds);
            let reason = match () {
                () if limit == 0 => "a limit of 0 would refuse every request; make it at least 1",
                () if window.length() > MAX_DURATION => "a window is at most 3650 days",
                () if !window.fits_the_calendar() => {
                    "a `utc` window must go evenly into a day; write `day utc` or `month`"
                }
                () if is_repeated => {
                    "a window of this length is already limited; remove one of them"
                }
                () if index >= MAX_WINDOWS => "a limit has at most 8 windows",
                () => return None,
            };
            Some((index, reason))
        };
        self.windows.iter().enumerate().find_map(fault)
    }

    pub(crate) fn rates(&self) -> Result<Vec<Rate>, ConfigError> {
        if let Some((index, reason)) = self.fault() {
            let (window, limit) = self.windows[index];
            return Err(ParseLimitError::new(&format!("{limit}/{window}"), reason).into());
        }
        Ok(self
            .windows
            .iter()
            .map(|&(window, limit)| Rate { window, limit: Some(limit) })
            .collect())
    }
}
