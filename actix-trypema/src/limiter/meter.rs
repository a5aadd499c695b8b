//! One limiter's metrics. No label holds a client's key.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwapOption;
use metrics::{
    Counter, Gauge, Histogram, Key, Label, Level, Metadata, Unit, describe_counter, describe_gauge,
    describe_histogram, with_recorder,
};

use super::reason::Reason;
use crate::{
    clock::{Clock, Nanos, SECOND},
    record::Terms,
    store::Store,
};

const LATENCY: &str = "ratelimit_backend_latency_seconds";
const BREAKER: &str = "ratelimit_breaker_open";
const REJECTED: &str = "ratelimit_rejected_total";
const WAITERS: &str = "ratelimit_waiters";
static METADATA: Metadata<'static> = Metadata::new("actix_trypema", Level::INFO, None);

/// A handle is dead once the recorder has dropped its metric as idle, so none is kept for longer.
const HANDLE_LIFETIME: Nanos = SECOND / 10;
/// Timing a request that is answered in process takes longer than answering it. So only this many are timed in
/// each lifetime of the handles.
const SAMPLES: u32 = 100;

pub(super) struct Meter {
    admitted: Key,
    /// In the order of [`Reason::ALL`]. Each is kept from its first use, as most are never used.
    rejected: [OnceLock<Box<Key>>; 6],
    is_shadow: bool,
    waiters: Key,
    bypassed: Key,
    errors: Key,
    latency: Key,
    breaker: Key,
    /// Each timeout has a breaker of its own.
    timeout: Duration,
    handles: ArcSwapOption<Handles>,
}

/// For the metrics that every admitted request changes. The others are looked up by their keys.
struct Handles {
    /// The address of the recorder that they are from.
    recorder: usize,
    expires: Nanos,
    admitted: Counter,
    latency: Histogram,
    samples: AtomicU32,
}

#[derive(Clone, Copy)]
pub(super) struct Stopwatch(Nanos);

pub(super) struct Waiter(Gauge);

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}

impl Stopwatch {
    pub fn start() -> Self {
        Self(Clock::system().now())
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
        let count = |name: &'static str, description: &'static str| {
            describe_counter!(name, description);
            let key = key(name);
            start_at_zero(&key);
            key
        };
        let meter = Self {
            admitted: count("ratelimit_admitted_total", "Admitted by a limit or a failure policy."),
            rejected: Default::default(),
            is_shadow: terms.is_shadow,
            waiters: key(WAITERS),
            bypassed: count("ratelimit_bypassed_total", "Let through uncounted."),
            errors: count("ratelimit_backend_errors_total", "Failures of the backend."),
            latency: key(LATENCY),
            breaker: key(BREAKER),
            timeout: terms.timeout,
            handles: ArcSwapOption::empty(),
        };
        count("ratelimit_overflow_total", "Clients that were forgotten to make room for others.");
        count("ratelimit_lost_updates_total", "Settlements and the like that a backend may lack.");
        describe_counter!(REJECTED, "Stopped, for the reason in the label.");
        for reason in Reason::ALL {
            start_at_zero(&meter.rejected_key(reason));
        }
        describe_histogram!(LATENCY, Unit::Seconds, "How long the backend took to answer.");
        describe_gauge!(BREAKER, "1 if the breaker was open at the latest request.");
        drop(with_recorder(|recorder| recorder.register_histogram(&meter.latency, &METADATA)));
        describe_gauge!(WAITERS, "Requests and callers that wait their turn.");
        drop(meter.waiter());
        meter.show_breaker(store);
        meter
    }

    pub fn admitted(&self, stopwatch: Stopwatch, has_waited: bool, store: &dyn Store) {
        self.with_handles(stopwatch, |handles| {
            handles.admitted.increment(1);
            self.time(handles, stopwatch, has_waited, store);
        });
    }

    pub fn admitted_by_policy(&self) {
        increment(&self.admitted);
    }

    pub fn rejected(&self, reason: Reason) {
        increment(self.rejected[reason as usize].get_or_init(|| self.rejected_key(reason).into()));
    }

    fn rejected_key(&self, reason: Reason) -> Key {
        let is_shadow = reason.is_waived(self.is_shadow);
        let more =
            [Label::new("shadow", is_shadow.to_string()), Label::new("reason", reason.as_str())];
        Key::from_parts(REJECTED, self.admitted.labels().cloned().chain(more).collect::<Vec<_>>())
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

    pub fn answered(&self, stopwatch: Stopwatch, has_waited: bool, store: &dyn Store) {
        self.with_handles(stopwatch, |handles| self.time(handles, stopwatch, has_waited, store));
    }

    fn time(
        &self,
        handles: &Handles,
        Stopwatch(start): Stopwatch,
        has_waited: bool,
        store: &dyn Store,
    ) {
        if has_waited
            || (handles.samples.load(Relaxed) < SAMPLES
                && handles.samples.fetch_add(1, Relaxed) < SAMPLES)
        {
            handles
                .latency
                .record(Duration::from_nanos(Stopwatch::start().0.saturating_sub(start)));
            self.show_breaker(store);
        }
    }

    pub fn failed(&self, store: &dyn Store) {
        increment(&self.errors);
        self.show_breaker(store);
    }

    fn with_handles(&self, Stopwatch(now): Stopwatch, action: impl FnOnce(&Handles)) {
        let recorder = with_recorder(|recorder| std::ptr::from_ref(recorder).addr());
        let kept = self.handles.load();
        match kept.as_deref().filter(|it| it.recorder == recorder && now < it.expires) {
            Some(handles) => action(handles),
            None => action(&self.renew_handles(recorder, now)),
        }
    }

    #[cold]
    fn renew_handles(&self, recorder: usize, now: Nanos) -> Arc<Handles> {
        let handles = Arc::new(Handles {
            recorder,
            expires: now + HANDLE_LIFETIME,
            admitted: with_recorder(|it| it.register_counter(&self.admitted, &METADATA)),
            latency: with_recorder(|it| it.register_histogram(&self.latency, &METADATA)),
            samples: AtomicU32::new(0),
        });
        self.handles.store(Some(Arc::clone(&handles)));
        handles
    }

    fn show_breaker(&self, store: &dyn Store) {
        if let Some(is_open) = store.breaker_is_open(self.timeout) {
            let gauge = with_recorder(|recorder| recorder.register_gauge(&self.breaker, &METADATA));
            gauge.set(u8::from(is_open));
        }
    }
}

fn start_at_zero(key: &Key) {
    with_recorder(|recorder| recorder.register_counter(key, &METADATA)).increment(0);
}

fn increment(key: &Key) {
    with_recorder(|recorder| recorder.register_counter(key, &METADATA)).increment(1);
}
