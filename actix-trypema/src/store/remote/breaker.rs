use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::job::Job;
use crate::{error::BackendFailure, sync::lock};

const FAILURES_TO_OPEN: u32 = 3;
const PAUSE_BETWEEN_PROBES: Duration = Duration::from_millis(200);

/// Stops calls to a store that keeps failing, so that requests neither wait for it nor pile up.
///
/// There is one for each `backend_timeout` in use: a store that is too slow for one limiter may be
/// fast enough for another. One that has no failures is not in the map. Clones share them.
#[derive(Clone, Default)]
pub struct Breakers(Arc<Mutex<HashMap<Duration, Breaker>>>);

/// The breakers that one call has been counted in. It counts once, however many jobs it carries.
pub type Counted = smallvec::SmallVec<[Duration; 2]>;

struct Breaker {
    failures_in_a_row: u32,
    /// The failure that opened it.
    cause: BackendFailure,
    next_probe: Instant,
    /// Until the store really answers, not just until the timeout, so a stall queues nothing behind it.
    is_probing: bool,
}

impl Breakers {
    pub fn is_open(&self, timeout: Duration) -> bool {
        lock(&self.0).get(&timeout).is_some_and(Breaker::is_open)
    }

    pub fn has_failures(&self) -> bool {
        !lock(&self.0).is_empty()
    }

    /// Lets a call through, if the breaker is closed or a probe is due.
    pub fn pass(&self, timeout: Duration, now: Instant) -> Result<(), BackendFailure> {
        if let Some(open) = lock(&self.0).get_mut(&timeout).filter(|breaker| breaker.is_open()) {
            if open.is_probing || now < open.next_probe {
                return Err(open.cause.clone());
            }
            open.is_probing = true;
            open.next_probe = now + PAUSE_BETWEEN_PROBES;
        }
        Ok(())
    }

    /// Notes that a call or an attempt to connect has ended, so a probe would not wait behind it.
    pub fn allow_probes(&self) {
        lock(&self.0).values_mut().for_each(|breaker| breaker.is_probing = false);
    }

    /// Notes how a job ended. Only a decision that the store answered in time closes a breaker.
    pub fn record(&self, job: &Job, failure: Option<&BackendFailure>, counted: &mut Counted) {
        if !job.is_decision() || job.is_late || counted.contains(&job.timeout) {
            return;
        }
        counted.push(job.timeout);
        match failure {
            Some(failure) => self.record_failure(job.timeout, failure),
            None => drop(lock(&self.0).remove(&job.timeout)),
        }
    }

    fn record_failure(&self, timeout: Duration, failure: &BackendFailure) {
        let next_probe = Instant::now() + PAUSE_BETWEEN_PROBES;
        let mut breakers = lock(&self.0);
        let breaker = breakers.entry(timeout).or_insert_with(|| Breaker {
            failures_in_a_row: 0,
            cause: failure.clone(),
            next_probe,
            is_probing: false,
        });
        if !breaker.is_open() {
            breaker.failures_in_a_row += 1;
            breaker.cause = failure.clone();
        }
        breaker.next_probe = next_probe;
    }
}

impl Breaker {
    fn is_open(&self) -> bool {
        self.failures_in_a_row >= FAILURES_TO_OPEN
    }
}
