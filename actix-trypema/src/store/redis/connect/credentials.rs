//! A user and password that come from the app's callback, as rotating tokens do.

use std::{error::Error, sync::Arc, time::Duration};

use futures_util::{
    FutureExt, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use redis::{BasicAuth, ErrorKind, RedisError, RedisResult, StreamingCredentialsProvider};

/// How often an open connection logs in again. Azure closes one whose token has expired.
const RENEW_AFTER: Duration = Duration::from_mins(1);

#[derive(Clone)]
pub struct Credentials(Arc<dyn Fn() -> BoxFuture<'static, RedisResult<BasicAuth>> + Send + Sync>);

impl Credentials {
    pub fn new<F>(callback: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<BasicAuth, Box<dyn Error + Send + Sync>>> + Send + 'static,
    {
        let failed = |error: Box<dyn Error + Send + Sync>| {
            let kind = ErrorKind::InvalidClientConfig;
            RedisError::from((kind, "the `credentials` callback failed", error.to_string()))
        };
        Self(Arc::new(move || callback().map(move |result| result.map_err(failed)).boxed()))
    }
}

impl StreamingCredentialsProvider for Credentials {
    fn subscribe(&self) -> BoxStream<'static, RedisResult<BasicAuth>> {
        let next = async |(this, pause): (Self, Duration)| {
            tokio::time::sleep(pause).await;
            Some((this.0().await, (this, RENEW_AFTER)))
        };
        stream::unfold((self.clone(), Duration::ZERO), next).boxed()
    }
}
