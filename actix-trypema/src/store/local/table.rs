//! One namespace's clients.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{
    memory::{Memory, weigh},
    stripe::{Row, Stripe},
};
use crate::{clock::Clock, key::Namespace, record::Terms, sync::Stripes, throttle::Throttle};

const DEFAULT_MAX_CLIENTS: usize = 1_000_000;
/// Each stripe of a full table has at least this many clients to choose from.
const CLIENTS_A_STRIPE: usize = 256;

pub(super) struct Table {
    /// Those of its first operation.
    pub terms: Terms,
    pub stripes: Stripes<Stripe>,
    max_clients: usize,
    len: AtomicUsize,
    pub memory: Memory,
    /// In seconds.
    pub longest_window: AtomicU32,
    /// On the system's clock.
    pub last_sweep: AtomicU64,
    eviction_log: Throttle,
}

impl Table {
    pub fn new(terms: Terms, max_clients: Option<usize>) -> Self {
        let max_clients = max_clients.unwrap_or(DEFAULT_MAX_CLIENTS);
        #[cfg(feature = "metrics")]
        metrics::describe_gauge!(TRACKED, "Clients that are counted in this process.");
        Self {
            terms,
            stripes: Stripes::new(max_clients / CLIENTS_A_STRIPE),
            max_clients,
            len: AtomicUsize::new(0),
            memory: Memory::default(),
            longest_window: AtomicU32::new(0),
            last_sweep: Clock::system().now().into(),
            eviction_log: Throttle::new(),
        }
    }

    pub fn namespace(&self) -> Namespace {
        self.terms.namespace
    }

    pub fn is_overfull(&self) -> bool {
        self.len.load(Relaxed) > self.max_clients
    }

    /// Any one.
    pub fn random_stripe(&self) -> &Mutex<Stripe> {
        self.stripes.at(rand::random::<u64>())
    }

    /// Counts the row with what it now holds, here and in the backend's `memory`.
    pub fn reweigh(&self, row: &mut Row, memory: &Memory) {
        let weight = if row.record.is_empty() { 0 } else { weigh(&row.record) };
        let windows = row.record.iter().map(|series| series.window);
        if let Some(longer) = windows.max().filter(|&it| it > self.longest_window.load(Relaxed)) {
            self.longest_window.fetch_max(longer, Relaxed);
        }
        match (row.weight, weight) {
            (0, 1..) => self.show_len(self.len.fetch_add(1, Relaxed) + 1),
            (1.., 0) => self.show_len(self.len.fetch_sub(1, Relaxed) - 1),
            _ => {}
        }
        self.memory.replace(row.weight, weight);
        memory.replace(row.weight, weight);
        row.weight = weight;
    }

    #[cfg_attr(
        not(feature = "metrics"),
        expect(unused_variables, clippy::unused_self, reason = "a gauge")
    )]
    fn show_len(&self, len: usize) {
        #[cfg(feature = "metrics")]
        metrics::gauge!(TRACKED, "namespace" => self.namespace().name().clone())
            .set(u32::try_from(len).unwrap_or(u32::MAX));
    }

    /// For a client that had something to lose.
    pub fn report_eviction(&self) {
        let namespace = self.namespace().name();
        #[cfg(feature = "metrics")]
        metrics::counter!(
            "ratelimit_overflow_total",
            "namespace" => namespace.clone(),
            "strategy" => self.terms.strategy.as_str(),
        )
        .increment(1);
        if self.eviction_log.allows_every(Duration::from_secs(60)) {
            tracing::warn!(
                namespace = &**namespace,
                "the backend has no room for more of the namespace's clients, so the latest with least to \
                 lose are forgotten; if this is not a flood of keys, raise `max_clients`"
            );
        }
    }
}

#[cfg(feature = "metrics")]
const TRACKED: &str = "ratelimit_tracked_clients";
