//! One piece of work on its way to Redis, and what becomes of it.

use std::time::{Duration, Instant};

use redis::{Cmd, RedisError};
use tokio::sync::oneshot::{self, Receiver, Sender};

use crate::{
    error::BackendFailure,
    key::{KeyText, Namespace},
};

pub struct Job {
    /// The script runs them as one step. There is at least one.
    pub parts: Vec<Part>,
    pub class: Class,
    /// Whose turn in the queue it takes.
    pub namespace: Namespace,
    pub timeout: Duration,
    /// Whether equal jobs may be sent as one step, with their number.
    pub may_merge: bool,
    /// Calls of the protocol's `prelude` script that must run before it.
    pub prelude: Vec<Cmd>,
    pub(super) queued: Instant,
    /// Whether its caller has been told of a timeout.
    pub(super) is_late: bool,
    /// Whether its key's hash slot is being moved to the node that it is queued for.
    pub(super) is_asking: bool,
    pub(super) redirects: u8,
    sender: Sender<Delivery>,
}

/// What a job asks about one key.
#[derive(PartialEq, Eq)]
pub struct Part {
    /// Without the protocol's `root`.
    pub key: KeyText,
    /// Bytes that many parts have in common. A call carries them once.
    pub argument: Vec<u8>,
    pub body: [u8; 25],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// A request waits for it, so the breaker may turn it away.
    Decision,
    /// It is of a request that is over, so it waits for Redis however long that takes.
    Amendment,
    /// It keeps its order among amendments, but is dropped if it times out.
    Upkeep,
    /// No request waits for it.
    Command,
}

pub enum Delivery {
    Answered(Reply),
    /// It timed out in our queue, so Redis never saw it.
    Unsent(BackendFailure),
    /// It timed out, and may still be answered.
    Late(BackendFailure, Receipt),
    /// Redis may have run it, so it is never sent again.
    Failed(BackendFailure),
    /// It did not run, because its keys are not all on one shard.
    SpansShards,
}

/// The script's answer to a job's step.
#[derive(Clone)]
pub struct Reply {
    pub bytes: Vec<u8>,
    /// Why the step could not be saved.
    pub write_error: Option<RedisError>,
    /// The job's place among those that were merged into the step, from 1.
    pub place: u64,
}

/// Where a job's [`Delivery`] arrives. The job goes on even if this is dropped.
pub struct Receipt(Receiver<Delivery>);

impl Job {
    pub fn new(
        parts: Vec<Part>,
        class: Class,
        namespace: Namespace,
        timeout: Duration,
    ) -> (Self, Receipt) {
        let (sender, receiver) = oneshot::channel();
        let (may_merge, prelude, is_late, is_asking, redirects) = Default::default();
        let job = Self {
            parts,
            class,
            namespace,
            timeout,
            may_merge,
            prelude,
            queued: Instant::now(),
            is_late,
            is_asking,
            redirects,
            sender,
        };
        (job, Receipt(receiver))
    }

    pub(super) fn is_decision(&self) -> bool {
        self.class == Class::Decision
    }

    pub(super) fn is_amendment(&self) -> bool {
        self.class == Class::Amendment
    }

    /// Time in our own queue does not count while Redis is answering others.
    pub(super) fn is_overdue(&self, last_answer: Instant, now: Instant) -> bool {
        !self.is_late && now >= self.queued.max(last_answer) + self.timeout
    }

    /// Tells the caller to stop waiting, and where the answer will be.
    pub(super) fn report_late(&mut self, failure: BackendFailure) {
        let (sender, receiver) = oneshot::channel();
        self.is_late = true;
        let late = Delivery::Late(failure, Receipt(receiver));
        let _ = std::mem::replace(&mut self.sender, sender).send(late);
    }

    pub(super) fn finish(self, delivery: Delivery) {
        // A cost that is settled when its stream ends has no caller to report that it was lost.
        let is_amendment = self.is_amendment();
        match self.sender.send(delivery) {
            Err(Delivery::Failed(failure)) if is_amendment => failure.log(self.namespace.name()),
            Err(Delivery::Answered(Reply { write_error: Some(error), .. })) if is_amendment => {
                BackendFailure::from(error).log(self.namespace.name());
            }
            _ => {}
        }
    }
}

impl Receipt {
    pub async fn delivery(&mut self) -> Delivery {
        (&mut self.0).await.unwrap_or_else(|_| Delivery::Failed(BackendFailure::lost()))
    }
}
