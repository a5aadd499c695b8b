//! The task that empties a storage's queue. Jobs that come while an update is on its way make up the next.
//! Two updates never share a client, so each client's jobs keep their order.

use std::{
    pin::pin,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use foldhash::HashSet;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::{
    keyspace::Keyspace,
    records::{Batch, Replies},
    update::StorageError,
};
use crate::{
    error::BackendFailure,
    record::Config,
    store::remote::{ClientId, Counted, Delivery, Dispatcher, Job, Order, State},
    sync::lock,
};

/// A database has room for a limited number of locks.
const MAX_CLIENTS: usize = 128;
const MAX_JOBS: usize = 1024;
/// How often timeouts are checked.
const TICK: Duration = Duration::from_millis(4);
/// How long what is owed to a dropped backend is still sent.
const LINGER: Duration = Duration::from_secs(30);

pub(super) struct Driver {
    pub dispatcher: Arc<Dispatcher>,
    pub keyspace: Arc<Keyspace>,
    pub config: Config,
    /// The clients of the updates that are on their way.
    pub busy: Mutex<HashSet<ClientId>>,
}

impl Driver {
    pub async fn run(self, updates_at_once: usize) {
        join_all((0..updates_at_once).map(|_| self.send_batches())).await;
        self.dispatcher.report_owed();
    }

    async fn send_batches(&self) {
        let (mut last_answer, mut last_size) = (Instant::now(), 0);
        while let Some(mut jobs) = self.next_batch(last_size).await {
            let result = self.update(&mut jobs, last_answer).await;
            (last_answer, last_size) = (Instant::now(), jobs.len());
            let mut busy = lock(&self.busy);
            clients(&jobs).for_each(|client| _ = busy.remove(&client));
            drop(busy);
            self.deliver(jobs, result);
        }
        // The next sender ends too.
        self.dispatcher.wake.notify_one();
    }

    /// `None` once the driver is to end.
    async fn next_batch(&self, last_size: usize) -> Option<Vec<Job>> {
        loop {
            let is_empty = {
                let mut state = self.dispatcher.state();
                let is_empty = state.queue.is_empty();
                if state.closed_at.is_some_and(|time| is_empty || time.elapsed() > LINGER) {
                    return None;
                }
                let jobs = self.take_batch(&mut state, last_size);
                if !jobs.is_empty() {
                    return Some(jobs);
                }
                is_empty
            };
            let woken = self.dispatcher.wake.notified();
            if is_empty {
                woken.await;
            } else {
                let _ = timeout(TICK, woken).await;
            }
        }
    }

    /// An update costs the server much more than a client in it. So a second one starts only once it is
    /// nearly as large as the two before it, and not while a waiting job has a busy client.
    fn take_batch(&self, state: &mut State, last_size: usize) -> Vec<Job> {
        let (mut busy, mut jobs) = (lock(&self.busy), Vec::new());
        let (pause, others, waiting) = (state.pause(), busy.len(), state.queue.len());
        state.wake_at = usize::midpoint(others, last_size) * 3 / 4;
        // A long queue is not searched: its batches are full anyway.
        let is_blocked = || {
            !(state.wake_at..=MAX_JOBS).contains(&waiting)
                || clients(state.queue.iter()).any(|client| busy.contains(&client))
        };
        if others > 0 && is_blocked() {
            return jobs;
        }
        while jobs.len() < MAX_JOBS
            && busy.len() - others < MAX_CLIENTS
            && let Some(job) = state.queue.pop(pause)
        {
            busy.extend(clients([&job]));
            state.note_sent(&job);
            jobs.push(job);
        }
        jobs
    }

    async fn update(
        &self,
        jobs: &mut [Job],
        last_answer: Instant,
    ) -> Result<Vec<Replies>, StorageError> {
        let orders = jobs.iter().map(|job| Arc::clone(&job.orders)).collect();
        let (batch, keys) = Batch::new(&self.keyspace.root, self.config, orders);
        let patience = jobs.iter().map(|job| job.timeout).max().unwrap_or_default();
        let step = move |keys: &[String], now, values: &[_]| batch.apply(keys, now, values);
        let mut update = pin!(self.keyspace.run(keys, patience, step));
        let (mut counted, mut last_tick) = (Counted::new(), Instant::now());
        loop {
            if let Ok(result) = timeout(TICK, &mut update).await {
                return result;
            }
            // Deadlines are held against the tick before. If this thread was kept from running, what the
            // storage answered meanwhile has then been read.
            let before = std::mem::replace(&mut last_tick, Instant::now());
            let overdue = |job: &Job| job.overdue(last_answer, before);
            let mut state = self.dispatcher.state();
            state.fail_waiting(overdue);
            state.time_out(jobs.iter_mut(), overdue, &mut counted);
        }
    }

    fn deliver(&self, jobs: Vec<Job>, result: Result<Vec<Replies>, StorageError>) {
        let may_be_stored = result.as_ref().is_err_and(|error| !error.is_not_stored());
        let (result, mut counted) = (result.map_err(BackendFailure::from), Counted::new());
        let state = self.dispatcher.state();
        state.breakers.allow_probes();
        for job in &jobs {
            state.breakers.record(job, result.as_ref().err(), &mut counted);
        }
        drop(state);
        let fate = if may_be_stored { Delivery::Unknown } else { Delivery::Failed };
        self.dispatcher.finish(match result {
            Ok(replies) => {
                jobs.into_iter().zip(replies.into_iter().map(Delivery::Answered)).collect()
            }
            Err(failure) => jobs.into_iter().map(|job| (job, fate(failure.clone()))).collect(),
        });
    }
}

fn clients<'a>(jobs: impl IntoIterator<Item = &'a Job>) -> impl Iterator<Item = ClientId> {
    jobs.into_iter().flat_map(|job| job.orders.iter().map(Order::client))
}
