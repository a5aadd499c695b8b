//! Adds the limits to an API's description, through [`utoipa`].
//!
//! ```
//! use actix_trypema::{openapi::RateLimits, rate_limit};
//! use utoipa::OpenApi;
//!
//! #[rate_limit(namespace = "search", per_minute = 30)]
//! #[utoipa::path(get, path = "/search")]
//! async fn search() -> &'static str {
//!     "Results"
//! }
//!
//! #[derive(OpenApi)]
//! #[openapi(paths(search), modifiers(&RateLimits))]
//! struct Api;
//!
//! fn main() {
//!     let operation = Api::openapi().paths.paths["/search"].get.clone().unwrap();
//!     assert!(operation.responses.responses.contains_key("429"));
//! }
//! ```

use utoipa::{
    Modify,
    openapi::{
        Header, HttpMethod, Object, OpenApi, RefOr, Response, Type, extensions::Extensions,
        path::Operation,
    },
};

use super::middleware::TrypemaLimiter;
use crate::{
    policy::{options::HeaderMode, policy::Policy, site::Site},
    registry::Registry,
};

/// Adds the 429, its headers and the limit to each operation whose handler has `#[rate_limit]`. The
/// limit is in the response's description, and in the operation's `x-rate-limits`.
///
/// As it is, it shows attributes as they are written. [`RateLimits::of`] knows a registry too.
///
/// Needs the feature `utoipa`.
///
/// ```
/// use actix_trypema::openapi::RateLimits;
///
/// #[derive(utoipa::OpenApi)]
/// #[openapi(modifiers(&RateLimits))]
/// struct Api;
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct RateLimits;

/// [`RateLimits`] under a registry, and with middleware.
///
/// Needs the feature `utoipa`.
///
/// ```
/// use actix_trypema::{Limit, Registry, openapi::RateLimits};
/// use utoipa::Modify;
///
/// let registry = Registry::builder().limit("site", Limit::per_minute(600)).build()?;
/// let mut api = utoipa::openapi::OpenApi::default();
/// RateLimits::of(&registry).scope("/", &registry.middleware("site")?).modify(&mut api);
/// # Ok::<_, actix_trypema::ConfigError>(())
/// ```
#[derive(Clone, Debug)]
pub struct RegistryRateLimits {
    registry: Registry,
    scopes: Vec<(String, TrypemaLimiter)>,
}

impl RateLimits {
    /// Shows the limits and headers that are in force under `registry`.
    #[must_use]
    pub fn of(registry: &Registry) -> RegistryRateLimits {
        RegistryRateLimits { registry: registry.clone(), scopes: Vec::new() }
    }
}

impl RegistryRateLimits {
    /// Also shows `limiter` on every path at or under `prefix`.
    #[must_use]
    pub fn scope(mut self, prefix: &str, limiter: &TrypemaLimiter) -> Self {
        self.scopes.push((prefix.trim_end_matches('/').into(), limiter.clone()));
        self
    }
}

impl Modify for RateLimits {
    fn modify(&self, openapi: &mut OpenApi) {
        Self::of(&Registry::default()).modify(openapi);
    }
}

impl Modify for RegistryRateLimits {
    fn modify(&self, openapi: &mut OpenApi) {
        let sites: Vec<_> = Site::all().iter().map(|site| (site, (site.operation)())).collect();
        for (path, item) in &mut openapi.paths.paths {
            let operations = [
                (HttpMethod::Get, &mut item.get),
                (HttpMethod::Post, &mut item.post),
                (HttpMethod::Put, &mut item.put),
                (HttpMethod::Delete, &mut item.delete),
                (HttpMethod::Options, &mut item.options),
                (HttpMethod::Head, &mut item.head),
                (HttpMethod::Patch, &mut item.patch),
                (HttpMethod::Trace, &mut item.trace),
            ];
            let is_under = |prefix: &str| {
                path.strip_prefix(prefix).is_some_and(|it| it.is_empty() || it.starts_with('/'))
            };
            for (method, operation) in operations {
                let Some(operation) = operation else { continue };
                let wrapped = self.scopes.iter().filter(|(prefix, _)| is_under(prefix));
                let guarded = sites.iter().filter(|(site, name)| {
                    name.is(site.location.handler, path, &method, operation)
                });
                let policies = wrapped.map(|(_, limiter)| limiter.0.policy_in_force());
                let policies = policies.chain(guarded.map(|(site, _)| self.registry.policy(site)));
                let enforced: Vec<_> =
                    policies.filter(|it| !it.budget.permissive && !it.is_disabled).collect();
                if !enforced.is_empty() {
                    describe(operation, &enforced);
                }
            }
        }
    }
}

