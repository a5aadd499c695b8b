//! The way to one server, as requests see it: a queue behind a breaker. A driver empties it.

use std::{
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use tokio::sync::Notify;

use super::{
    breaker::{Breakers, Counted},
    job::{Delivery, Job},
    queue::Queue,
};
use crate::{error::BackendFailure, sync::lock};

#[derive(Default)]
pub struct Dispatcher {
    state: Mutex<State>,
    pub wake: Notify,
}

#[derive(Default)]
pub struct State {
    pub queue: Queue,
    pub breakers: Breakers,
    pub jobs_in_flight: usize,
    pub amendments_in_flight: usize,
    pub is_connected: bool,
    pub is_closed: bool,
}

impl Dispatcher {
    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Queues the job, unless it is turned away at once.
    pub fn submit(&self, job: Job) -> Result<(), BackendFailure> {
        self.queue_with(|state| state.take_in(job))
    }

    /// The driver sees none of the jobs before all are queued.
    pub fn submit_together(&self, jobs: Vec<Job>) -> Vec<Result<(), BackendFailure>> {
        self.queue_with(|state| jobs.into_iter().map(|job| state.take_in(job)).collect())
    }

    fn queue_with<T>(&self, add: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let was_empty = state.queue.is_empty();
        let result = add(&mut state);
        let has_first = was_empty && !state.queue.is_empty();
        drop(state);
        if has_first {
            self.wake.notify_one();
        }
        result
    }

    #[cfg(feature = "metrics")]
    pub fn breaker_is_open(&self, timeout: Duration) -> bool {
        self.state().breakers.is_open(timeout)
    }

    /// Queues a job that another dispatcher took in.
    pub fn forward(&self, job: Job) {
        self.state().queue.push(job);
        self.wake.notify_one();
    }

    pub fn take_waiting(&self) -> Vec<Job> {
        let mut state = self.state();
        std::iter::from_fn(|| state.queue.pop()).collect()
    }

    pub fn has_amendments(&self) -> bool {
        let state = self.state();
        state.amendments_in_flight > 0 || state.queue.iter().any(Job::is_amendment)
    }

    /// Lets the driver end, once it has sent what is queued.
    pub fn close(&self) {
        self.state().is_closed = true;
        self.wake.notify_one();
    }
}

impl State {
    fn take_in(&mut self, mut job: Job) -> Result<(), BackendFailure> {
        // The breaker comes first: amendments that pile up in an outage are not an overload.
        if job.is_decision() {
            self.breakers.pass(job.timeout, job.queued)?;
        } else if job.is_amendment() && self.breakers.is_open(job.timeout) {
            job.report_late(BackendFailure::Timeout(Duration::ZERO));
        }
        if !self.queue.has_room_for(&job) {
            return Err(BackendFailure::Overloaded);
        }
        self.queue.push(job);
        Ok(())
    }

    /// Whether a job would be sent at once, and with no other.
    pub fn is_idle(&self) -> bool {
        self.is_connected && self.queue.is_empty() && self.jobs_in_flight == 0
    }

    /// Fails the waiting jobs that `picks` names. Amendments stay, and only their callers go on.
    pub fn fail_waiting(&mut self, picks: impl Fn(&Job) -> Option<BackendFailure>) {
        let Self { queue, breakers, .. } = self;
        if queue.iter().all(|job| picks(job).is_none()) {
            return;
        }
        let mut counted = Counted::default();
        queue.retain(|mut job| {
            let Some(failure) = picks(&job) else { return Some(job) };
            if job.is_amendment() {
                job.report_late(failure);
                return Some(job);
            }
            breakers.record(&job, Some(&failure), &mut counted);
            job.finish(match failure {
                BackendFailure::Timeout(_) => Delivery::Unsent(failure),
                _ => Delivery::Failed(failure),
            });
            None
        });
    }
}
