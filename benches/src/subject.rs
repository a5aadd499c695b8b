//! Each limiter around the same empty handler, with the same key and the same headers.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use actix_extensible_rate_limit::{
    RateLimiter,
    backend::{SimpleInputFunctionBuilder, memory::InMemoryBackend, redis::RedisBackend},
};
use actix_governor::{Governor, GovernorConfigBuilder, SimpleKeyExtractionError};
use actix_trypema::{
    Backend, HeaderMode, Hybrid, Local, Redis, Registry, TrypemaLimiter, derived_key,
    extract::{Header, PeerIp},
    rate_limit,
    trypema::{RateLimit, RateLimitDecision, WindowSize, redis::RedisKey},
};
use actix_web::{
    HttpResponse,
    dev::ServiceRequest,
    web::{self, ServiceConfig},
};

use crate::load::{Key, Load, Store};

/// Puts a route on `/`. Every app configured with one shares its counts.
pub type Setup = Arc<dyn Fn(&mut ServiceConfig) + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Bare,
    Attribute,
    Middleware,
    Governor,
    Extensible,
    /// A handler that calls Trypema's `inc` with a ready key.
    Floor,
}

/// In an hour, so that a refused client stays refused for the whole run.
const HIGH: u64 = 4_000_000_000;
const LOW: u64 = 1;

impl Subject {
    pub const LIMITERS: [Self; 5] =
        [Self::Attribute, Self::Middleware, Self::Governor, Self::Extensible, Self::Floor];

    /// `None` where the subject has nothing like the load's store or headers.
    pub async fn setup(self, load: Load, redis_url: &str) -> Option<Setup> {
        static RUN: AtomicU32 = AtomicU32::new(0);
        let prefix = format!("bench-{}", RUN.fetch_add(1, Relaxed));
        let key = RedisKey::new_or_panic(prefix.clone());
        let hour = WindowSize::hours_or_panic(1);
        let redis =
            async || Redis::connect_with(redis_url, hour, |b| b.prefix(key.clone())).await.unwrap();
        Some(match (self, load.store) {
            (Self::Bare, _) => Arc::new(|app| _ = app.service(web::resource("/").to(empty))),
            (Self::Attribute | Self::Middleware, Store::Local) => {
                self.ours(load, Local::new(hour).unwrap())
            }
            (Self::Attribute | Self::Middleware, Store::Redis | Store::Stalled) => {
                self.ours(load, redis().await)
            }
            (Self::Attribute | Self::Middleware, Store::Hybrid) => self.ours(
                load,
                Hybrid::connect_with(redis_url, hour, |b| b.prefix(key)).await.unwrap(),
            ),
            (Self::Governor, Store::Local) => governor(load),
            (Self::Extensible, Store::Local) => {
                extensible(load, InMemoryBackend::builder().with_gc_interval(None).build())
            }
            (Self::Extensible, Store::Redis) => {
                let client = peer_redis::Client::open(redis_url).unwrap();
                let backend = RedisBackend::builder(client.get_connection_manager().await.unwrap());
                extensible(load, backend.key_prefix(Some(&prefix)).build())
            }
            (Self::Floor, Store::Local) if !load.headers => {
                let backend = Local::new(hour).unwrap();
                floor(load, move |key, rate| {
                    std::future::ready(backend.provider().absolute().inc(key.as_str(), rate, 1))
                })
            }
            _ => return None,
        })
    }

    fn ours(self, load: Load, backend: impl Backend) -> Setup {
        if self == Self::Attribute {
            let registry = Registry::builder().backend("default", backend).build().unwrap();
            return Arc::new(move |app| {
                let resource = web::resource("/");
                app.app_data(registry.clone()).service(match load {
                    Load { refused: true, .. } => resource.to(refusing),
                    Load { headers: true, .. } => resource.to(advertising),
                    Load { key: Key::Header, .. } => resource.to(by_header),
                    _ => resource.to(by_address),
                });
            });
        }
        let limiter = TrypemaLimiter::builder(backend)
            .namespace("bench")
            .rate(rate(load))
            .headers(if load.headers { HeaderMode::Legacy } else { HeaderMode::Off })
            .remaining_header(load.headers);
        let limiter = match load.key {
            Key::Header => limiter.extractor(Header::new("x-api-key").unwrap()),
            _ => limiter.extractor(PeerIp::default()),
        };
        let limiter = limiter.build().unwrap();
        Arc::new(move |app| _ = app.service(web::resource("/").wrap(limiter.clone()).to(empty)))
    }
}

