//! The entry point for code: one client of one namespace.

use std::{fmt, sync::Arc, time::Duration};

use trypema::WindowSize;

use crate::{
    clock::nanos,
    error::{ClientError, ConfigError, MAX_DURATION},
    key::{Key, StoredKey},
    limit::{Limit, MAX_COUNT, Rule, RuleKind},
    limiter::{Given, Usage},
    policy::{http_limiter::HttpLimiter, policy::Policy},
    record::{Action, Outcome},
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
    pub(super) limiters: Vec<(Arc<HttpLimiter>, StoredKey)>,
    /// Whether its requests are let through uncounted.
    pub(super) is_exempt: bool,
    /// For `on_charge`, and the list of refused clients.
    pub(super) plain_key: Option<Arc<str>>,
    pub(super) plan: Option<Arc<Limit>>,
    /// Why it cannot spend, if it cannot.
    pub(super) mistake: Option<Arc<str>>,
}

impl Client {
    /// There must be at least one limiter.
    pub(crate) fn new<'a>(
        limiters: impl IntoIterator<Item = &'a Arc<HttpLimiter>>,
        key: &str,
    ) -> Result<Self, ClientError> {
        let mut client = Self::with_keys(limiters, |policy| {
            policy.parse_client(key).map(|(key, stored)| (Some(key), stored))
        })?;
        let (http, stored) = &client.limiters[0];
        let is_needed = http.policy.request.shows_keys || http.limiter.terms.is_metered;
        if is_needed && stored.address().is_none() {
            let parsed = http.policy.parse_key(key).filter(|_| !http.policy.request.per_route);
            client.plain_key = Some(parsed.map_or(key.into(), |parsed| parsed.text().into()));
        }
        Ok(client)
    }

    /// As [`new`](Self::new), for a client whose plain key is not known.
    pub(crate) fn stored(
        limiters: &[Arc<HttpLimiter>],
        key: StoredKey,
    ) -> Result<Self, ClientError> {
        Self::with_keys(limiters, |_| Some((key.address(), key)))
    }

    fn with_keys<'a, 'k>(
        limiters: impl IntoIterator<Item = &'a Arc<HttpLimiter>>,
        keys: impl Fn(&Policy) -> Option<(Option<Key<'k>>, StoredKey)>,
    ) -> Result<Self, ClientError> {
        let mut client = Self {
            limiters: Vec::new(),
            is_exempt: false,
            plain_key: None,
            plan: None,
            mistake: None,
        };
        for limiter in limiters {
            let policy = &limiter.policy;
            let (key, stored) = keys(policy).ok_or(ClientError::InvalidKey)?;
            client.is_exempt |=
                policy.is_disabled || key.is_some_and(|it| policy.request.allowed.has_client(&it));
            client.limiters.push((Arc::clone(limiter), stored));
        }
        // One in shadow mode would let `spend` past a limit that another enforces.
        client.limiters.sort_by_key(|(limiter, _)| limiter.policy.budget.permissive);
        let policy = &client.limiters[0].0.policy;
        if policy.budget.has_plan
            || policy.budget.rules.iter().any(|rule| rule.is_given && rule.kind.is_window())
        {
            let fix = "the namespace's limit comes with each request, so code must name one; call \
                       `client.with_limit(limit)` before it spends";
            client.mistake = Some(fix.into());
        }
        Ok(client)
    }

    /// Its address, or else its stored key, which holds no secret.
    /// [`Registry::listed_client`](crate::Registry::listed_client) reads this back.
    #[must_use]
    pub fn key(&self) -> String {
        let (http, key) = &self.limiters[0];
        let stored = || http.limiter.terms.namespace.key_text(key).as_str().to_owned();
        key.address().map_or_else(stored, |address| address.to_string())
    }

    /// The same client under `limit`, in place of the namespace's windows, for spending and
    /// `usage`. A window that it shares with the limit of the client's requests has the same usage.
    #[must_use]
    pub fn with_limit(&self, limit: Limit) -> Self {
        let mistake = self.limiters[0].0.policy.budget.check_plan(&limit).err();
        Self {
            mistake: mistake.map(|it| it.to_string().into()),
            plan: Some(limit.into()),
            ..self.clone()
        }
    }

    /// Reads the client's usage in every window. It spends nothing.
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn usage(&self) -> Result<Usage, ClientError> {
        self.catch_up().await;
        let mut usage = Usage::default();
        for outcome in self.manage(Action::Read).await? {
            usage.add(&outcome);
        }
        Ok(usage)
    }

    /// Forgets the client's usage in any window that it has used, and ends a block. A limit of its own,
    /// its credit and last month's total stay.
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn reset(&self) -> Result<(), ClientError> {
        self.manage(Action::Reset).await.map(drop)
    }

    /// Refuses the client with 429 for that long, whatever its windows have left. It takes the place of
    /// an earlier call's block, and needs no `block_for`. [`reset`](Self::reset) ends it.
    ///
    /// # Errors
    ///
    /// If the length is not between 1 millisecond and 3650 days, or the backend fails.
    pub async fn block(&self, length: Duration) -> Result<(), ClientError> {
        ConfigError::check_duration("block", length).map_err(|_| ClientError::InvalidDuration)?;
        self.manage(Action::Block(nanos(length))).await?;
        Ok(self.limiters[0].0.limiter.announce_block(length).await?)
    }

    /// Gives the client its own limit over one of the namespace's windows, in place of the written
    /// or computed one. Its usage is kept. A calendar month is named as 30 days, and a year as 365. A token bucket
    /// then holds that many, and refills that many in the window. A limit of 0
    /// refuses every request, even after the namespace's windows have changed.
    ///
    /// # Errors
    ///
    /// If the namespace has no such window, or the backend fails.
    pub async fn set_limit(&self, window: WindowSize, limit: u64) -> Result<(), ClientError> {
        self.catch_up().await;
        let seconds = RuleKind::sliding(window.as_seconds()).seconds();
        if !self.may_have_rule(|rule| rule.kind.seconds() == seconds) {
            return Err(ClientError::UnknownWindow(Duration::from_secs(window.as_seconds())));
        }
        self.manage(Action::Override { seconds, limit: limit.min(MAX_COUNT) }).await?;
        let http = &self.limiters[0].0;
        if limit == 0 && http.policy.budget.has_plan {
            http.limiter.announce_block(MAX_DURATION).await?;
        }
        Ok(())
    }

    /// Takes the client's own limits away, those of windows that have since gone included.
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn clear_limit(&self) -> Result<(), ClientError> {
        self.manage(Action::ClearOverrides).await.map(drop)
    }

    pub(super) async fn catch_up(&self) {
        if let Some(catching_up) = self.limiters[0].0.limiter.catch_up() {
            catching_up.await;
        }
    }

    /// The plan, if it can be enforced.
    pub(super) fn given(&self) -> Result<Given<'_>, ClientError> {
        match (&self.plan, &self.mistake) {
            (None, _) => Ok(Given::NOTHING),
            (Some(plan), None) => Ok(Given::Plan(plan.rules())),
            (Some(_), Some(mistake)) => Err(ClientError::Misconfigured(mistake.to_string())),
        }
    }

    /// Whether it has such a rule, or one of its requests could bring one.
    pub(super) fn may_have_rule(&self, is_it: impl Fn(&Rule) -> bool) -> bool {
        let plan = self.plan.as_deref().map_or(&[][..], Limit::rules);
        self.limiters.iter().any(|(http, _)| {
            http.policy.budget.has_plan || http.limiter.rules().iter().chain(plan).any(&is_it)
        })
    }

    /// Returns each limiter's outcome.
    pub(super) async fn manage(&self, action: Action) -> Result<Vec<Outcome>, ClientError> {
        let mut outcomes = Vec::new();
        for (http, key) in &self.limiters {
            outcomes.push(http.limiter.manage(*key, action, self.given()?).await?);
        }
        Ok(outcomes)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (http, key) = &self.limiters[0];
        let text = http.limiter.terms.namespace.key_text(key);
        f.debug_tuple("Client").field(&text.as_str()).finish()
    }
}
