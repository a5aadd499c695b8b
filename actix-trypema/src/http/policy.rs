//! The one description of a limiter, whether an attribute or a builder wrote it.

use std::{sync::Arc, time::Duration};

use actix_web::dev::ServiceRequest;
use smallvec::SmallVec;

use super::{
    allow::AllowList,
    extract::KeyExtractor,
    failure::BackendErrorPolicy,
    options::{Count, HeaderMode, KeyErrorPolicy},
    responder::{RejectionResponder, TextResponder},
};
use crate::{
    error::ConfigError,
    key::{Key, Namespace, is_derived_key},
    limit::{MAX_AT_ONCE, Rule, Strategy},
    store::Terms,
};

pub type RequestFn<T> = Arc<dyn Fn(&ServiceRequest) -> T + Send + Sync>;
type LimitFn = Arc<dyn Fn(&ServiceRequest, &str) -> u64 + Send + Sync>;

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
    pub strategy: Strategy,
    pub block_for: Option<Duration>,
    pub backend_timeout: Duration,
    pub limit_fn: Option<LimitFn>,
    /// `None` where the key is one of the handler's arguments.
    pub extractor: Option<Arc<dyn KeyExtractor>>,
    /// Whether the attribute counts by `ip`, whatever its registry makes of that.
    pub key_is_ip: bool,
    pub cost: u64,
    /// Whether the cost is an estimate, which an `ActualCost` replaces.
    pub reserves: bool,
    pub cost_fn: Option<RequestFn<u64>>,
    pub excludes: Vec<RequestFn<bool>>,
    pub allowed: AllowList,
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
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            namespace: Arc::default(),
            rules: Vec::new(),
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
            _ if is_derived_key(&self.namespace, text.trim()) => None,
            Some(extractor) => extractor.parse(text),
            None => Some(text.into()),
        }
    }

    /// Checks that the options can work together, under these rules. The macro makes the same checks
    /// where it can see the values, and a test holds the two together.
    pub(crate) fn check(&self, rules: &[Rule]) -> Result<Terms, ConfigError> {
        let namespace = Namespace::new(&self.namespace)?;
        let is_suppressed = self.strategy == Strategy::Suppressed;
        if is_suppressed && self.holds_cost() {
            return Err(ConfigError::SuppressedCannotGiveBack);
        }
        for &Rule { kind, limit } in rules {
            return Err(match limit {
                Some(0) => ConfigError::ZeroLimit,
                Some(limit) if !kind.is_window() && limit > MAX_AT_ONCE => {
                    ConfigError::TooManyConcurrent
                }
                _ if is_suppressed && kind.is_calendar() => ConfigError::SuppressedCalendar,
                Some(limit) if kind.is_window() && limit < self.cost => ConfigError::CostAboveLimit,
                _ => continue,
            });
        }
        let about_rates = [
            ("reserve_fn", self.reserves),
            ("count", self.count.gives_back()),
            ("block_for", self.block_for.is_some()),
            ("strategy", is_suppressed),
            ("remaining_header", self.remaining_header),
        ];
        if let Some((option, _)) = about_rates.into_iter().find(|(_, is_set)| *is_set)
            && !rules.iter().any(|rule| rule.kind.is_window())
        {
            return Err(ConfigError::NeedsRate(option));
        }
        let Self { strategy, block_for, backend_timeout: timeout, permissive: is_shadow, .. } =
            *self;
        ConfigError::check_duration("backend_timeout", timeout)?;
        block_for.map_or(Ok(()), |length| ConfigError::check_duration("block_for", length))?;
        Ok(Terms { namespace, strategy, block_for, timeout, is_shadow })
    }

    /// Its rules, with `configured` in place of the windows that have a constant limit.
    pub(crate) fn rules_with(&self, configured: &[Rule]) -> Result<Vec<Rule>, ConfigError> {
        let kept = self.rules.iter().filter(|rule| rule.limit.is_none() || !rule.kind.is_window());
        let mut rules: Vec<_> = kept.chain(configured).copied().collect();
        Rule::sort(&mut rules);
        match rules.array_windows().find(|[a, b]| a.kind.seconds() == b.kind.seconds()) {
            Some([rule, _]) => Err(ConfigError::WindowConflict(rule.kind.to_string())),
            None => Ok(rules),
        }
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
