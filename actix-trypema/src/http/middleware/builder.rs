use std::{fmt, sync::Arc, time::Duration};

use actix_web::{HttpRequest, dev::ServiceRequest};
use trypema::{RateLimit, WindowSize};

use super::transform::TrypemaLimiter;
use crate::{
    error::ConfigError,
    limit::{Limit, Rule, RuleKind, Strategy, limit_of},
    limiter::BlockLengths,
    policy::{
        extract::{KeyError, KeyExtractor, range},
        failure::BackendErrorPolicy,
        http_limiter::HttpLimiter,
        options::{Count, HeaderMode, KeyErrorPolicy},
        policy::{OnError, Policy},
        request::Args,
        responder::RejectionResponder,
    },
    registry::Registry,
    store::{AnyBackend, Backend},
};

/// Builds a [`TrypemaLimiter`]. It needs a namespace, an extractor and a limit.
///
/// ```
/// use actix_trypema::{Limit, Local, TrypemaLimiter, extract::Header};
///
/// let limiter = TrypemaLimiter::builder(Local::default())
///     .namespace("api")
///     .extractor(Header::new("x-api-key")?)
///     .limit(Limit::per_minute(60))
///     .build()?;
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct TrypemaLimiterBuilder<B> {
    backend: B,
    namespace: Option<String>,
    allowed_keys: Vec<String>,
    limit: Option<Limit>,
    concurrent: Option<u64>,
    policy: Policy,
    registry: Option<Registry>,
    /// Whether it has the registry's limit for the namespace, and none of its own.
    follows: bool,
}

impl TrypemaLimiter {
    /// Starts a limiter that counts in `backend`.
    pub fn builder<B: Backend>(backend: B) -> TrypemaLimiterBuilder<B> {
        let (allowed_keys, policy) = (Vec::new(), Policy::default());
        TrypemaLimiterBuilder {
            backend,
            namespace: None,
            limit: None,
            concurrent: None,
            allowed_keys,
            policy,
            registry: None,
            follows: false,
        }
    }
}

impl TrypemaLimiterBuilder<AnyBackend> {
    pub(in crate::http) fn following(
        registry: Registry,
        policy: Policy,
        backend: AnyBackend,
    ) -> Self {
        let namespace = Some(policy.budget.namespace.to_string());
        let registry = Some(registry);
        Self { namespace, policy, registry, follows: true, ..TrypemaLimiter::builder(backend) }
    }
}

