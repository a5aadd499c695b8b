//! One limiter's metrics. No label holds a client's key.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use metrics::{
    Gauge, Key, Label, Level, Metadata, Unit, describe_counter, describe_gauge, describe_histogram,
    with_recorder,
};

use super::reason::Reason;
use crate::store::{Store, Terms};

const LATENCY: &str = "ratelimit_backend_latency_seconds";
const BREAKER: &str = "ratelimit_breaker_open";
const WAITERS: &str = "ratelimit_waiters";
static METADATA: Metadata<'static> = Metadata::new("actix_trypema", Level::INFO, None);

/// It keeps keys and not handles: a handle stays dead if the recorder was installed after it was
/// made, or has dropped it as idle.
pub(super) struct Meter {
    admitted: Key,
    /// In the order of [`Reason::ALL`].
    rejected: [Key; 6],
    waiters: Key,
    bypassed: Key,
    evicted: Key,
    errors: Key,
    latency: Key,
    breaker: Key,
    /// Each timeout has a breaker of its own.
    timeout: Duration,
}

#[derive(Clone, Copy)]
pub(super) struct Stopwatch(Instant);

pub(super) struct Waiter(Gauge);

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}

impl Stopwatch {
    pub fn start() -> Self {
        Self(Instant::now())
    }
}

impl Meter {
    /// Describes the metrics and starts them at zero, so that an alert sees their first step.
    pub fn new(terms: &Terms, store: &dyn Store) -> Self {
        let labels = vec![
            Label::new("namespace", Arc::clone(terms.namespace.name())),
            Label::new("strategy", terms.strategy.as_str()),
        ];
        let key = |name: &'static str| Key::from_parts(name, labels.clone());
        let count = |name: &'static str, description: &'static str, more: &[Label]| {
            describe_counter!(name, description);
            let key = key(name).with_extra_labels(more.to_vec());
            with_recorder(|recorder| recorder.register_counter(&key, &METADATA)).increment(0);
            key
        };
        let rejected = |reason: Reason| {
            let is_shadow = terms.is_shadow && reason != Reason::Ban;
            let more = [("shadow", is_shadow.to_string()), ("reason", reason.as_str().into())];
            let more = more.map(|(name, value)| Label::new(name, value));
            count("ratelimit_rejected_total", "Stopped, for the reason in the label.", &more)
        };
        let meter = Self {
            admitted: count(
                "ratelimit_admitted_total",
                "Admitted by a limit or a failure policy.",
                &[],
            ),
            rejected: Reason::ALL.map(rejected),
            waiters: key(WAITERS),
            bypassed: count("ratelimit_bypassed_total", "Let through uncounted.", &[]),
            evicted: count(
                "ratelimit_overflow_total",
                "Made room past max_clients by forgetting another client.",
                &[],
            ),
            errors: count("ratelimit_backend_errors_total", "Failures of the backend.", &[]),
            latency: key(LATENCY),
            breaker: key(BREAKER),
            timeout: terms.timeout,
        };
        describe_histogram!(LATENCY, Unit::Seconds, "How long the backend took to answer.");
        describe_gauge!(BREAKER, "1 if the breaker was open at the latest request.");
        drop(with_recorder(|recorder| recorder.register_histogram(&meter.latency, &METADATA)));
        describe_gauge!(WAITERS, "Requests and callers that wait their turn.");
        drop(meter.waiter());
        meter.show_breaker(store);
        meter
    }

    pub fn evicted(&self) {
        increment(&self.evicted);
    }

    pub fn admitted(&self) {
        increment(&self.admitted);
    }

    pub fn rejected(&self, reason: Reason) {
        increment(&self.rejected[reason as usize]);
    }

    /// Counts a waiter until the result is dropped.
    pub fn waiter(&self) -> Waiter {
        let gauge = with_recorder(|recorder| recorder.register_gauge(&self.waiters, &METADATA));
        gauge.increment(1);
        Waiter(gauge)
    }

    pub fn bypassed(&self) {
        increment(&self.bypassed);
    }

    pub fn answered(&self, stopwatch: Stopwatch, store: &dyn Store) {
        let elapsed = stopwatch.0.elapsed();
        with_recorder(|recorder| recorder.register_histogram(&self.latency, &METADATA))
            .record(elapsed);
        self.show_breaker(store);
    }

    pub fn failed(&self, store: &dyn Store) {
        increment(&self.errors);
        self.show_breaker(store);
    }

    fn show_breaker(&self, store: &dyn Store) {
        if let Some(is_open) = store.breaker_is_open(self.timeout) {
            let gauge = with_recorder(|recorder| recorder.register_gauge(&self.breaker, &METADATA));
            gauge.set(u8::from(is_open));
        }
    }
}

fn increment(key: &Key) {
    with_recorder(|recorder| recorder.register_counter(key, &METADATA)).increment(1);
}
