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
//! workers the server has. The [`guide`] is the manual.
//!
//! - [`rate_limit`] guards a handler, and [`TrypemaLimiter`] an app, a scope or a resource.
//! - A [`Registry`] in app data gives attributes their backends, proxies and defaults.
//! - [`extract`] says who is counted, and a [`RejectionResponder`] what a refusal looks like.
//! - [`RateLimitInfo`] shows a handler the decision, and a [`Client`] spends from code and
//!   manages one client.
//!
//! | Feature | Adds |
//! |---|---|
//! | `redis` | The `Redis` and `Hybrid` backends. |
//! | `redis-tls`, `redis-tls-ring` | `rediss://` URLs, through rustls with aws-lc or with `ring`. |
//! | `time-zones` | Calendar windows in a named zone, with the zones built in. |
//! | `admin` | `Registry::admin`, a page from which operators run the limits. |
//! | `json` | `JsonResponder` and `ProblemResponder`. |
//! | `postgres`, `postgres-ring` | The backend `Postgres`, with rustls on aws-lc or on `ring`. |
//! | `sqlite` | The backend `Sqlite`. |
//! | `serde` | [`Limit`] is read and written as its text, and [`Usage`] is `Serialize`. |
//! | `utoipa` | `openapi::RateLimits`, which adds the limits to an API's description. |
//! | `metrics` | Counters, latency and the breaker's state, through the `metrics` facade. |

#[cfg(feature = "admin")]
mod admin;
mod background;
mod clock;
mod error;
#[cfg(doc)]
pub mod guide;
mod http;
mod key;
mod limit;
mod limiter;
mod policy;
mod record;
mod registry;
mod store;
mod sync;
mod throttle;

pub use actix_trypema_macros::rate_limit;
/// With the feature `redis`.
#[cfg(feature = "redis")]
pub use redis;
pub use trypema;

#[cfg(feature = "utoipa")]
pub use crate::http::openapi;
#[cfg(feature = "json")]
pub use crate::policy::responder::{JsonResponder, ProblemResponder};
#[cfg(feature = "__postgres")]
pub use crate::store::storage::postgres::Postgres;
#[cfg(feature = "sqlite")]
pub use crate::store::storage::sqlite::Sqlite;
#[cfg(feature = "redis")]
pub use crate::store::{Hybrid, Redis};
pub use crate::{
    clock::TestClock,
    error::{
        BackendFailure, ClientError, ConfigError, Exemption, Fault, FleetError, HealthError,
        Location, ParseLimitError,
    },
    http::{
        actual_cost::ActualCost,
        middleware::{TrypemaLimiter, TrypemaLimiterBuilder},
        outcome::{LimitOutcome, RateLimitInfo},
    },
    key::derived_key,
    limit::{Limit, Strategy},
    limiter::{BlockLengths, Charge, Usage, WindowUsage},
    policy::{
        error_info::{ErrorInfo, ErrorKind},
        extract::{self, KeyError, KeyExtractor},
        failure::{BackendErrorPolicy, ErrorAction},
        options::{Count, HeaderMode, KeyErrorPolicy},
        responder::{RejectionInfo, RejectionKind, RejectionResponder, TextResponder},
    },
    registry::{
        Admitted, Ban, Client, LimitSource, LimitedClient, NamespaceRefusals, Policies, PolicyInfo,
        PublishedLimit, Refusals, Refused, Registry, RegistryBuilder, WindowLimit,
    },
    store::{Backend, BackendBuilder, Local, storage::backend::Custom},
};

/// A backend of your own, from one method. [`Custom::new`] takes it.
pub mod storage {
    pub use crate::store::storage::{CheckError, Storage, StorageError, Update, Write, check};
}

/// What the attribute's expansion calls. Not public API: the macro's version is pinned.
#[doc(hidden)]
pub mod __private {
    pub use actix_trypema_macros::__rate_limit_expand;
    pub use actix_web::Error;
    pub use inventory;

    #[cfg(feature = "utoipa")]
    pub use crate::policy::operation_name::{Probe, Undocumented};
    pub use crate::{
        http::guard::{
            args::{
                Amount, AnyAmount, KeyValue, MaybeUnsigned, Plan, Unsigned, key_of,
                optional_key_of, plan_of,
            },
            handler::{Guarded, HandlerGuard, RawRequest},
            values::{check_cost, check_limit, custom_on_error, exclude, extractor, responder},
        },
        limit::{Anchor, Rule, RuleKind},
        policy::{
            policy::{OnError, Policy},
            request::Args,
            site::{KeySpec, Linked, Site, SiteState},
        },
    };
}
