//! The one description of a limiter, whether an attribute or a builder wrote it.

use std::{sync::Arc, time::Duration};

use actix_web::dev::ServiceRequest;

use super::{
    extract::{KeyExtractor, counts_by_credentials, route},
    failure::BackendErrorPolicy,
    options::{Count, HeaderMode, KeyErrorPolicy},
    request::RequestOptions,
    responder::{RejectionResponder, TextResponder},
};
use crate::{
    error::{ConfigError, Exemption},
    key::{Key, StoredKey, parse_derived_key},
    limit::{Rule, Strategy},
    limiter::Budget,
    store::{Controls, SharedStores},
};

/// Everything that an attribute or a middleware builder says.
#[derive(Clone, Default)]
#[expect(missing_docs, reason = "the fields are the options of the attribute and the builder")]
pub struct Policy {
    pub budget: Budget,
    pub request: RequestOptions,
    pub response: ResponseOptions,
    pub on_error: OnError,
    pub registry: Option<RegistryControls>,
    pub is_disabled: bool,
}

/// What a limiter puts in a response, and reads from it.
#[derive(Clone)]
pub struct ResponseOptions {
    pub headers: HeaderMode,
    pub remaining_header: bool,
    pub retry_hint: Option<Duration>,
    pub responder: Arc<dyn RejectionResponder>,
    pub record_outcome: bool,
    pub count: Count,
}

/// What a limiter has from its registry, to enforce bans and to count whom it refuses.
#[derive(Clone)]
pub struct RegistryControls {
    pub(crate) controls: Arc<Controls>,
    pub(crate) client_ip: Arc<dyn KeyExtractor>,
    pub(crate) shared: SharedStores,
}

/// The option `on_error`.
#[derive(Clone)]
pub enum OnError {
    /// As given.
    Policy(BackendErrorPolicy),
    /// Falls back on a `Local` that has the backend's settings.
    BackendsFallback,
}

impl Default for ResponseOptions {
    fn default() -> Self {
        Self {
            headers: HeaderMode::default(),
            remaining_header: false,
            retry_hint: None,
            responder: Arc::new(TextResponder),
            record_outcome: false,
            count: Count::default(),
        }
    }
}

impl Default for OnError {
    fn default() -> Self {
        Self::Policy(BackendErrorPolicy::default())
    }
}

impl Policy {
    /// The key that a person means by `text`.
    pub(crate) fn parse_key<'t>(&self, text: &'t str) -> Option<Key<'t>> {
        match &self.request.extractor {
            _ if text.is_empty() && self.request.on_key_error == KeyErrorPolicy::UseGlobalKey => {
                Some(Key::GLOBAL)
            }
            // Reading it back would let a user choose a name that manages another's budget.
            _ if parse_derived_key(&self.budget.namespace, text.trim()).is_some() => None,
            Some(extractor) => extractor.parse(text),
            None => Some(text.into()),
        }
    }

    /// The key that a person means by `text`, and the key of the budget that it names.
    pub(crate) fn parse_client<'t>(&self, text: &'t str) -> Option<(Key<'t>, StoredKey)> {
        let (route, text) = if self.request.per_route { route::split(text)? } else { ("", text) };
        let key = self.parse_key(text)?;
        let stored = StoredKey::of(&if self.request.per_route {
            route::join(route, &key)
        } else {
            key.clone()
        });
        Some((key, stored))
    }

    /// Checks that the options can work together, under these rules. The macro makes the same checks
    /// where it can see the values, and a test holds the two together.
    pub(crate) fn check(&self, rules: &[Rule]) -> Result<(), ConfigError> {
        if self.request.shows_keys
            && self.request.extractor.as_deref().is_some_and(counts_by_credentials)
        {
            return Err(ConfigError::SecretKeys(self.budget.namespace.to_string()));
        }
        let is_suppressed = self.budget.strategy == Strategy::Suppressed;
        if is_suppressed && self.holds_cost() {
            return Err(ConfigError::SuppressedCannotGiveBack);
        }
        self.budget.check(rules)?;
        let about_rates = [
            ("reserve_fn", self.budget.reserves),
            ("count", self.response.count.gives_back()),
            ("block_for", self.budget.block_for.is_some()),
            ("strategy", is_suppressed),
            ("remaining_header", self.response.remaining_header),
        ];
        if let Some((option, _)) = about_rates.into_iter().find(|(_, is_set)| *is_set)
            && !self.budget.has_plan
            && matches!(rules, [slots] if !slots.kind.is_window())
        {
            return Err(ConfigError::NeedsRate(option));
        }
        Ok(())
    }

    /// Whether the request is let through before its key is looked for.
    pub(crate) fn exempts(&self, request: &ServiceRequest) -> bool {
        self.is_disabled
            || self.request.excludes.iter().any(|excludes| excludes(request))
            || self.request.allowed.has_sender_of(request)
    }

    /// Why it would refuse none of the requests with that key, if it would not.
    pub(crate) fn exemption(&self, key: Option<&Key<'_>>) -> Option<Exemption> {
        if self.is_disabled {
            Some(Exemption::Disabled)
        } else if key.is_some_and(|key| self.request.allowed.has_client(key)) {
            Some(Exemption::Allowed)
        } else {
            self.budget.permissive.then_some(Exemption::Shadow)
        }
    }

    pub(crate) fn holds_cost(&self) -> bool {
        self.budget.reserves || self.response.count.gives_back()
    }

    /// Whether outcomes are recorded even if the handler does not ask for them.
    pub(crate) fn records(&self) -> bool {
        self.response.record_outcome || self.budget.permissive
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