impl<B: Backend> TrypemaLimiterBuilder<B> {
    /// Names the budget: 1 to 32 of `a-z`, `0-9` and `-`. Limiters with one namespace and one
    /// backend share it.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self.follows = false;
        self.policy.request.shows_keys = false;
        self
    }

    /// Who is counted.
    pub fn extractor(mut self, extractor: impl KeyExtractor) -> Self {
        self.policy.request.extractor = Some(Arc::new(extractor));
        self.policy.request.key_is_ip = false;
        self
    }

    /// Who is counted, as a closure.
    pub fn extractor_fn(
        self,
        key: impl Fn(&ServiceRequest) -> Result<String, KeyError> + Send + Sync + 'static,
    ) -> Self {
        self.extractor(key)
    }

    /// The rate. The limit is the whole requests that it allows in the backend's window.
    pub fn rate(mut self, rate: RateLimit) -> Self {
        let window = window_of(self.backend.clone());
        let kind = RuleKind::sliding(window.as_seconds());
        self.policy.budget.rules = vec![Rule::new(kind, Some(limit_of(rate, window)))];
        self.limit = None;
        self.policy.request.limit_fn = None;
        self.follows = false;
        self
    }

    /// A rate for each request and its plain key, in place of [`rate`](Self::rate). A changed rate
    /// applies at once, with the usage kept.
    pub fn rate_fn(
        mut self,
        rate: impl Fn(&ServiceRequest, &str) -> RateLimit + Send + Sync + 'static,
    ) -> Self {
        let window = window_of(self.backend.clone());
        self.policy.budget.rules = vec![Rule {
            kind: RuleKind::sliding(window.as_seconds()),
            limit: None,
            is_given: true,
        }];
        self.limit = None;
        self.follows = false;
        self.policy.request.limit_fn =
            Some(Arc::new(move |req, key| limit_of(rate(req, key), window)));
        self
    }

    /// One or more windows of any length, in place of [`rate`](Self::rate) and the backend's window.
    pub fn limit(mut self, limit: Limit) -> Self {
        self.limit = Some(limit);
        self.policy.request.limit_fn = None;
        self.follows = false;
        self
    }

    /// Asks who is calling and what their limit is, in place of an extractor and a limit. An error is
    /// the response. Requests that are excluded are not looked up.
    ///
    /// ```
    /// use actix_trypema::{Limit, Local, TrypemaLimiter};
    /// use actix_web::{HttpRequest, error::ErrorUnauthorized};
    ///
    /// let limiter = TrypemaLimiter::builder(Local::default())
    ///     .namespace("api")
    ///     .lookup(|request: HttpRequest| async move {
    ///         match request.headers().get("x-api-key") {
    ///             Some(key) if key == "demo" => Ok(("alice", Limit::per_minute(60))),
    ///             _ => Err(ErrorUnauthorized("Unknown key")),
    ///         }
    ///     })
    ///     .build()?;
    /// # Ok::<_, actix_trypema::ConfigError>(())
    /// ```
    pub fn lookup<K, F>(mut self, lookup: impl Fn(HttpRequest) -> F + Send + Sync + 'static) -> Self
    where
        K: fmt::Display,
        F: Future<Output = actix_web::Result<(K, Limit)>> + 'static,
    {
        self.policy.request.lookup = Some(Arc::new(move |request| {
            let found = lookup(request);
            Box::pin(async move {
                let (key, limit) = found.await?;
                let (key, plan) = (Some(key.to_string()), Some(limit));
                Ok(Args { key, plan, cost: None, limits: smallvec::SmallVec::new() })
            })
        }));
        if std::mem::take(&mut self.follows) {
            self.policy.request.extractor = None;
            self.policy.request.key_is_ip = false;
            self.policy.budget.rules.clear();
        }
        self
    }

    /// Gives each client a budget for each method and route pattern. Requests that match no route
    /// share one. Such a client's key is written as `GET /items/{id}|203.0.113.7`.
    pub fn per_route(mut self, enabled: bool) -> Self {
        self.policy.request.per_route = enabled;
        self
    }

    /// A request that can be admitted within this time waits its turn, in place of being refused.
    pub fn max_delay(mut self, delay: Duration) -> Self {
        self.policy.budget.max_delay = Some(delay);
        self
    }

    /// At most this many requests of a client at once, alone or beside a rate. Each counts until its
    /// response's body ends or is dropped.
    pub fn concurrent(mut self, limit: u64) -> Self {
        self.concurrent = Some(limit);
        self
    }

    /// What a request spends, in place of 1. A cost of 0 bypasses the limiter.
    pub fn cost_fn(
        mut self,
        cost: impl Fn(&ServiceRequest) -> u64 + Send + Sync + 'static,
    ) -> Self {
        self.policy.request.cost_fn = Some(Arc::new(cost));
        self.policy.budget.reserves = false;
        self.policy.budget.has_cost = true;
        self
    }

    /// An estimate that must fit and is held, in place of [`cost_fn`](Self::cost_fn). The handler
    /// gives the true cost to its [`ActualCost`](crate::ActualCost).
    pub fn reserve_fn(
        mut self,
        estimate: impl Fn(&ServiceRequest) -> u64 + Send + Sync + 'static,
    ) -> Self {
        self.policy.request.cost_fn = Some(Arc::new(estimate));
        self.policy.budget.reserves = true;
        self.policy.budget.has_cost = true;
        self
    }

    /// Requests that are not counted. Calls add up.
    pub fn exclude(
        mut self,
        excludes: impl Fn(&ServiceRequest) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.policy.request.excludes.push(Arc::new(excludes));
        self
    }

    /// Clients that are not counted, by plain key. Where keys are addresses, one may be in any
    /// spelling, or a range such as `10.0.0.0/8`. Calls add up.
    pub fn allow_keys(mut self, keys: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.allowed_keys.extend(keys.into_iter().map(|key| key.as_ref().to_owned()));
        self
    }

    /// A hard stop, which is the default, or gradual shedding.
    pub fn strategy(mut self, strategy: Strategy) -> Self {
        self.policy.budget.strategy = strategy;
        self
    }

    /// The `retry-after` of a shed request, for which no wait is known. Zero sends none.
    pub fn suppressed_retry_hint(mut self, wait: Duration) -> Self {
        self.policy.response.retry_hint = Some(wait).filter(|wait| !wait.is_zero());
        self
    }

    /// Which headers advertise the limit.
    pub fn headers(mut self, mode: HeaderMode) -> Self {
        self.policy.response.headers = mode;
        self
    }

    /// Whether admitted responses also say what remains.
    pub fn remaining_header(mut self, enabled: bool) -> Self {
        self.policy.response.remaining_header = enabled;
        self
    }

    /// What writes the body of a refusal.
    pub fn responder(mut self, responder: impl RejectionResponder) -> Self {
        self.policy.response.responder = Arc::new(responder);
        self
    }

    /// What happens to a request without a key.
    pub fn on_key_error(mut self, policy: KeyErrorPolicy) -> Self {
        self.policy.request.on_key_error = policy;
        self
    }

    /// What happens when the backend fails.
    pub fn on_backend_error(mut self, policy: BackendErrorPolicy) -> Self {
        self.policy.on_error = OnError::Policy(policy);
        self
    }

    /// How long a request waits for the backend. The default is 200 ms.
    pub fn backend_timeout(mut self, timeout: Duration) -> Self {
        self.policy.budget.backend_timeout = timeout;
        self
    }

    /// Shadow mode: count and record, but admit everything and advertise nothing.
    pub fn permissive(mut self, enabled: bool) -> Self {
        self.policy.budget.permissive = enabled;
        self
    }

    /// Lets handlers read the decision through [`RateLimitInfo`](crate::RateLimitInfo).
    pub fn record_outcome(mut self, enabled: bool) -> Self {
        self.policy.response.record_outcome = enabled;
        self
    }

    /// Which admitted requests stay counted.
    pub fn count(mut self, count: Count) -> Self {
        self.policy.response.count = count;
        self
    }

    /// Once refused by its limit, a client stays refused for this long. Given several lengths, each block
    /// takes the next, and the last repeats. They start over at a reset, or a day after a block has ended.
    pub fn block_for(mut self, lengths: impl Into<BlockLengths>) -> Self {
        self.policy.budget.block_for = Some(lengths.into().0);
        self
    }

    /// Finishes the limiter.
    ///
    /// # Errors
    ///
    /// If something is missing or cannot work. The message says how to mend it.
    pub fn build(self) -> Result<TrypemaLimiter, ConfigError> {
        let mut policy = self.policy;
        policy.budget.namespace = self.namespace.ok_or(ConfigError::MissingNamespace)?.into();
        let (extractor, has_limit) =
            (policy.request.extractor.clone(), self.limit.is_some() || self.follows);
        policy.budget.has_plan = policy.request.lookup.is_some();
        let has_rate = !has_limit && !policy.budget.rules.is_empty();
        if policy.budget.has_plan && (extractor.is_some() || has_limit || has_rate) {
            return Err(ConfigError::Incompatible(
                "`lookup` takes the place of an extractor and a limit",
            ));
        }
        if extractor.is_none() && !policy.budget.has_plan {
            return Err(ConfigError::MissingExtractor);
        }
        if !(has_limit || has_rate || policy.budget.has_plan || self.concurrent.is_some()) {
            return Err(ConfigError::MissingRate);
        }
        if let Some(limit) = self.limit {
            policy.budget.rules = limit.into_rules()?;
        }
        if policy.budget.rules.iter().any(|rule| rule.refuses_all(&policy.budget.rules)) {
            return Err(ConfigError::ZeroCapacity);
        }
        if let Some(limit) = self.concurrent {
            for rules in [&mut policy.budget.rules, &mut policy.budget.written] {
                rules.retain(|rule| rule.kind.is_window());
                rules.push(Rule::new(RuleKind::AtOnce, Some(limit)));
            }
        }
        if let OnError::Policy(BackendErrorPolicy::Fallback(local)) = &policy.on_error
            && let windows = [window_of(self.backend.clone()), window_of(local.clone())]
            && let [backend, fallback] = windows.map(|it| Duration::from_secs(it.as_seconds()))
            && has_rate
            && backend != fallback
        {
            return Err(ConfigError::FallbackWindowMismatch { backend, fallback });
        }
        for (index, text) in self.allowed_keys.iter().enumerate() {
            if range::entry(text).is_none() {
                continue;
            }
            if let Some(key) = policy.parse_key(text) {
                policy.request.allowed.add_key(&key);
            } else if !extractor
                .as_ref()
                .is_some_and(|it| policy.request.allowed.add_key_range(text, &**it))
            {
                return Err(ConfigError::InvalidAllowedKey(index));
            }
        }
        let limiter = Arc::new(HttpLimiter::new(policy, self.backend.into().0)?);
        self.registry.iter().try_for_each(|it| it.add_middleware(&limiter, self.follows))?;
        Ok(TrypemaLimiter(limiter))
    }
}

fn window_of(backend: impl Into<AnyBackend>) -> WindowSize {
    backend.into().0.settings().window
}

impl<B> fmt::Debug for TrypemaLimiterBuilder<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TrypemaLimiterBuilder")
            .field("namespace", &self.namespace)
            .finish_non_exhaustive()
    }
}
