use std::{sync::Arc, time::Duration};

use super::{activity::Activity, dispatcher::Dispatcher, job::Job};
use crate::{
    error::BackendFailure,
    store::{
        controls::{Change, Controls, RefusedClient},
        store::Answer,
    },
};

/// Carries jobs to where the records are, and keeps the controls that all instances share. Its answers
/// run on the background thread.
pub trait Transport: Send + Sync {
    /// Queues the job, unless it is turned away at once.
    fn submit(&self, job: Job, route: Route) -> Result<(), BackendFailure>;

    /// Where it can, it sends the jobs in one batch.
    fn submit_together(&self, jobs: Vec<Job>) -> Vec<Result<(), BackendFailure>>;

    /// Whether a job may have only one client.
    fn is_sharded(&self) -> bool;

    /// Whether this holds for any of its queues.
    fn any(&self, holds: &dyn Fn(&Dispatcher) -> bool) -> bool;

    fn activity(&self) -> &Arc<Activity>;

    fn controls(&self) -> &Arc<Controls>;

    fn change(self: Arc<Self>, change: Change) -> Answer<bool>;

    fn refresh(self: Arc<Self>) -> Answer<()>;

    /// What is done after each pause, while the store is in use. It includes `refresh`.
    fn poll(self: Arc<Self>) -> Answer<()>;

    fn poll_pause(&self) -> Duration;

    fn evictions(self: Arc<Self>) -> Answer<u64> {
        Box::pin(std::future::ready(Ok(0)))
    }

    fn refused_elsewhere(self: Arc<Self>) -> Answer<Vec<RefusedClient>>;

    /// Whether it can decide for any client.
    fn check(self: Arc<Self>) -> Answer<()>;
}

#[derive(Clone, Copy)]
pub enum Route {
    /// The job keeps its order among those that are queued.
    InOrder,
    /// No later job must follow it. Its caller may wait for it by blocking this thread, if `may_block`.
    Any { may_block: bool },
}
