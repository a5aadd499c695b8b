//! The time that limits are measured by: the system's, or a test's.

use std::{
    fmt,
    future::poll_fn,
    sync::{Arc, LazyLock, Mutex},
    task::{Poll, Waker},
    time::{Duration, SystemTime},
};

use crate::{background, error::MAX_DURATION, sync::lock};

/// A time or a length of time, in nanoseconds.
pub type Nanos = u64;

pub const SECOND: Nanos = 1_000_000_000;

/// Lengths beyond 292 years count as that, so that adding a window to one cannot overflow.
pub fn nanos(length: Duration) -> Nanos {
    Nanos::try_from(length.as_nanos()).unwrap_or(Nanos::MAX).min(Nanos::MAX / 2)
}

/// The longest window, block or debt.
pub const MAX_NANOS: Nanos = MAX_DURATION.as_secs() * SECOND;

/// Rounded up.
pub fn whole_seconds(length: Duration) -> u64 {
    length.as_secs().saturating_add(u64::from(length.subsec_nanos() > 0))
}

#[derive(Clone, Debug)]
pub enum Clock {
    /// Reading it takes half the time of `Instant::now`.
    System(&'static quanta::Clock),
    Test(TestClock),
}

impl Clock {
    pub fn system() -> Self {
        static CLOCK: LazyLock<quanta::Clock> = LazyLock::new(quanta::Clock::new);
        Self::System(&CLOCK)
    }

    /// The time since some moment in the past. It never steps.
    pub fn now(&self) -> Nanos {
        match self {
            Self::System(clock) => clock.delta_as_nanos(0, clock.raw()),
            Self::Test(clock) => clock.unix_time(),
        }
    }

    /// The time since 1970, which calendar windows follow.
    pub fn unix_time(&self) -> Nanos {
        match self {
            Self::System(_) => since_1970(SystemTime::now()),
            Self::Test(clock) => clock.unix_time(),
        }
    }

    /// `deadline` is on the scale of [`now`](Self::now).
    pub async fn sleep_until(&self, deadline: Nanos) {
        match self {
            Self::System(_) => {
                background::sleep(Duration::from_nanos(deadline.saturating_sub(self.now()))).await;
            }
            Self::Test(clock) => poll_fn(|cx| clock.poll_until(deadline, cx.waker())).await,
        }
    }
}

impl PartialEq for Clock {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::System(_), Self::System(_)) => true,
            (Self::Test(ours), Self::Test(theirs)) => Arc::ptr_eq(&ours.0, &theirs.0),
            _ => false,
        }
    }
}

pub fn since_1970(time: SystemTime) -> Nanos {
    nanos(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}

/// A clock that stands still until a test advances it. Clones share their time.
///
/// Windows, blocks, calendar periods, waiters and headers all follow it. Give it to
/// [`Local::with_clock`](crate::Local::with_clock).
///
/// ```
/// use std::time::Duration;
///
/// use actix_trypema::{Local, TestClock};
///
/// let clock = TestClock::at("2027-01-31T23:59:00Z");
/// let backend = Local::with_clock(clock.clone());
/// clock.advance(Duration::from_secs(120));
/// ```
#[derive(Clone)]
pub struct TestClock(Arc<Mutex<TestTime>>);

struct TestTime {
    unix_time: Nanos,
    sleepers: Vec<Waker>,
}

impl TestClock {
    /// A clock that starts at the present time, cut down to a whole second.
    #[must_use]
    pub fn new() -> Self {
        Self::starting(since_1970(SystemTime::now()) / SECOND * SECOND)
    }

    /// A clock that starts at a time in UTC, such as `2027-01-31T23:59:00Z`.
    ///
    /// # Panics
    ///
    /// If the text is not such a time, from 1970 on.
    #[must_use]
    #[track_caller]
    pub fn at(time: &str) -> Self {
        match humantime::parse_rfc3339_weak(time.trim()) {
            Ok(start) => Self::starting(since_1970(start)),
            Err(error) => {
                panic!("{time:?} is not a time in UTC, such as \"2027-01-31T23:59:00Z\": {error}")
            }
        }
    }

    /// Moves the time on, and wakes whatever waits for it.
    pub fn advance(&self, length: Duration) {
        let mut time = lock(&self.0);
        time.unix_time = nanos(Duration::from_nanos(time.unix_time).saturating_add(length));
        let sleepers = std::mem::take(&mut time.sleepers);
        drop(time);
        sleepers.into_iter().for_each(Waker::wake);
    }

    /// The time that it shows.
    #[must_use]
    pub fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.unix_time())
    }

    fn starting(unix_time: Nanos) -> Self {
        Self(Arc::new(Mutex::new(TestTime { unix_time, sleepers: Vec::new() })))
    }

    #[inline(never)]
    fn unix_time(&self) -> Nanos {
        lock(&self.0).unix_time
    }

    fn poll_until(&self, deadline: Nanos, waker: &Waker) -> Poll<()> {
        let mut time = lock(&self.0);
        if time.unix_time >= deadline {
            return Poll::Ready(());
        }
        if !time.sleepers.iter().any(|sleeper| sleeper.will_wake(waker)) {
            time.sleepers.push(waker.clone());
        }
        Poll::Pending
    }
}

impl Default for TestClock {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for TestClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TestClock({})", humantime::format_rfc3339(self.now()))
    }
}