fn limit(load: Load) -> u64 {
    if load.refused { LOW } else { HIGH }
}

fn rate(load: Load) -> RateLimit {
    RateLimit::per_hour_or_panic(limit(load) as f64 + 0.001)
}

async fn empty() -> HttpResponse {
    HttpResponse::Ok().finish()
}

macro_rules! handlers {
    ($($name:ident: $($option:ident = $value:expr),*;)*) => {$(
        #[rate_limit(namespace = "bench", $($option = $value),*)]
        async fn $name() -> HttpResponse {
            HttpResponse::Ok().finish()
        }
    )*};
}

handlers! {
    by_address: per_hour = HIGH, headers = off;
    by_header: per_hour = HIGH, headers = off, key = header("x-api-key");
    advertising: per_hour = HIGH, remaining_header = true;
    refusing: per_hour = LOW, headers = off;
}

fn token(request: &ServiceRequest) -> String {
    request.headers().get("x-api-key").unwrap().to_str().unwrap().to_owned()
}

#[derive(Clone)]
struct Token;

impl actix_governor::KeyExtractor for Token {
    type Key = String;
    type KeyExtractionError = SimpleKeyExtractionError<&'static str>;

    fn extract(&self, request: &ServiceRequest) -> Result<String, Self::KeyExtractionError> {
        Ok(token(request))
    }
}

fn governor(load: Load) -> Setup {
    macro_rules! wrapped {
        ($builder:expr) => {{
            let config = $builder.finish().unwrap();
            Arc::new(move |app| {
                _ = app.service(web::resource("/").wrap(Governor::new(&config)).to(empty))
            })
        }};
    }
    let mut builder = GovernorConfigBuilder::default();
    let burst = u32::try_from(limit(load)).unwrap();
    builder.period(Duration::from_secs(3600) / burst).burst_size(burst);
    match load {
        Load { headers: true, .. } => wrapped!(builder.use_headers()),
        Load { key: Key::Header, .. } => wrapped!(builder.key_extractor(Token)),
        _ => wrapped!(builder),
    }
}

fn extensible<B>(load: Load, backend: B) -> Setup
where
    B: actix_extensible_rate_limit::backend::SimpleBackend + Send + Sync + 'static,
    B::Error: Into<actix_web::Error> + std::fmt::Display + 'static,
{
    Arc::new(move |app| {
        let input = SimpleInputFunctionBuilder::new(Duration::from_secs(3600), limit(load));
        let input = match load.key {
            Key::Header => input.custom_fn(|request| Ok(token(request))),
            _ => input.peer_ip_key(),
        };
        let limiter = RateLimiter::builder(backend.clone(), input.build());
        let limiter = if load.headers { limiter.add_headers() } else { limiter };
        app.service(web::resource("/").wrap(limiter.build()).to(empty));
    })
}

fn floor<F: Future<Output = RateLimitDecision> + 'static>(
    load: Load,
    inc: impl Fn(&'static RedisKey, &'static RateLimit) -> F + Send + Sync + 'static,
) -> Setup {
    let key = |client| {
        let plain = if load.key == Key::Header {
            Load::token(client)
        } else {
            load.address(client).to_string()
        };
        RedisKey::new_or_panic(derived_key("bench", &plain))
    };
    // In the order of their use, so that finding one costs no cache miss.
    let keys: Vec<_> = (0..load.clients).map(|turn| key(load.client(turn.into()))).collect();
    // Leaked, so that the handler pays for no reference count.
    let (keys, rate, inc) = &*Box::leak(Box::new((keys, rate(load), inc)));
    Arc::new(move |app| {
        let turn = &*Box::leak(Box::new(std::cell::Cell::new(0)));
        app.service(web::resource("/").to(move || async move {
            let next = if turn.get() + 1 == keys.len() { 0 } else { turn.get() + 1 };
            match inc(&keys[turn.replace(next)], rate).await {
                RateLimitDecision::Allowed => HttpResponse::Ok().finish(),
                _ => HttpResponse::TooManyRequests().finish(),
            }
        }));
    })
}
