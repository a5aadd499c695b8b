use std::{pin::Pin, sync::Arc};

use actix_web::{HttpRequest, dev::ServiceRequest};
use smallvec::SmallVec;

use super::{allow::AllowList, extract::KeyExtractor, options::KeyErrorPolicy};
use crate::limit::Limit;

pub type RequestFn<T> = Arc<dyn Fn(&ServiceRequest) -> T + Send + Sync>;
type LimitFn = Arc<dyn Fn(&ServiceRequest, &str) -> u64 + Send + Sync>;
pub type Lookup = Pin<Box<dyn Future<Output = actix_web::Result<Args>>>>;

/// How a limiter reads a request: whether it is counted, against whom, and for how much.
#[derive(Clone, Default)]
pub struct RequestOptions {
    /// `None` where the key is one of the handler's arguments.
    pub extractor: Option<Arc<dyn KeyExtractor>>,
    /// Whether it counts by its registry's `client_ip`.
    pub key_is_ip: bool,
    pub per_route: bool,
    pub on_key_error: KeyErrorPolicy,
    /// Whether refused clients are listed by their plain keys.
    pub shows_keys: bool,
    pub lookup: Option<Arc<dyn Fn(HttpRequest) -> Lookup + Send + Sync>>,
    pub limit_fn: Option<LimitFn>,
    pub cost_fn: Option<RequestFn<u64>>,
    pub excludes: Vec<RequestFn<bool>>,
    pub allowed: AllowList,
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
