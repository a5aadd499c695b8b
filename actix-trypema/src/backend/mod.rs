//! Where counts live. Only this module calls Trypema's providers.

mod block;
mod builder;
mod charge;
mod local;
mod memo;
mod overrides;
#[cfg(feature = "redis")]
mod redis;
mod settings;
mod stripes;

use std::{pin::Pin, sync::Arc, time::Duration};

use trypema::WindowSize;

#[cfg(feature = "redis")]
pub use self::redis::{Hybrid, Redis};
pub use self::{builder::BackendBuilder, local::Local};
pub(crate) use self::{
    charge::{Charge, MAX_WINDOWS, Quota, Refusal, Verdict, limit_of},
    overrides::Overrides,
};
use crate::{BackendFailure, ConfigError, Strategy};

/// A place to count: [`Local`] and, with the feature `redis`, `Redis` and `Hybrid`. Clones share
/// their counts. The trait is sealed.
pub trait Backend: Store + builder::Buildable + Clone + 'static {}

/// What a limiter asks of a backend, once, when it is built.
pub trait Store: Send + Sync {
    fn window(&self) -> WindowSize;

    fn open(&self, plan: &Plan) -> Result<Box<dyn Counter>, ConfigError>;

    /// The counts behind `on_error = fallback`.
    fn fallback(&self) -> Result<Local, ConfigError>;
}

/// How one limiter counts.
#[derive(Clone)]
pub struct Plan {
    pub namespace: Arc<str>,
    /// Its windows, as each of its charges has them, with the limits that are fixed.
    pub quotas: Vec<Quota>,
    pub strategy: Strategy,
    pub block_for: Option<Duration>,
    pub gives_back: bool,
    pub timeout: Duration,
}

/// A backend, opened for one [`Plan`].
pub trait Counter: Send + Sync {
    fn overrides(&self) -> &Overrides;

    /// Spends the charge in every window or, on a refusal, in none that can give it back. The cost
    /// is at least 1 and within every limit.
    fn decide(&self, charge: &mut Charge) -> Answer;

    /// Undoes a charge that was admitted `age` ago.
    fn give_back(&self, charge: &Charge, age: Duration) -> Reply<()>;

    /// Hears of a request that a failure policy admitted without a verdict.
    fn admitted_anyway(&self, _charge: &Charge) {}

    /// `None` for a backend that has no breaker.
    fn breaker_is_open(&self) -> Option<bool> {
        None
    }

    /// Fills in the usage, and tells what is left of a block.
    fn inspect(&self, charge: Charge) -> Reply<(Charge, Option<Duration>)>;

    fn reset(&self, charge: Charge) -> Reply<()>;

    fn set_override(&self, key: &str, window: u64, limit: Option<u64>) -> Reply<()>;
}

/// A verdict, or the promise of one. The work goes on even if the promise is dropped.
pub enum Answer {
    Now(Verdict),
    Failed(BackendFailure),
    Later(Reply<(Charge, Verdict)>),
}

pub type Reply<T> = Pin<Box<dyn Future<Output = Result<T, BackendFailure>> + Send>>;
