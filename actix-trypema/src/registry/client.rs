//! The entry point for code: one client of one namespace.

use std::{fmt, sync::Arc};

use crate::{
    error::{ClientError, Exemption},
    key::{Key, StoredKey},
    limit::{Limit, Rule},
    limiter::Given,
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
    /// What holds for all limiters that its requests meet.
    pub(super) exemption: Option<Exemption>,
    /// For `on_charge`, and the list of refused clients.
    pub(super) plain_key: Option<Arc<str>>,
    pub(super) plan: Option<Arc<Limit>>,
    /// Why it cannot spend, if it cannot.
    pub(super) mistake: Option<Arc<str>>,
}

/// The limiters of a namespace.
pub struct Limiters {
    /// One that no request meets, and that only code spends from.
    pub(crate) for_code: Vec<Arc<HttpLimiter>>,
    /// There is at least one.
    pub(crate) for_requests: Vec<Arc<HttpLimiter>>,
}

impl Client {
    pub(crate) fn new(limiters: Limiters, key: &str) -> Result<Self, ClientError> {
        let mut client = Self::with_keys(limiters, |policy| match policy.parse_client(key) {
            Some((key, stored)) => Ok((Some(key), stored)),
            None if policy.request.per_route && policy.parse_key(key).is_some() => {
                Err(ClientError::MissingRoute)
            }
            None => Err(ClientError::InvalidKey),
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
    pub(crate) fn stored(limiters: Limiters, key: StoredKey) -> Result<Self, ClientError> {
        Self::with_keys(limiters, |policy| match key.address() {
            Some(_) if policy.request.per_route => Err(ClientError::MissingRoute),
            address => Ok((address, key)),
        })
    }

    /// It has the limiters under which a request could have the key.
    fn with_keys<'k>(
        limiters: Limiters,
        keys: impl Fn(&Policy) -> Result<(Option<Key<'k>>, StoredKey), ClientError>,
    ) -> Result<Self, ClientError> {
        let mut client = Self {
            limiters: Vec::new(),
            is_exempt: false,
            exemption: None,
            plain_key: None,
            plan: None,
            mistake: None,
        };
        let (mut exemptions, mut mistake) = (Vec::new(), ClientError::InvalidKey);
        let for_code = limiters.for_code.into_iter().map(|limiter| (limiter, false));
        for (limiter, meets_requests) in
            for_code.chain(limiters.for_requests.into_iter().map(|it| (it, true)))
        {
            let (key, stored) = match keys(&limiter.policy) {
                Ok(keys) => keys,
                Err(error) => {
                    mistake = error;
                    continue;
                }
            };
            let exemption = limiter.policy.exemption(key.as_ref());
            if client.limiters.is_empty() {
                client.is_exempt = exemption.is_some_and(|it| it != Exemption::Shadow);
            }
            exemptions.extend(meets_requests.then_some(exemption));
            client.limiters.push((limiter, stored));
        }
        if client.limiters.is_empty() {
            return Err(mistake);
        }
        client.exemption = exemptions.into_iter().reduce(Option::and).flatten();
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

    /// Why no limit or block refuses its requests, if none does.
    #[must_use]
    pub fn exemption(&self) -> Option<Exemption> {
        self.exemption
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

    /// Among its limiters' rules, and those of the plan that was given.
    pub(super) fn has_rule(&self, is_it: impl Fn(&Rule) -> bool) -> bool {
        self.plan.as_deref().map_or(&[][..], Limit::rules).iter().any(&is_it)
            || self.limiters.iter().any(|(http, _)| http.limiter.rules().iter().any(&is_it))
    }

    /// Whether its requests bring their own plans.
    pub(super) fn has_plans(&self) -> bool {
        self.limiters.iter().any(|(http, _)| http.policy.budget.has_plan)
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
