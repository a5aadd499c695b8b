//! How a history's ticks pass.

use std::time::{Duration, Instant, SystemTime};

use actix_trypema::{Limit, TestClock, trypema::WindowSize};

use super::reference::{BUCKET, MONTH, Model};

/// On the system's clock, a tick's steps run in its first half, and windows end in a second half.
const TICK: Duration = Duration::from_secs(2);
const TIME_FOR_STEPS: Duration = Duration::from_millis(900);

pub enum Pace {
    /// No tick passes.
    Still,
    /// A tick is an hour, and the month ends after three.
    Simulated(TestClock),
    /// Ticks count from this time. It is the only pace at which Trypema and Redis see time pass.
    Real(Instant),
}

impl Pace {
    pub fn simulated() -> (Self, TestClock) {
        let clock = TestClock::at("2027-01-31T21:00:00Z");
        (Self::Simulated(clock.clone()), clock)
    }

    pub fn model(&self) -> Model {
        let mut model = Model::default();
        model.has_refills = matches!(self, Self::Simulated(_));
        model.month_ends = model.has_refills.then_some(3);
        model
    }

    pub fn window(&self, ticks: u64) -> WindowSize {
        let tick = if matches!(self, Self::Real(_)) { TICK.as_secs() } else { 3600 };
        WindowSize::seconds_or_panic(match ticks {
            MONTH => 30 * 86_400,
            BUCKET => BUCKET * 3600,
            // A sliding window ends between two ticks.
            _ => ticks * tick - 1,
        })
    }

    pub fn limit(&self, windows: &[(u64, u64)]) -> Limit {
        let part = |&(ticks, limit): &(u64, u64)| match ticks {
            BUCKET => Limit::per(BUCKET, self.window(ticks)).burst(limit),
            MONTH => Limit::per_month(limit),
            _ => Limit::per(limit, self.window(ticks)),
        };
        windows.iter().map(part).reduce(Limit::and).unwrap()
    }

    /// A time of day that comes just before the tick with that number, seen from the tick `now`.
    pub fn time_before(&self, tick: u32, now: u32) -> SystemTime {
        match self {
            Self::Still => SystemTime::now() + tick * Duration::from_hours(24),
            Self::Simulated(clock) => clock.now() + (tick - now) * Duration::from_hours(1),
            Self::Real(start) => SystemTime::now() - start.elapsed() + tick * TICK - TICK / 4,
        }
    }

    /// Goes on to the tick with that number. Returns whether there is one.
    pub async fn advance_to(&self, tick: u32) -> bool {
        match self {
            Self::Still => return false,
            Self::Simulated(clock) => clock.advance(Duration::from_hours(1)),
            Self::Real(start) => {
                actix_web::rt::time::sleep_until((*start + tick * TICK).into()).await
            }
        }
        true
    }

    /// Whether a busy machine has kept the tick's steps from running in their time.
    pub fn has_overrun(&self, tick: u32) -> bool {
        matches!(self, Self::Real(start) if start.elapsed() > tick * TICK + TIME_FOR_STEPS)
    }
}
