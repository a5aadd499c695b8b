//! actix-governor and actix-extensible-rate-limit.

use std::{sync::Arc, time::Duration};

use actix_extensible_rate_limit::{
    RateLimiter,
    backend::{SimpleInputFunctionBuilder, memory::InMemoryBackend, redis::RedisBackend},
};
use actix_governor::{Governor, GovernorConfigBuilder, SimpleKeyExtractionError};
use actix_web::{dev::ServiceRequest, web};

use crate::{
    load::{Key, Load, Options},
    subject::{Setup, empty, limit},
};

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

pub fn governor(load: Load) -> Setup {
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
        Load { options: Options::Remaining, .. } => wrapped!(builder.use_headers()),
        Load { key: Key::Header, .. } => wrapped!(builder.key_extractor(Token)),
        _ => wrapped!(builder),
    }
}

fn extensible<B>(load: Load, backends: [B; 4]) -> Setup
where
    B: actix_extensible_rate_limit::backend::SimpleBackend + Send + Sync + 'static,
    B::Error: Into<actix_web::Error> + std::fmt::Display + 'static,
{
    let limiter = move |index: usize| {
        let input = SimpleInputFunctionBuilder::new(Duration::from_secs(3600), limit(load));
        let input = match load.key {
            Key::Header => input.custom_fn(|request| Ok(token(request))),
            Key::Forwarded => input.real_ip_key(),
            _ => input.peer_ip_key(),
        };
        let limiter = RateLimiter::builder(backends[index].clone(), input.build());
        if load.options == Options::Remaining { limiter.add_headers() } else { limiter }.build()
    };
    Arc::new(move |app| {
        let resource = web::resource("/").to(empty).wrap(limiter(0));
        match load.options {
            Options::Stack(3) => app.service(resource.wrap(limiter(1)).wrap(limiter(2))),
            Options::Stack(_) => {
                app.service(resource.wrap(limiter(1)).wrap(limiter(2)).wrap(limiter(3)))
            }
            _ => app.service(resource),
        };
    })
}

pub fn extensible_in_process(load: Load) -> Setup {
    extensible(load, [(); 4].map(|()| InMemoryBackend::builder().with_gc_interval(None).build()))
}

pub async fn extensible_on_redis(load: Load, url: &str, prefix: &str) -> Setup {
    let connection = peer_redis::Client::open(url).unwrap().get_connection_manager().await.unwrap();
    let backend = |index| {
        RedisBackend::builder(connection.clone())
            .key_prefix(Some(&format!("{prefix}{index}")))
            .build()
    };
    extensible(load, ["", "b", "c", "d"].map(backend))
}
