//! The one description of a limiter, whether an attribute or a builder wrote it.

use std::{sync::Arc, time::Duration};

use actix_web::dev::ServiceRequest;

use super::{
    allow::AllowList,
    extract::KeyExtractor,
    failure::BackendErrorPolicy,
    options::{Count, HeaderMode, KeyErrorPolicy},
    responder::{RejectionResponder, TextResponder},
};
use crate::{
    error::ConfigError,
    key::{Key, is_derived_key},
    store::{Limits, Plan},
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
    pub plan: Plan,
    pub limit_fn: Option<LimitFn>,
    /// `None` where the key is one of the handler's arguments.
    pub extractor: Option<Arc<dyn KeyExtractor>>,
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
    /// For each window that has no limit of its own, shortest first.
    pub limits: Limits,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            plan: Plan::default(),
            limit_fn: None,
            extractor: None,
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
            _ if is_derived_key(&self.plan.namespace, text.trim()) => None,
            Some(extractor) => extractor.parse(text),
            None => Some(text.into()),
        }
    }

    pub(crate) fn check_cost(&self, plan: &Plan) -> Result<(), ConfigError> {
        let is_too_low = plan.timed_rates().any(|rate| rate.limit.is_some_and(|it| self.cost > it));
        if is_too_low { Err(ConfigError::CostAboveLimit) } else { Ok(()) }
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
