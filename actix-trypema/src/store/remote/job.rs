//! One piece of work on its way to a store, and what becomes of it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use smallvec::SmallVec;
use tokio::sync::oneshot::{self, Receiver, Sender};

use super::{
    loss,
    order::{Order, Reply},
};
use crate::{error::BackendFailure, key::Namespace};

/// No request waits for a command, so it gets more time than a decision.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Job {
    /// The store applies them as one step. There is at least one.
    pub orders: Arc<[Order]>,
    pub class: Class,
    pub timeout: Duration,
    pub queued: Instant,
    /// Whether its caller has been told of a timeout.
    pub is_late: bool,
    /// How often it has been sent on to another server, and whether its key is being moved there.
    pub redirects: u8,
    pub is_moving: bool,
    sender: Sender<Delivery>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// A request waits for it, so the breaker may turn it away.
    Decision,
    /// It is of a request that is over, so it waits for the store however long that takes, and is sent
    /// again for as long as the store is known not to have saved it.
    Amendment,
    /// It keeps its order among amendments, but is dropped if it times out.
    Upkeep,
    /// No request waits for it.
    Command,
}

pub enum Delivery {
    /// With a reply for each order.
    Answered(SmallVec<[Reply; 1]>),
    /// It timed out in our queue, so the store never saw it.
    Unsent(BackendFailure),
    /// It timed out, and may still be answered.
    Late(BackendFailure, Receipt),
    /// It is known not to have been saved.
    Failed(BackendFailure),
    /// The store may have run it, so it is never sent again.
    Unknown(BackendFailure),
    /// It did not run, because its keys are not all on one shard.
    SpansShards,
}

/// Where a job's [`Delivery`] arrives. The job goes on even if this is dropped.
pub struct Receipt(Receiver<Delivery>);

impl Job {
    pub fn new(orders: Arc<[Order]>, class: Class) -> (Self, Receipt) {
        // A request waits for the most patient of its limiters anyway.
        let patience = orders.iter().map(|order| order.terms.timeout).max();
        let is_of_a_request = matches!(class, Class::Decision | Class::Amendment);
        let (sender, receiver) = oneshot::channel();
        let job = Self {
            orders,
            class,
            timeout: patience.filter(|_| is_of_a_request).unwrap_or(COMMAND_TIMEOUT),
            queued: Instant::now(),
            is_late: false,
            redirects: 0,
            is_moving: false,
            sender,
        };
        (job, Receipt(receiver))
    }

    /// Whose turn in the queue it takes.
    pub fn namespace(&self) -> Namespace {
        self.orders[0].terms.namespace
    }

    pub fn is_decision(&self) -> bool {
        self.class == Class::Decision
    }

    pub fn is_amendment(&self) -> bool {
        self.class == Class::Amendment
    }

    /// Time in our own queue does not count while the store is answering others.
    pub fn overdue(&self, last_answer: Instant, now: Instant) -> Option<BackendFailure> {
        let is_overdue = !self.is_late && now >= self.queued.max(last_answer) + self.timeout;
        is_overdue.then_some(BackendFailure::Timeout(self.timeout))
    }

    /// Tells the caller to stop waiting, and where the answer will be.
    pub fn report_late(&mut self, failure: BackendFailure) {
        let (sender, receiver) = oneshot::channel();
        self.is_late = true;
        let late = Delivery::Late(failure, Receipt(receiver));
        let _ = std::mem::replace(&mut self.sender, sender).send(late);
    }

    /// Whether a bill would be wrong if the store took it and then lost it.
    pub fn is_billed(&self) -> bool {
        self.is_amendment() || self.orders.iter().any(Order::is_billed)
    }

    pub fn report_loss(&self, cause: &str) {
        self.orders.iter().for_each(|order| loss::report(order, cause));
    }

    pub fn finish(self, delivery: Delivery) {
        if matches!(delivery, Delivery::Unknown(_)) {
            self.report_loss("its call got no answer");
        }
        let _ = self.sender.send(delivery);
    }
}

impl Delivery {
    /// Whether the job has changed a count.
    pub fn is_saved(&self, job: &Job) -> bool {
        let Self::Answered(replies) = self else { return false };
        let is_admitted = replies.iter().any(|reply| reply.outcome.is_admitted());
        (is_admitted || job.is_amendment()) && self.refusal().is_none()
    }

    /// Why the job was not saved, if it is known not to have been.
    pub fn refusal(&self) -> Option<&BackendFailure> {
        match self {
            Self::Answered(replies) => replies.iter().find_map(|reply| reply.write_error.as_ref()),
            Self::Unsent(failure) | Self::Failed(failure) => Some(failure),
            _ => None,
        }
    }

    /// Whether the job is known to have been saved.
    pub fn into_result(self) -> Result<(), BackendFailure> {
        match self {
            Self::Answered(replies) => {
                replies.into_iter().find_map(|it| it.write_error).map_or(Ok(()), Err)
            }
            Self::Unsent(failure)
            | Self::Late(failure, _)
            | Self::Failed(failure)
            | Self::Unknown(failure) => Err(failure),
            Self::SpansShards => Ok(()),
        }
    }
}

impl Receipt {
    pub async fn delivery(&mut self) -> Delivery {
        (&mut self.0).await.unwrap_or_else(|_| Delivery::Unknown(BackendFailure::lost()))
    }

    /// Waits past any timeout. There are no replies if the job did not run, and `None` if that is unknown.
    pub async fn replies(mut self) -> Option<SmallVec<[Reply; 1]>> {
        loop {
            match self.delivery().await {
                Delivery::Late(_, next) => self = next,
                Delivery::Answered(replies) => return Some(replies),
                Delivery::Unsent(_) | Delivery::Failed(_) | Delivery::SpansShards => {
                    return Some(SmallVec::new());
                }
                Delivery::Unknown(_) => return None,
            }
        }
    }
}