fn describe(operation: &mut Operation, policies: &[Policy]) {
    let limit = |policy: &Policy| {
        let rates = policy.budget.rules.iter().map(|rule| match rule.to_string() {
            text if rule.is_given => text.replacen("arg", "varies", 1),
            text => text,
        });
        let rates = policy.budget.has_plan.then(|| "varies".into()).into_iter().chain(rates);
        let rates = Some(rates.collect::<Vec<_>>().join(", ")).filter(|rates| !rates.is_empty());
        format!("{}: {}", policy.budget.namespace, rates.as_deref().unwrap_or("as configured"))
    };
    let limits: Vec<_> = policies.iter().map(limit).collect();

    let responses = &mut operation.responses.responses;
    if let RefOr::T(response) =
        responses.entry("429".into()).or_insert_with(|| Response::new("Too many requests.").into())
    {
        // The description may have been through here before, without the registry.
        let own = response.description.split(" Limits: ").next().unwrap_or_default();
        response.description = format!("{own} Limits: {}.", limits.join("; "));
        for (name, kind, description) in policies.iter().flat_map(headers) {
            let mut header = Header::new(Object::with_type(kind));
            header.description = Some(description.into());
            response.headers.entry(name.into()).or_insert(header.into());
        }
    }
    operation
        .extensions
        .get_or_insert_default()
        .merge(Extensions::from_iter([("x-rate-limits", limits)]));
}

/// Those of a refusal: each one's name, type and description.
fn headers(policy: &Policy) -> Vec<(&'static str, Type, &'static str)> {
    let wait = ("retry-after", Type::Integer, "Seconds to wait, where waiting would help.");
    let limit = ("x-ratelimit-limit", Type::Integer, "The limit that refused.");
    let remaining = ("x-ratelimit-remaining", Type::Integer, "What is left of it.");
    let reset = ("x-ratelimit-reset", Type::Integer, "When to try again, in Unix seconds.");
    let policies = ("ratelimit-policy", Type::String, "Every limit and its window.");
    let state = ("ratelimit", Type::String, "The limit that refused, and the wait.");
    let exact_wait = ("retry-after-ms", Type::Integer, "Milliseconds to wait.");
    let set = |[limit_name, remaining_name, reset_name]: [&'static str; 3]| {
        let reset = (reset_name, Type::String, "Until there is room again, as in `6m0s`.");
        vec![
            wait.clone(),
            exact_wait.clone(),
            (limit_name, Type::Integer, "The limit."),
            (remaining_name, Type::Integer, remaining.2),
            reset,
        ]
    };
    let has_only_slots = !policy.budget.has_plan
        && policy.budget.rules.first().is_some_and(|rule| !rule.kind.is_window());
    match policy.response.headers {
        HeaderMode::Ietf => vec![wait, policies, state],
        HeaderMode::Off => vec![wait],
        _ if has_only_slots => vec![wait],
        HeaderMode::OpenAi if policy.budget.has_cost => set([
            "x-ratelimit-limit-tokens",
            "x-ratelimit-remaining-tokens",
            "x-ratelimit-reset-tokens",
        ]),
        HeaderMode::OpenAi => set([
            "x-ratelimit-limit-requests",
            "x-ratelimit-remaining-requests",
            "x-ratelimit-reset-requests",
        ]),
        HeaderMode::Legacy if policy.response.remaining_header => vec![wait, limit, remaining],
        HeaderMode::Legacy => vec![wait, limit],
        HeaderMode::GitHub => vec![wait, limit, remaining, reset],
    }
}
