//! One operation on its way to Redis, and what becomes of it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::oneshot::{self, Receiver, Sender};

use super::script::{Operation, ScriptAnswer, ScriptPolicy};
use crate::{error::BackendFailure, key::StoredKey, store::counter::Limits};

pub(super) struct Job {
    pub policy: Arc<ScriptPolicy>,
    pub key: StoredKey,
    pub limits: Limits,
    pub operation: Operation,
    pub timeout: Duration,
    pub queued: Instant,
    /// Whether its caller has been told of a timeout.
    pub is_late: bool,
    /// Whether its client's slot is being moved to the node that it is queued for.
    pub is_asking: bool,
    pub redirects: u8,
    sender: Sender<Outcome>,
}

#[expect(clippy::large_enum_variant, reason = "nearly all are answers")]
pub(super) enum Outcome {
    Answered(ScriptAnswer),
    /// It timed out in our queue, so Redis never saw it.
    Unsent(BackendFailure),
    /// It timed out, and may still be answered.
    Late(BackendFailure, Receiver<Outcome>),
    /// Redis may have run it, so it is never sent again.
    Failed(BackendFailure),
}

impl Job {
    pub fn new(
        policy: &Arc<ScriptPolicy>,
        key: StoredKey,
        limits: Limits,
        operation: Operation,
        timeout: Duration,
    ) -> (Self, Receiver<Outcome>) {
        let ((sender, receiver), policy) = (oneshot::channel(), Arc::clone(policy));
        let (queued, is_late, is_asking, redirects) = (Instant::now(), false, false, 0);
        (
            Self {
                policy,
                key,
                limits,
                operation,
                timeout,
                queued,
                is_late,
                is_asking,
                redirects,
                sender,
            },
            receiver,
        )
    }

    /// Equal for jobs about one key in Redis.
    pub fn client(&self) -> (usize, StoredKey) {
        (self.policy.namespace_id, self.key)
    }

    /// Whether a request waits for it.
    pub fn is_decision(&self) -> bool {
        matches!(self.operation, Operation::Spend { .. })
    }

    /// An amendment is of a request that is over, so it waits for Redis however long that takes.
    pub fn is_amendment(&self) -> bool {
        matches!(self.operation, Operation::Amend { .. } | Operation::FreeSlot(_))
    }

    /// Time in our own queue does not count while Redis is answering others.
    pub fn is_overdue(&self, last_answer: Instant, now: Instant) -> bool {
        !self.is_late && now >= self.queued.max(last_answer) + self.timeout
    }

    /// Tells the caller to stop waiting, and where the answer will be.
    pub fn report_late(&mut self, failure: BackendFailure) {
        let (sender, receiver) = oneshot::channel();
        self.is_late = true;
        let _ = std::mem::replace(&mut self.sender, sender).send(Outcome::Late(failure, receiver));
    }

    pub fn finish(self, outcome: Outcome) {
        // A cost that is settled when its stream ends has no caller to report that it was lost.
        let is_amendment = self.is_amendment();
        if let (Err(Outcome::Failed(failure)), true) = (self.sender.send(outcome), is_amendment) {
            failure.log(&self.policy.plan.namespace);
        }
    }
}

impl Outcome {
    pub async fn of(receiver: &mut Receiver<Self>) -> Self {
        receiver.await.unwrap_or_else(|_| Self::Failed(BackendFailure::lost()))
    }

    pub fn into_result(self) -> Result<ScriptAnswer, BackendFailure> {
        match self {
            Self::Answered(answer) => Ok(answer),
            Self::Unsent(failure) | Self::Late(failure, _) | Self::Failed(failure) => Err(failure),
        }
    }
}
