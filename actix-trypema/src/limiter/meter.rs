//! One limiter's metrics. No label holds a client's key.

use std::{sync::Arc, time::Instant};

use metrics::{Key, Label, Level, Metadata, with_recorder};

use crate::store::{Counter, Plan};

static METADATA: Metadata<'static> = Metadata::new("actix_trypema", Level::INFO, None);

/// It keeps keys and not handles: a handle stays dead if the recorder was installed after it was
/// made, or has dropped it as idle.
pub(super) struct Meter {
    admitted: Key,
    rejected: Key,
    bypassed: Key,
    errors: Key,
    latency: Key,
    breaker: Key,
}

#[derive(Clone, Copy)]
pub(super) struct Stopwatch(Instant);

impl Stopwatch {
    pub fn start() -> Self {
        Self(Instant::now())
    }
}

impl Meter {
    pub fn new(plan: &Plan, is_shadow: bool) -> Self {
        let labels = vec![
            Label::new("namespace", Arc::clone(&plan.namespace)),
            Label::new("strategy", plan.strategy.as_str()),
        ];
        let key = |name: &'static str| Key::from_parts(name, labels.clone());
        let shadow = Label::new("shadow", is_shadow.to_string());
        Self {
            admitted: key("ratelimit_admitted_total"),
            rejected: key("ratelimit_rejected_total").with_extra_labels(vec![shadow]),
            bypassed: key("ratelimit_bypassed_total"),
            errors: key("ratelimit_backend_errors_total"),
            latency: key("ratelimit_backend_latency_seconds"),
            breaker: key("ratelimit_breaker_open"),
        }
    }

    pub fn decided(&self, is_admitted: bool) {
        increment(if is_admitted { &self.admitted } else { &self.rejected });
    }

    pub fn bypassed(&self) {
        increment(&self.bypassed);
    }

    pub fn answered(&self, stopwatch: Stopwatch, counter: &dyn Counter) {
        let elapsed = stopwatch.0.elapsed();
        with_recorder(|recorder| recorder.register_histogram(&self.latency, &METADATA))
            .record(elapsed);
        self.show_breaker(counter);
    }

    pub fn failed(&self, counter: &dyn Counter) {
        increment(&self.errors);
        self.show_breaker(counter);
    }

    fn show_breaker(&self, counter: &dyn Counter) {
        if let Some(is_open) = counter.breaker_is_open() {
            let gauge = with_recorder(|recorder| recorder.register_gauge(&self.breaker, &METADATA));
            gauge.set(u8::from(is_open));
        }
    }
}

fn increment(key: &Key) {
    with_recorder(|recorder| recorder.register_counter(key, &METADATA)).increment(1);
}
