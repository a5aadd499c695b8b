//! Costs that a store has charged, and that can still change.

use std::{future::ready, pin::Pin, time::Instant};

use crate::error::BackendFailure;

/// The result of a call to a store. The call goes on even if this is dropped.
pub type Reply<T> = Pin<Box<dyn Future<Output = Result<T, BackendFailure>> + Send>>;

type Settle = Box<dyn FnOnce(u64) -> Reply<()> + Send + Sync>;

/// A charge whose final cost is not known yet. Dropping it settles it too, so that a panic or a
/// cancelled request leaves nothing pending.
pub struct Reservation {
    /// What it comes to, unless this is changed first.
    pub cost: u64,
    settle: Option<Settle>,
}

impl Reservation {
    pub fn new(cost: u64, settle: impl FnOnce(u64) -> Reply<()> + Send + Sync + 'static) -> Self {
        Self { cost, settle: Some(Box::new(settle)) }
    }

    /// One whose settling leaves nothing to wait for.
    pub fn immediate(cost: u64, settle: impl FnOnce(u64) + Send + Sync + 'static) -> Self {
        Self::new(cost, |cost| {
            settle(cost);
            Box::pin(ready(Ok(())))
        })
    }

    pub fn settle(mut self, cost: u64) -> Reply<()> {
        match self.settle.take() {
            Some(settle) => settle(cost),
            None => Box::pin(ready(Ok(()))),
        }
    }

    /// One reservation that settles both, at the first one's cost.
    pub fn both(first: Option<Box<Self>>, second: Option<Box<Self>>) -> Option<Box<Self>> {
        match (first, second) {
            (Some(first), Some(second)) => Some(Box::new(Self::new(first.cost, |cost| {
                drop(second.settle(cost));
                first.settle(cost)
            }))),
            (first, second) => first.or(second),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(settle) = self.settle.take() {
            drop(settle(self.cost));
        }
    }
}

/// An amount charged in advance, to be spent without asking the store.
pub struct Lease {
    pub amount: u64,
    /// Until then, what is spent leaves its window no earlier than the store allows.
    pub expires: Instant,
    /// Its cost is what has been spent.
    pub reservation: Reservation,
}
