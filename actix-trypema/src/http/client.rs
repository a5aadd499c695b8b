//! The entry point for code: one client of one namespace.

use std::{fmt, sync::Arc, time::Duration};

use trypema::WindowSize;

use super::{
    limiter::HttpLimiter,
    spending::{Admitted, Refused},
};
use crate::{
    clock::nanos,
    error::ClientError,
    key::StoredKey,
    limit::{MAX_COUNT, RuleKind},
    limiter::{Usage, decide},
    store::{Action, Spend, Standing},
};

/// One client of one namespace, from [`Registry::client`](crate::Registry::client) or
/// [`TrypemaLimiter::client`](crate::TrypemaLimiter::client).
///
/// It spends from the budget that requests use, and manages it. Its futures are `Send`, and need no
/// particular runtime. On Redis, a change reaches every instance within two seconds, and fails with
/// [`ClientError::Backend`] if Redis fails or takes longer than that.
///
/// ```
/// use actix_trypema::{Registry, rate_limit};
///
/// #[rate_limit(namespace = "mail", per_minute = 2, key = header("x-user"))]
/// async fn send_mail() -> &'static str {
///     "Sent"
/// }
///
/// #[actix_web::main]
/// async fn main() -> Result<(), Box<dyn std::error::Error>> {
///     let client = Registry::default().client("mail", "alice")?;
///     assert_eq!(client.spend(2).await?.remaining(), Some(0));
///     assert!(client.spend(1).await.is_err());
///     client.reset().await?;
///     assert_eq!(client.usage().await?.windows[0].used, 0);
///     Ok(())
/// }
/// ```
#[derive(Clone)]
pub struct Client {
    /// Each limiter with the namespace, and the client's key under it.
    limiters: Vec<(Arc<HttpLimiter>, StoredKey)>,
    /// Whether its requests are let through uncounted.
    is_exempt: bool,
}

impl Client {
    /// There must be at least one limiter.
    pub(crate) fn new<'a>(
        limiters: impl IntoIterator<Item = &'a Arc<HttpLimiter>>,
        key: &str,
    ) -> Result<Self, ClientError> {
        let mut client = Self { limiters: Vec::new(), is_exempt: false };
        for limiter in limiters {
            let key = limiter.policy.parse_key(key).ok_or(ClientError::InvalidKey)?;
            client.is_exempt |=
                limiter.policy.is_disabled || limiter.policy.allowed.has_client(&key);
            client.limiters.push((Arc::clone(limiter), StoredKey::of(&key)));
        }
        // One in shadow mode would let `spend` past a limit that another enforces.
        client.limiters.sort_by_key(|(limiter, _)| limiter.policy.permissive);
        Ok(client)
    }

    /// Spends `cost` if all of it fits, as a request would: the timeout, the failure policy, blocks,
    /// overrides and metrics all apply. A window whose limit comes from `arg(..)` or `rate_fn` is
    /// counted, and limited only by the client's own limit. It takes no slot of `concurrent`.
    ///
    /// # Errors
    ///
    /// If a limit refuses it, or the backend fails and the failure policy does.
    pub async fn spend(&self, cost: u64) -> Result<Admitted, Refused> {
        let (http, key) = &self.limiters[0];
        if cost == 0 || self.is_exempt {
            http.limiter.note_bypass();
            return Ok(Admitted::with(None));
        }
        if let standing @ Some(_) = http.limiter.spend_leased(key, cost, &[]) {
            return Ok(Admitted::with(standing));
        }
        Box::pin(Self::decide(http, *key, cost)).await
    }

    async fn decide(
        http: &Arc<HttpLimiter>,
        key: StoredKey,
        cost: u64,
    ) -> Result<Admitted, Refused> {
        let mut operation = http.limiter.operation(key, Action::Spend(Spend::new(cost)), &[]);
        if let Some(slots) =
            operation.decision.quotas.last_mut().filter(|it| !it.rule.kind.is_window())
        {
            slots.rule.limit = None;
        }
        if let Some(deciding) =
            decide([&http.limiter].into_iter(), std::slice::from_mut(&mut operation))
        {
            operation = deciding.await.swap_remove(0);
        }
        if operation.stops_request() {
            return Err(Refused::new(http, operation));
        }
        let is_decided = operation.decision.failure().is_none();
        Ok(Admitted::with(Standing::of(&operation.decision.quotas).filter(|_| is_decided)))
    }

    /// As [`spend`](Self::spend), but sleeps until `cost` fits. If it is cancelled, it has spent
    /// nothing.
    ///
    /// # Errors
    ///
    /// At once, if `cost` is above a limit, or the backend fails and the failure policy refuses.
    pub async fn wait(&self, cost: u64) -> Result<Admitted, Refused> {
        let clock = self.limiters[0].0.limiter.clock();
        loop {
            let asked = clock.now();
            match self.spend(cost).await {
                Err(refused) => {
                    clock.sleep_until(asked + nanos(refused.pause().ok_or(refused)?)).await;
                }
                admitted => return admitted,
            }
        }
    }

    /// Reads the client's usage in every window. It spends nothing.
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn usage(&self) -> Result<Usage, ClientError> {
        let mut usage = Usage::default();
        for (http, key) in &self.limiters {
            usage.add(&http.limiter.manage(*key, Action::Read).await?);
        }
        Ok(usage)
    }

    /// Forgets the client's usage in any window that it has used, and ends a block. A limit of its own
    /// stays.
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn reset(&self) -> Result<(), ClientError> {
        self.manage(Action::Reset).await
    }

    /// Gives the client its own limit over one of the namespace's windows, in place of the written
    /// or computed one. Its usage is kept. A calendar month is named as 30 days. A limit of 0
    /// refuses every request, even after the namespace's windows have changed.
    ///
    /// # Errors
    ///
    /// If the namespace has no such window, or the backend fails.
    pub async fn set_limit(&self, window: WindowSize, limit: u64) -> Result<(), ClientError> {
        let seconds = RuleKind::sliding(window.as_seconds()).seconds();
        let has_window =
            |http: &HttpLimiter| http.limiter.rules().iter().any(|it| it.kind.seconds() == seconds);
        if !self.limiters.iter().any(|(http, _)| has_window(http)) {
            return Err(ClientError::UnknownWindow(Duration::from_secs(window.as_seconds())));
        }
        self.manage(Action::Override { seconds, limit: limit.min(MAX_COUNT) }).await
    }

    /// Takes the client's own limits away, those of windows that have since gone included.
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn clear_limit(&self) -> Result<(), ClientError> {
        self.manage(Action::ClearOverrides).await
    }

    async fn manage(&self, action: Action) -> Result<(), ClientError> {
        for (http, key) in &self.limiters {
            http.limiter.manage(*key, action).await?;
        }
        Ok(())
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (http, key) = &self.limiters[0];
        let text = http.limiter.terms.namespace.key_text(key);
        f.debug_tuple("Client").field(&text.as_str()).finish()
    }
}
