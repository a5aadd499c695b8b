//! When a table is searched for expired rows. It is walked in the order of its keys, as an index on the
//! expiry would have to be changed with most decisions.

use std::time::{Duration, Instant};

/// How many rows one step looks at.
pub(super) const STEP: i32 = 1000;
/// With this many rows looked at for each new one, at most a third of the table is expired.
const ROWS_A_NEWCOMER: usize = 3;
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub(super) struct Sweep {
    /// The last key that was looked at. It is empty at the start of a walk.
    pub cursor: String,
    owed: usize,
    last_step: Instant,
}

impl Default for Sweep {
    fn default() -> Self {
        Self { cursor: String::new(), owed: 0, last_step: Instant::now() }
    }
}

impl Sweep {
    /// For an update that has read these values. Returns whether to take a step now.
    pub fn is_due(&mut self, values: &[Option<Vec<u8>>]) -> bool {
        self.owed += ROWS_A_NEWCOMER * values.iter().filter(|value| value.is_none()).count();
        let is_due = self.owed >= STEP as usize || self.last_step.elapsed() > LONGEST_PAUSE;
        if is_due {
            self.owed = self.owed.saturating_sub(STEP as usize);
            self.last_step = Instant::now();
        }
        is_due
    }

    /// After a step that looked at so many rows. A short one ends the walk, which would else follow a
    /// flood of rising keys for ever.
    pub fn advance(&mut self, last_key: Option<String>, rows: i64) {
        self.cursor = last_key.filter(|_| rows == i64::from(STEP)).unwrap_or_default();
    }
}
