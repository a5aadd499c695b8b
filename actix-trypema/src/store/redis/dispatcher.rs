//! The way to one Redis server, as requests see it: a queue behind a breaker. `driver` empties it.

use std::{
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use redis::{RedisError, RedisResult};
use tokio::sync::{Notify, watch};

use super::{
    breaker::Breakers,
    connection::Connection,
    job::{Job, Outcome},
    queue::Queue,
};
use crate::{error::BackendFailure, store::stripes::lock};

#[derive(Default)]
pub(super) struct Dispatcher {
    state: Mutex<State>,
    pub wake: Notify,
    /// The result of the latest attempt to connect.
    pub dialled: watch::Sender<Option<RedisResult<Connection>>>,
}

#[derive(Default)]
pub(super) struct State {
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
    pub fn submit(&self, mut job: Job) -> Result<(), BackendFailure> {
        let mut state = self.state();
        // The breaker comes first: amendments that pile up in an outage are not an overload.
        if job.is_decision() {
            state.breakers.pass(job.timeout, job.queued)?;
        } else if job.is_amendment() && state.breakers.is_open(job.timeout) {
            job.report_late(BackendFailure::Timeout(Duration::ZERO));
        }
        if !state.queue.has_room_for(&job) {
            return Err(BackendFailure::Overloaded);
        }
        let was_empty = state.queue.is_empty();
        state.queue.push(job);
        drop(state);
        if was_empty {
            self.wake.notify_one();
        }
        Ok(())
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

    /// The connection, for commands that are not jobs. It waits for the first attempt to connect.
    pub async fn connection(&self) -> RedisResult<Connection> {
        let mut dialled = self.dialled.subscribe();
        let latest = dialled.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        latest.unwrap_or_else(|| Err(RedisError::from((redis::ErrorKind::Client, "closed"))))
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
        queue.retain(|mut job| {
            let Some(failure) = picks(&job) else { return Some(job) };
            if job.is_amendment() {
                job.report_late(failure);
                return Some(job);
            }
            breakers.record(&job, Some(&failure));
            job.finish(match failure {
                BackendFailure::Timeout(_) => Outcome::Unsent(failure),
                _ => Outcome::Failed(failure),
            });
            None
        });
    }
}
