//! The entry point for code: one client of one namespace.

use std::{fmt, sync::Arc, time::Duration};

use trypema::WindowSize;

use super::limiter::HttpLimiter;
use crate::{
    error::ClientError,
    key::{KeyText, StoredKey},
    limiter::Usage,
};

/// One client of one namespace, from [`Registry::client`](crate::Registry::client) or
/// [`TrypemaLimiter::client`](crate::TrypemaLimiter::client).
///
/// On Redis, changes are stored there, and reach every instance within two seconds. Every method
/// fails with [`ClientError::Backend`] if Redis fails or takes more than two seconds.
#[derive(Clone)]
pub struct Client {
    /// Each limiter with the namespace, and the client's key under it.
    limiters: Vec<(Arc<HttpLimiter>, StoredKey)>,
}

impl Client {
    pub(crate) fn new<'a>(
        limiters: impl IntoIterator<Item = &'a Arc<HttpLimiter>>,
        key: &str,
    ) -> Result<Self, ClientError> {
        let with_key = |limiter: &Arc<HttpLimiter>| {
            let key = limiter.policy.parse_key(key).ok_or(ClientError::InvalidKey)?;
            Ok((Arc::clone(limiter), StoredKey::of(&key)))
        };
        Ok(Self {
            limiters: limiters.into_iter().map(with_key).collect::<Result<_, ClientError>>()?,
        })
    }

    /// Reads the client's usage in every window. It spends nothing.
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn usage(&self) -> Result<Usage, ClientError> {
        let mut usage = Usage { windows: Vec::new(), blocked_for: None };
        for (http, key) in &self.limiters {
            let Usage { windows, blocked_for } = http.limiter.usage(*key).await?;
            usage.windows.extend(windows);
            usage.blocked_for = usage.blocked_for.max(blocked_for);
        }
        // Handlers that share the budget each report it.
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
        for (http, key) in &self.limiters {
            http.limiter.reset(*key).await?;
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
        let (seconds, mut is_known) = (window.as_seconds(), false);
        for (http, key) in &self.limiters {
            is_known |= http.limiter.set_override(*key, seconds, limit).await?;
        }
        is_known.then_some(()).ok_or(ClientError::UnknownWindow(Duration::from_secs(seconds)))
    }

    /// Takes the client's own limits away, in every window.
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn clear_limit(&self) -> Result<(), ClientError> {
        for (http, key) in &self.limiters {
            http.limiter.clear_overrides(*key).await?;
        }
        Ok(())
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (http, key) = &self.limiters[0];
        let text = KeyText::stem(&http.policy.plan.namespace).with(key);
        f.debug_tuple("Client").field(&text.as_str()).finish()
    }
}
