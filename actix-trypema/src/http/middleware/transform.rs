use std::{fmt, pin::Pin, sync::Arc};

use actix_web::{
    Error,
    body::{EitherBody, MessageBody},
    dev::{Service, ServiceRequest, ServiceResponse, Transform},
};

use super::service::LimiterService;
use crate::{
    error::ClientError,
    policy::http_limiter::HttpLimiter,
    registry::{Client, Limiters},
};

/// A rate limit for an app, a scope or a resource.
///
/// Clones share their counts, and charge a request once however many of them it passes.
///
/// ```
/// use actix_trypema::{Limit, Local, TrypemaLimiter, extract::PeerIp};
///
/// let limiter = TrypemaLimiter::builder(Local::default())
///     .namespace("ip")
///     .extractor(PeerIp::default())
///     .limit(Limit::per_minute(60))
///     .build()?;
/// let app = actix_web::App::new().wrap(limiter.clone());
/// # Ok::<_, actix_trypema::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct TrypemaLimiter(pub(in crate::http) Arc<HttpLimiter>);

impl TrypemaLimiter {
    /// One client of this limiter, by its plain key. An address may be in any spelling.
    ///
    /// # Errors
    ///
    /// If no request could have the key.
    pub fn client(&self, key: &str) -> Result<Client, ClientError> {
        Client::new(Limiters { for_code: Vec::new(), for_requests: vec![Arc::clone(&self.0)] }, key)
    }
}

impl fmt::Debug for TrypemaLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TrypemaLimiter").field(&self.0.policy.budget.namespace).finish()
    }
}

impl<S, B> Transform<S, ServiceRequest> for TrypemaLimiter
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse<EitherBody<B>>;
    type Error = Error;
    type Transform = LimiterService<S>;
    type InitError = ();
    type Future = Pin<Box<dyn Future<Output = Result<Self::Transform, ()>>>>;

    fn new_transform(&self, service: S) -> Self::Future {
        Box::pin(LimiterService::new(Arc::clone(&self.0), service))
    }
}
