//! The way to one server, as requests see it: a queue behind a breaker. A driver empties it.

use std::{
    sync::{Mutex, MutexGuard},
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use super::{
    breaker::{Breakers, Counted},
    job::{Class, Delivery, Job},
    queue::{Pause, Queue},
};
use crate::{error::BackendFailure, sync::lock};

/// How long amendments rest after the store has refused some.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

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
    /// The driver is woken for the first job that waits, and when this many do.
    pub wake_at: usize,
    amendments_in_flight: usize,
    retry_at: Option<Instant>,
    pub is_connected: bool,
    pub closed_at: Option<Instant>,
    /// Whether what is owed has been logged as lost.
    has_given_up: bool,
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
        let was_ready = state.queue.is_ready(state.pause());
        let result = add(&mut state);
        let has_first = !was_ready && !state.queue.is_empty();
        let has_enough = state.queue.len() == state.wake_at;
        drop(state);
        if has_first || has_enough {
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
        std::iter::from_fn(|| state.queue.pop(Pause::None)).collect()
    }

    pub fn has_amendments(&self) -> bool {
        let state = self.state();
        state.amendments_in_flight > 0 || state.queue.iter().any(Job::is_amendment)
    }

    /// Hands jobs that were in flight their deliveries. An amendment that is known not to have been
    /// saved goes back to the front of the queue, and only its caller goes on.
    pub fn finish(&self, mut deliveries: Vec<(Job, Delivery)>) {
        let is_owed = |(job, delivery): &mut (Job, Delivery)| {
            job.is_amendment() && delivery.refusal().is_some()
        };
        let mut state = self.state();
        for (job, _) in &deliveries {
            state.note_landed(job);
        }
        let owed: Vec<_> = deliveries.extract_if(.., is_owed).collect();
        for (job, delivery) in owed.into_iter().rev() {
            state.owe(job, delivery.refusal().cloned().unwrap_or_else(BackendFailure::lost));
        }
        drop(state);
        for (job, delivery) in deliveries {
            job.finish(delivery);
        }
    }

    /// Logs what is still owed, as the process may be about to end.
    pub fn report_owed(&self) {
        let mut state = self.state();
        if !std::mem::replace(&mut state.has_given_up, true) {
            let owed = state.queue.iter().filter(|job| job.is_amendment());
            owed.for_each(|job| job.report_loss("the backend had not taken it at shutdown"));
        }
    }

    /// Lets the driver end, once it has sent what is queued.
    pub fn close(&self) {
        self.state().closed_at.get_or_insert_with(Instant::now);
        self.wake.notify_one();
    }
}

impl State {
    pub fn pause(&self) -> Pause {
        let is_resting = self.retry_at.is_some_and(|time| Instant::now() < time);
        if is_resting { Pause::Amendments } else { Pause::None }
    }

    pub fn note_sent(&mut self, job: &Job) {
        self.jobs_in_flight += 1;
        self.amendments_in_flight += usize::from(job.is_amendment());
    }

    pub fn note_landed(&mut self, job: &Job) {
        self.jobs_in_flight -= 1;
        self.amendments_in_flight -= usize::from(job.is_amendment());
    }

    /// Has an amendment sent again after a pause.
    pub fn owe(&mut self, mut job: Job, failure: BackendFailure) {
        failure.log(job.namespace().name());
        if !job.is_late {
            job.report_late(failure);
        }
        job.redirects = 0;
        self.queue.put_back(job);
        self.retry_at = Some(Instant::now() + RETRY_PAUSE);
    }

    fn take_in(&mut self, mut job: Job) -> Result<(), BackendFailure> {
        // The breaker comes first: amendments that pile up in an outage are not an overload.
        if job.is_decision() {
            self.breakers.pass(job.timeout, job.queued)?;
        } else if job.is_amendment()
            && (self.breakers.is_open(job.timeout) || self.pause() != Pause::None)
        {
            job.report_late(BackendFailure::Timeout(Duration::ZERO));
        }
        // Whoever reads a client is to see all that the store will now take.
        if job.class == Class::Command {
            self.retry_at = None;
        }
        self.has_given_up &= !self.queue.is_empty();
        if !self.queue.has_room_for(&job) {
            if job.is_amendment() {
                job.report_loss("too many already wait for the backend");
            }
            return Err(BackendFailure::Overloaded);
        }
        self.queue.push(job);
        Ok(())
    }

    /// Whether a job would be sent at once, and with no other.
    pub fn is_idle(&self) -> bool {
        self.is_connected && self.queue.is_empty() && self.jobs_in_flight == 0
    }

    /// Tells the callers of jobs in flight whose time is up to stop waiting.
    pub fn time_out<'a>(
        &mut self,
        jobs: impl Iterator<Item = &'a mut Job>,
        overdue: impl Fn(&Job) -> Option<BackendFailure>,
        counted: &mut Counted,
    ) {
        for job in jobs {
            if let Some(failure) = overdue(job) {
                self.breakers.record(job, Some(&failure), counted);
                job.report_late(failure);
            }
        }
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
