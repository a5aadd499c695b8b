use std::{
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use crate::error::BackendFailure;

impl BackendFailure {
    /// At most once a second. The text of Redis's errors may hold a key, so it stays out.
    pub(crate) fn log(&self, namespace: &str) {
        static LOG: Throttle = Throttle::new();
        if LOG.allows() {
            tracing::warn!(
                namespace,
                kind = self.kind(),
                code = self.code(),
                cause = self.cause(),
                "the rate limit backend failed"
            );
        }
    }
}

/// Keeps a flood of requests from becoming a flood of log lines.
#[derive(Debug, Default)]
pub struct Throttle {
    next_ms: AtomicU64,
}

impl Throttle {
    pub const fn new() -> Self {
        Self { next_ms: AtomicU64::new(0) }
    }

    /// True at most once a second.
    pub fn allows(&self) -> bool {
        self.allows_every(Duration::from_secs(1))
    }

    pub fn allows_every(&self, pause: Duration) -> bool {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        let elapsed = START.elapsed();
        let now = elapsed.as_secs() * 1000 + u64::from(elapsed.subsec_millis());
        let claim = |next| (now >= next).then_some(now + pause.as_secs() * 1000 + 1);
        self.next_ms.fetch_update(Relaxed, Relaxed, claim).is_ok()
    }
}
