//! What a primary has lately confirmed. Its replica may lack that when it takes over.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::store::remote::{Order, loss};

/// It covers the time between two answers of a Sentinel, and a replica's usual lag.
const IN_DOUBT: Duration = Duration::from_millis(150);
const MAX_JOBS: usize = 100_000;

#[derive(Default)]
pub(super) struct Recent(VecDeque<(Instant, Arc<[Order]>)>);

impl Recent {
    pub fn note(&mut self, orders: &Arc<[Order]>) {
        if self.0.len() == MAX_JOBS {
            self.0.pop_front();
        }
        self.0.push_back((Instant::now(), Arc::clone(orders)));
    }

    /// For a server that was still the primary, and running, at that time.
    pub fn confirm(&mut self, time: Instant) {
        let safe = self.0.partition_point(|(saved, _)| *saved + IN_DOUBT < time);
        self.0.drain(..safe);
    }

    pub fn report(&mut self) {
        for (_, orders) in self.0.drain(..) {
            for order in &*orders {
                loss::report(order, "the primary that took it has been replaced");
            }
        }
    }
}
