//! Managing one client: its usage, a reset, and a limit of its own.

use std::{fmt, sync::Arc, time::Duration};

use trypema::WindowSize;

use crate::{BackendFailure, backend::Charge, pipeline::Limiter};

/// One client of one namespace, from [`Registry::client`](crate::Registry::client) or
/// [`TrypemaLimiter::client`](crate::TrypemaLimiter::client).
///
/// On Redis, changes are stored there, and reach every instance within two seconds. Every method
/// fails with [`ClientError::Backend`] if Redis fails or takes more than two seconds.
pub struct Client {
    accounts: Vec<(Arc<Limiter>, Charge)>,
}

/// A client's standing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// One entry a window, shortest first.
    pub windows: Vec<WindowUsage>,
    /// What is left of a `block_for`.
    pub blocked_for: Option<Duration>,
}

/// A client's standing in one window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WindowUsage {
    /// The window.
    pub window: Duration,
    /// The cost admitted in it.
    pub used: u64,
    /// The limit in force, or `None` where each request brings its own.
    pub limit: Option<u64>,
    /// Whether that limit is the client's own.
    pub overridden: bool,
}

/// Why a client could not be read or changed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ClientError {
    /// No attribute has the namespace.
    #[error("no #[rate_limit] has the namespace {0:?}; `Registry::policies` lists them")]
    UnknownNamespace(String),
    /// No request could have the key.
    #[error("no request could have this key; write it as the namespace's extractor would")]
    InvalidKey,
    /// The namespace has no limit over the window.
    #[error("the namespace has no window of {}; name one of its own", humantime::format_duration(*.0))]
    UnknownWindow(Duration),
    /// An attribute with the namespace is faulty.
    #[error("{0}")]
    Misconfigured(String),
    /// The backend failed.
    #[error(transparent)]
    Backend(#[from] BackendFailure),
}

impl Client {
    pub(crate) fn new<'a>(
        limiters: impl IntoIterator<Item = &'a Arc<Limiter>>,
        key: &str,
    ) -> Result<Self, ClientError> {
        let account = |limiter: &Arc<Limiter>| {
            let mut charge = limiter.blank;
            charge.key.append(&limiter.policy.parse_key(key).ok_or(ClientError::InvalidKey)?);
            Ok((Arc::clone(limiter), charge))
        };
        let accounts = limiters.into_iter().map(account).collect::<Result<_, ClientError>>()?;
        Ok(Self { accounts })
    }

    /// Reads the client's usage in every window. It spends nothing.
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn usage(&self) -> Result<Usage, ClientError> {
        let mut usage = Usage { windows: Vec::new(), blocked_for: None };
        for (limiter, charge) in &self.accounts {
            let (charge, blocked_for) = limiter.counter.inspect(*charge).await?;
            usage.blocked_for = usage.blocked_for.max(blocked_for);
            for (quota, rate) in charge.quotas().iter().zip(&limiter.policy.rates) {
                let own = limiter.counter.overrides().get(charge.key.as_str(), rate.window);
                usage.windows.push(WindowUsage {
                    window: Duration::from_secs(rate.window),
                    used: quota.used,
                    limit: own.or(rate.limit),
                    overridden: own.is_some(),
                });
            }
        }
        // Handlers that share the budget each report it; the last has seen every earlier sync.
        usage.windows.reverse();
        usage.windows.sort_by_key(|usage| usage.window);
        usage.windows.dedup_by_key(|usage| usage.window);
        Ok(usage)
    }

    /// Forgets the client's usage, and ends a block. A limit of its own stays.
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn reset(&self) -> Result<(), ClientError> {
        for (limiter, charge) in &self.accounts {
            for counter in limiter.fallback.iter().chain([&limiter.counter]) {
                counter.reset(*charge).await?;
            }
        }
        Ok(())
    }

    /// Gives the client its own limit over one of the namespace's windows, in place of the written
    /// or computed one. Its usage is kept. A limit of 0 refuses every request.
    ///
    /// # Errors
    ///
    /// If the namespace has no such window, or the backend fails.
    pub async fn set_limit(&self, window: WindowSize, limit: u64) -> Result<(), ClientError> {
        let window = window.as_seconds();
        if self.write_limits(|candidate| candidate == window, Some(limit)).await? {
            Ok(())
        } else {
            Err(ClientError::UnknownWindow(Duration::from_secs(window)))
        }
    }

    /// Takes the client's own limits away, in every window.
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn clear_limit(&self) -> Result<(), ClientError> {
        self.write_limits(|_| true, None).await.map(drop)
    }

    /// Returns whether any window was picked.
    async fn write_limits(
        &self,
        picks: impl Fn(u64) -> bool,
        limit: Option<u64>,
    ) -> Result<bool, ClientError> {
        let mut picked = false;
        for (limiter, charge) in &self.accounts {
            for quota in charge.quotas().iter().filter(|quota| picks(quota.window)) {
                limiter.counter.set_override(charge.key.as_str(), quota.window, limit).await?;
                picked = true;
            }
        }
        Ok(picked)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.accounts.first().map(|(_, charge)| charge.key.as_str());
        f.debug_tuple("Client").field(&key.unwrap_or_default()).finish()
    }
}
