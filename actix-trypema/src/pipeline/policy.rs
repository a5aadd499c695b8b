use std::{collections::HashSet, sync::Arc, time::Duration};

use actix_web::{dev::ServiceRequest, http::StatusCode};

use crate::{
    BackendErrorPolicy, BackendFailure, ConfigError, Count, ErrorAction, HeaderMode,
    KeyErrorPolicy, KeyExtractor, RejectionResponder, Strategy, TextResponder,
    backend::{Plan, Quota},
    extract::Key,
};

type RequestFn<T> = Arc<dyn Fn(&ServiceRequest) -> T + Send + Sync>;
type LimitFn = Arc<dyn Fn(&ServiceRequest, &str) -> u64 + Send + Sync>;

/// A limit and its window.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Rate {
    /// In seconds.
    pub window: u64,
    /// `None` where each request brings its own.
    pub limit: Option<u64>,
}

/// Everything that an attribute or a middleware builder says.
pub(crate) struct Policy {
    pub namespace: Arc<str>,
    /// Shortest window first, so that a refused request never spends a longer window's budget.
    pub rates: Vec<Rate>,
    pub limit_fn: Option<LimitFn>,
    /// `None` where the key is one of the handler's arguments.
    pub extractor: Option<Arc<dyn KeyExtractor>>,
    pub cost: u64,
    pub cost_fn: Option<RequestFn<u64>>,
    pub excludes: Vec<RequestFn<bool>>,
    pub allowed_keys: HashSet<String>,
    pub strategy: Strategy,
    pub retry_hint: Option<Duration>,
    pub headers: HeaderMode,
    pub remaining_header: bool,
    pub responder: Arc<dyn RejectionResponder>,
    pub on_key_error: KeyErrorPolicy,
    pub on_error: BackendErrorPolicy,
    pub timeout: Duration,
    pub permissive: bool,
    pub record_outcome: bool,
    pub count: Count,
    pub block_for: Option<Duration>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            namespace: Arc::default(),
            rates: Vec::new(),
            limit_fn: None,
            extractor: None,
            cost: 1,
            cost_fn: None,
            excludes: Vec::new(),
            allowed_keys: HashSet::new(),
            strategy: Strategy::default(),
            retry_hint: None,
            headers: HeaderMode::default(),
            remaining_header: false,
            responder: Arc::new(TextResponder),
            on_key_error: KeyErrorPolicy::default(),
            on_error: BackendErrorPolicy::default(),
            timeout: Duration::from_millis(200),
            permissive: false,
            record_outcome: false,
            count: Count::default(),
            block_for: None,
        }
    }
}

impl Policy {
    /// Checks the policy, and says what it needs of a backend.
    pub(super) fn plan(&self) -> Result<Plan, ConfigError> {
        let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
        if !(1..=32).contains(&self.namespace.len()) || !self.namespace.bytes().all(is_allowed) {
            return Err(ConfigError::InvalidNamespace(self.namespace.to_string()));
        }
        if self.rates.iter().any(|rate| rate.limit == Some(0)) {
            return Err(ConfigError::ZeroCapacity);
        }
        if self.count.gives_back() && self.strategy == Strategy::Suppressed {
            return Err(ConfigError::SuppressedCannotGiveBack);
        }
        ConfigError::check_duration("backend_timeout", self.timeout)?;
        if let Some(length) = self.block_for {
            ConfigError::check_duration("block_for", length)?;
        }
        let quota =
            |rate: &Rate| Quota { window: rate.window, limit: rate.limit.unwrap_or(0), used: 0 };
        Ok(Plan {
            namespace: Arc::clone(&self.namespace),
            quotas: self.rates.iter().map(quota).collect(),
            strategy: self.strategy,
            block_for: self.block_for,
            gives_back: self.count.gives_back(),
            timeout: self.timeout,
        })
    }

    pub(super) fn action_on(&self, failure: &BackendFailure) -> ErrorAction {
        match &self.on_error {
            BackendErrorPolicy::FailOpen => ErrorAction::Admit,
            BackendErrorPolicy::Custom(decide) => decide(failure),
            BackendErrorPolicy::FailClosed | BackendErrorPolicy::Fallback(_) => {
                ErrorAction::Reject { status: StatusCode::SERVICE_UNAVAILABLE }
            }
        }
    }

    /// The key that a person means by `text`.
    pub fn parse_key<'t>(&self, text: &'t str) -> Option<Key<'t>> {
        match &self.extractor {
            _ if text.is_empty() && self.on_key_error == KeyErrorPolicy::UseGlobalKey => {
                Some(Key::GLOBAL)
            }
            Some(extractor) => extractor.parse(text),
            None => Some(text.into()),
        }
    }
}
