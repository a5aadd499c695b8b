//! Exact rate limits for actix-web.
//!
//! ```
//! use actix_trypema::rate_limit;
//! use actix_web::{Responder, post};
//!
//! #[rate_limit(namespace = "login", per_minute = 5, headers = off, on_error = fail_closed)]
//! #[post("/login")]
//! async fn login() -> impl Responder {
//!     "Welcome"
//! }
//! ```
//!
//! That is all the set-up there is: each client address gets 5 requests in any minute, however many
//! workers the server has.
//!
//! - [`rate_limit`] guards a handler, and [`TrypemaLimiter`] an app, a scope or a resource.
//! - A [`Registry`] in app data gives attributes their backends, proxies and defaults.
//! - [`extract`] says who is counted, and a [`RejectionResponder`] what a refusal looks like.
//! - [`RateLimitInfo`] shows a handler the decision, and [`Client`] manages one client.
//!
//! | Feature | Adds |
//! |---|---|
//! | `redis` | The `Redis` and `Hybrid` backends. |
//! | `redis-tls` | `rediss://` URLs, through rustls and the system's root certificates. |
//! | `json` | `JsonResponder`. |
//! | `metrics` | Counters, latency and the breaker's state, through the `metrics` facade. |

mod attribute;
mod backend;
mod client;
mod error;
pub mod extract;
mod failure;
mod middleware;
mod options;
mod outcome;
mod pipeline;
mod registry;
mod response;
mod stored_key;
mod throttle;

pub use actix_trypema_macros::rate_limit;
#[cfg(feature = "redis")]
pub use redis;
pub use trypema;

#[cfg(feature = "redis")]
pub use crate::backend::{Hybrid, Redis};
#[cfg(feature = "json")]
pub use crate::response::JsonResponder;
pub use crate::{
    backend::{Backend, BackendBuilder, Local},
    client::{Client, ClientError, Usage, WindowUsage},
    error::ConfigError,
    extract::{KeyError, KeyExtractor},
    failure::{BackendErrorPolicy, BackendFailure, ErrorAction},
    middleware::{TrypemaLimiter, TrypemaLimiterBuilder},
    options::{Count, HeaderMode, KeyErrorPolicy, Strategy},
    outcome::{LimitOutcome, RateLimitInfo},
    registry::{Fault, Location, Policies, PolicyInfo, Registry, RegistryBuilder, WindowLimit},
    response::{RejectionInfo, RejectionResponder, TextResponder},
    stored_key::derived_key,
};

/// What the attribute's expansion calls. Not public API: the macro's version is pinned.
#[doc(hidden)]
pub mod __private {
    pub use actix_trypema_macros::__rate_limit_expand;
    pub use inventory;

    pub use crate::{
        attribute::{
            args::{Amount, AnyUnsigned, Unsigned, key_of},
            gate::{Call, Gate, Guarded, Held},
            site::{KeySpec, Linked, OnError, Site, SiteState, Spec},
            values::{check_cost, check_limit, extractor, responder},
        },
        pipeline::{Args, Rate},
    };
}
