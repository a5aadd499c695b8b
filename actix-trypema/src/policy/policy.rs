//! The one description of a limiter, whether an attribute or a builder wrote it.

use std::{pin::Pin, sync::Arc, time::Duration};

use actix_web::{HttpRequest, dev::ServiceRequest};
use smallvec::SmallVec;

use super::{
    allow::AllowList,
    ban::RegistryControls,
    extract::{KeyExtractor, counts_by_credentials, route},
    failure::BackendErrorPolicy,
    options::{Count, HeaderMode, KeyErrorPolicy},
    responder::{RejectionResponder, TextResponder},
};
use crate::{
    error::{ConfigError, ParseLimitError},
    key::{Key, Namespace, StoredKey, parse_derived_key},
    limit::{Limit, MAX_AT_ONCE, Rule, Strategy},
    store::Terms,
};

pub type RequestFn<T> = Arc<dyn Fn(&ServiceRequest) -> T + Send + Sync>;
type LimitFn = Arc<dyn Fn(&ServiceRequest, &str) -> u64 + Send + Sync>;
pub type Lookup = Pin<Box<dyn Future<Output = actix_web::Result<Args>>>>;

/// Everything that an attribute or a middleware builder says.
#[derive(Clone)]
#[expect(
    missing_docs,
    clippy::struct_excessive_bools,
    reason = "the fields are the options of the attribute and the builder"
)]
pub struct Policy {
    pub namespace: Arc<str>,
    /// The shortest window comes first, and `AtOnce` last.
    pub rules: Vec<Rule>,
    /// Its rules before any registry's limit.
    pub written: Vec<Rule>,
    /// Whether each request brings a whole `Limit`.
    pub has_plan: bool,
    pub lookup: Option<Arc<dyn Fn(HttpRequest) -> Lookup + Send + Sync>>,
    pub per_route: bool,
    pub max_delay: Option<Duration>,
    pub strategy: Strategy,
    pub block_for: Option<Duration>,
    pub backend_timeout: Duration,
    pub limit_fn: Option<LimitFn>,
    /// `None` where the key is one of the handler's arguments.
    pub extractor: Option<Arc<dyn KeyExtractor>>,
    /// Whether it counts by its registry's `client_ip`.
    pub key_is_ip: bool,
    pub cost: u64,
    /// Whether a cost was given, in any form.
    pub has_cost: bool,
    /// Whether the cost is an estimate, which an `ActualCost` replaces.
    pub reserves: bool,
    pub cost_fn: Option<RequestFn<u64>>,
    pub excludes: Vec<RequestFn<bool>>,
    pub allowed: AllowList,
    pub registry: Option<RegistryControls>,
    /// Whether refused clients are listed by their plain keys.
    pub shows_keys: bool,
    pub is_disabled: bool,
    pub retry_hint: Option<Duration>,
    pub headers: HeaderMode,
    pub remaining_header: bool,
    pub responder: Arc<dyn RejectionResponder>,
    pub on_key_error: KeyErrorPolicy,
    pub on_error: OnError,
    pub permissive: bool,
    pub record_outcome: bool,
    pub count: Count,
}

/// The option `on_error`.
#[derive(Clone)]
pub enum OnError {
    /// As given.
    Policy(BackendErrorPolicy),
    /// Falls back on a `Local` that has the backend's settings.
    BackendsFallback,
}

/// The values of an attribute's `arg(..)` expressions.
pub struct Args {
    /// The plain key.
    pub key: Option<String>,
    /// The cost.
    pub cost: Option<u64>,
    /// For each rule that has no limit of its own, in their order.
    pub limits: SmallVec<[Option<u64>; 2]>,
    /// The whole limit.
    pub plan: Option<Limit>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            namespace: Arc::default(),
            rules: Vec::new(),
            written: Vec::new(),
            has_plan: false,
            lookup: None,
            per_route: false,
            max_delay: None,
            has_cost: false,
            strategy: Strategy::default(),
            block_for: None,
            backend_timeout: Duration::from_millis(200),
            limit_fn: None,
            extractor: None,
            key_is_ip: false,
            cost: 1,
            reserves: false,
            cost_fn: None,
            excludes: Vec::new(),
            allowed: AllowList::default(),
            registry: None,
            shows_keys: false,
            is_disabled: false,
            retry_hint: None,
            headers: HeaderMode::default(),
            remaining_header: false,
            responder: Arc::new(TextResponder),
            on_key_error: KeyErrorPolicy::default(),
            on_error: OnError::Policy(BackendErrorPolicy::default()),
            permissive: false,
            record_outcome: false,
            count: Count::default(),
        }
    }
}

