use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use crate::{BackendFailure, backend::stripes::lock};

const FAILURES_TO_OPEN: u32 = 3;
const PAUSE_BETWEEN_PROBES: Duration = Duration::from_millis(200);

/// Stops calls to a Redis that keeps failing, so that requests neither wait for it nor pile up.
///
/// A backend has one for each `backend_timeout` in use: a Redis that is too slow for one limiter
/// may be fast enough for another.
#[derive(Default)]
pub(super) struct Breaker {
    failures_in_a_row: AtomicU32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The failure that opened the breaker, and when the next probe may go.
    open: Option<(BackendFailure, Instant)>,
    probing: bool,
}

/// The right to the one call through an open breaker. It is held until Redis really answers, not
/// just until the timeout, so a stall queues nothing behind it.
pub(super) struct Probe(Arc<Breaker>);

impl Breaker {
    pub fn is_open(&self) -> bool {
        self.failures_in_a_row.load(Relaxed) >= FAILURES_TO_OPEN
    }

    pub fn pass(self: &Arc<Self>) -> Result<Option<Probe>, BackendFailure> {
        if !self.is_open() {
            return Ok(None);
        }
        let mut state = lock(&self.state);
        match &state.open {
            None => Ok(None),
            Some((cause, next)) if state.probing || Instant::now() < *next => Err(cause.clone()),
            Some(_) => {
                state.probing = true;
                Ok(Some(Probe(Arc::clone(self))))
            }
        }
    }

    pub fn record(&self, failure: Option<&BackendFailure>) {
        let mut state = lock(&self.state);
        let Some(failure) = failure else {
            self.failures_in_a_row.store(0, Relaxed);
            state.open = None;
            return;
        };
        let failures = self.failures_in_a_row.load(Relaxed).saturating_add(1);
        self.failures_in_a_row.store(failures, Relaxed);
        if failures >= FAILURES_TO_OPEN {
            let cause = state.open.take().map_or_else(|| failure.clone(), |(cause, _)| cause);
            state.open = Some((cause, Instant::now() + PAUSE_BETWEEN_PROBES));
        }
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        lock(&self.0.state).probing = false;
    }
}
