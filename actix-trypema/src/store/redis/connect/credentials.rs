//! A user and password that come from the app's callback, as rotating tokens do.

use std::{
    error::Error,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, Shared},
    stream::{self, BoxStream},
};
use redis::{BasicAuth, ErrorKind, RedisError, RedisResult, StreamingCredentialsProvider};

use crate::sync::lock;

/// How often an open connection logs in again. Azure closes one whose token has expired.
const RENEW_AFTER: Duration = Duration::from_secs(60);
/// For how long connections share one answer of the callback, and how long that may take.
const SHARED_FOR: Duration = Duration::from_secs(30);
const FETCH_TIMEOUT: Duration = Duration::from_secs(15);

type Fetch = BoxFuture<'static, RedisResult<BasicAuth>>;

#[derive(Clone)]
pub struct Credentials {
    callback: Arc<dyn Fn() -> Fetch + Send + Sync>,
    latest: Arc<Mutex<Option<Latest>>>,
}

struct Latest {
    fetch: Shared<Fetch>,
    started: Instant,
}

impl Credentials {
    pub fn new<F>(callback: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<BasicAuth, Box<dyn Error + Send + Sync>>> + Send + 'static,
    {
        let failed = |error: Box<dyn Error + Send + Sync>| {
            let kind = ErrorKind::InvalidClientConfig;
            RedisError::from((kind, "the `credentials` callback failed", error.to_string()))
        };
        let fetch = move || {
            let answer = tokio::time::timeout(FETCH_TIMEOUT, callback());
            answer.map(move |it| it.unwrap_or_else(|late| Err(late.into())).map_err(failed)).boxed()
        };
        Self { callback: Arc::new(fetch), latest: Arc::default() }
    }

    pub fn fetch(&self) -> Shared<Fetch> {
        let mut latest = lock(&self.latest);
        latest.take_if(|it| {
            it.started.elapsed() > SHARED_FOR || it.fetch.peek().is_some_and(Result::is_err)
        });
        let new = || Latest { fetch: (self.callback)().shared(), started: Instant::now() };
        latest.get_or_insert_with(new).fetch.clone()
    }

    /// For credentials that Redis has refused.
    pub fn forget(&self) {
        lock(&self.latest).take_if(|it| it.fetch.peek().is_some());
    }
}

impl StreamingCredentialsProvider for Credentials {
    fn subscribe(&self) -> BoxStream<'static, RedisResult<BasicAuth>> {
        let next = async |(this, pause): (Self, Duration)| {
            tokio::time::sleep(pause).await;
            Some((this.fetch().await, (this, RENEW_AFTER)))
        };
        stream::unfold((self.clone(), Duration::ZERO), next).boxed()
    }
}