impl Policy {
    /// The key that a person means by `text`.
    pub(crate) fn parse_key<'t>(&self, text: &'t str) -> Option<Key<'t>> {
        match &self.extractor {
            _ if text.is_empty() && self.on_key_error == KeyErrorPolicy::UseGlobalKey => {
                Some(Key::GLOBAL)
            }
            // Reading it back would let a user choose a name that manages another's budget.
            _ if parse_derived_key(&self.namespace, text.trim()).is_some() => None,
            Some(extractor) => extractor.parse(text),
            None => Some(text.into()),
        }
    }

    /// The key that a person means by `text`, and the key of the budget that it names.
    pub(crate) fn parse_client<'t>(&self, text: &'t str) -> Option<(Key<'t>, StoredKey)> {
        let (route, text) = if self.per_route { route::split(text)? } else { ("", text) };
        let key = self.parse_key(text)?;
        let stored =
            StoredKey::of(&if self.per_route { route::join(route, &key) } else { key.clone() });
        Some((key, stored))
    }

    /// The rules of a limit that comes with a request, if they can be enforced.
    pub(crate) fn check_plan<'a>(&self, plan: &'a Limit) -> Result<&'a [Rule], ConfigError> {
        let rules = plan.checked(true)?;
        rules.iter().try_for_each(|rule| self.check_strategy(rule)).map(|()| rules)
    }

    fn check_strategy(&self, rule: &Rule) -> Result<(), ConfigError> {
        match self.strategy {
            Strategy::Suppressed if rule.kind.is_calendar() => Err(ConfigError::SuppressedCalendar),
            Strategy::Suppressed if rule.kind.is_bucket() => Err(ConfigError::Incompatible(
                "`Strategy::Suppressed` sheds by the load in a sliding window, so it cannot serve a token bucket",
            )),
            _ => Ok(()),
        }
    }

    /// Checks that the options can work together, under these rules. The macro makes the same checks
    /// where it can see the values, and a test holds the two together.
    pub(crate) fn check(&self, rules: &[Rule]) -> Result<Terms, ConfigError> {
        let namespace = Namespace::new(&self.namespace)?;
        if self.shows_keys && self.extractor.as_deref().is_some_and(counts_by_credentials) {
            return Err(ConfigError::SecretKeys(self.namespace.to_string()));
        }
        let is_suppressed = self.strategy == Strategy::Suppressed;
        if is_suppressed && self.holds_cost() {
            return Err(ConfigError::SuppressedCannotGiveBack);
        }
        for rule in rules {
            self.check_strategy(rule)?;
            return Err(match rule.size() {
                _ if rule.limit == Some(0) => ConfigError::ZeroLimit,
                Some(limit) if !rule.kind.is_window() && limit > MAX_AT_ONCE => {
                    ConfigError::TooManyConcurrent
                }
                _ if let Some(reason) = rule.fault() => {
                    ParseLimitError::new(&rule.to_string(), reason).into()
                }
                Some(limit) if rule.kind.is_window() && limit < self.cost => {
                    ConfigError::CostAboveLimit
                }
                _ => continue,
            });
        }
        if let Some(delay) = self.max_delay {
            ConfigError::check_duration("max_delay", delay)?;
            if is_suppressed || self.block_for.is_some() {
                return Err(ConfigError::Incompatible(
                    "`max_delay` has a request wait for room, which shedding does not foretell and a block takes away",
                ));
            }
        }
        let about_rates = [
            ("reserve_fn", self.reserves),
            ("count", self.count.gives_back()),
            ("block_for", self.block_for.is_some()),
            ("strategy", is_suppressed),
            ("remaining_header", self.remaining_header),
        ];
        if let Some((option, _)) = about_rates.into_iter().find(|(_, is_set)| *is_set)
            && !self.has_plan
            && matches!(rules, [slots] if !slots.kind.is_window())
        {
            return Err(ConfigError::NeedsRate(option));
        }
        let Self { strategy, block_for, backend_timeout: timeout, permissive: is_shadow, .. } =
            *self;
        ConfigError::check_duration("backend_timeout", timeout)?;
        block_for.map_or(Ok(()), |length| ConfigError::check_duration("block_for", length))?;
        Ok(Terms { namespace, strategy, block_for, timeout, is_shadow })
    }

    /// Its written rules, with `configured` in place of the constant ones.
    pub(crate) fn rules_with(&self, configured: &[Rule]) -> Result<Vec<Rule>, ConfigError> {
        if self.has_plan {
            return Err(ConfigError::Incompatible(
                "the namespace's limit comes with each request, so the registry cannot give it one",
            ));
        }
        let rules = Rule::overlay(&self.written, configured);
        match rules.array_windows().find(|[a, b]| a.kind.seconds() == b.kind.seconds()) {
            Some([rule, _]) => Err(ConfigError::WindowConflict(rule.kind.to_string())),
            None => Ok(rules),
        }
    }

    /// Whether the request is let through before its key is looked for.
    #[inline]
    pub(crate) fn exempts(&self, request: &ServiceRequest) -> bool {
        self.is_disabled
            || self.excludes.iter().any(|excludes| excludes(request))
            || self.allowed.has_sender_of(request)
    }

    /// How long a request may wait. In shadow mode none does.
    #[inline]
    pub(crate) fn delay(&self) -> Option<Duration> {
        self.max_delay.filter(|_| !self.permissive)
    }

    #[inline]
    pub(crate) fn holds_cost(&self) -> bool {
        self.reserves || self.count.gives_back()
    }

    /// Whether outcomes are recorded even if the handler does not ask for them.
    #[inline]
    pub(crate) fn records(&self) -> bool {
        self.record_outcome || self.permissive
    }
}

impl OnError {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Policy(policy) => policy.name(),
            Self::BackendsFallback => "fallback",
        }
    }
}
