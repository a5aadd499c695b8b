//! This library, through each of its entry points.

use std::{net::Ipv4Addr, sync::Arc, time::Duration};

use actix_trypema::{
    ActualCost, Backend, Client, Count, HeaderMode, Limit, Registry, RegistryBuilder,
    TrypemaLimiter, TrypemaLimiterBuilder,
    extract::{Header, PeerIp, RealIp, TrustedProxies},
    rate_limit,
    trypema::RateLimit,
};
use actix_web::{HttpRequest, HttpResponse, http::Method, web};

use crate::{
    load::{Key, Load, Options, PROXY},
    subject::{HIGH, Setup, Subject, empty, limit},
};

pub async fn setup(subject: Subject, load: Load, backend: impl Backend) -> Setup {
    let registry = registry(load, backend.clone()).await;
    if subject == Subject::Attribute {
        grant(load, |address| registry.client("bench", address).unwrap()).await;
        return attribute(load, registry);
    }
    if let Options::Stack(count) = load.options {
        let [a, b, c, d] = ["w", "x", "y", "z"].map(|name| middleware(load, backend.clone(), name));
        return Arc::new(move |app| {
            let resource =
                web::resource("/").to(empty).wrap(a.clone()).wrap(b.clone()).wrap(c.clone());
            _ = if count == 3 {
                app.service(resource)
            } else {
                app.service(resource.wrap(d.clone()))
            };
        });
    }
    let limiter = match load.bans + load.others {
        0 if load.has_hook => configure(load, registry.middleware_builder("wrapped").unwrap()),
        0 => middleware(load, backend, "wrapped"),
        _ => registry
            .middleware_builder("wrapped")
            .unwrap()
            .headers(HeaderMode::Off)
            .build()
            .unwrap(),
    };
    grant(load, |address| limiter.client(address).unwrap()).await;
    if subject == Subject::Spend {
        return spend(load, &limiter);
    }
    Arc::new(move |app| {
        let resource = web::resource("/").wrap(limiter.clone());
        app.service(if load.options == Options::Reserve {
            resource.to(settle)
        } else {
            resource.to(empty)
        });
    })
}

async fn grant(load: Load, client: impl Fn(&str) -> Client) {
    for number in (0..load.clients).filter(|_| load.options == Options::Credit) {
        client(&load.address(number).to_string()).grant("bench", HIGH, None).await.unwrap();
    }
}

fn behind_proxy() -> RealIp {
    RealIp::xff(TrustedProxies::new([PROXY]).unwrap())
}

async fn settle(cost: ActualCost) -> HttpResponse {
    cost.set(3);
    empty().await
}

macro_rules! handlers {
    ($($name:ident($($parameter:ident: $kind:ty)?): $($option:ident = $value:expr),*;)*) => {$(
        #[rate_limit(namespace = "bench", $($option = $value),*)]
        async fn $name($($parameter: $kind)?) -> HttpResponse {
            HttpResponse::Ok().finish()
        }
    )*};
}

handlers! {
    by_address(): per_hour = HIGH, headers = off;
    by_header(): per_hour = HIGH, headers = off, key = header("x-api-key");
    default(): per_hour = HIGH;
    remaining(): per_hour = HIGH, remaining_header = true;
    brief(): per_second = HIGH, headers = off;
    bucket(): per_hour = HIGH, burst = HIGH, headers = off;
    plan(): limit = arg(Limit::per_hour(HIGH)), headers = off;
    queue(): per_hour = HIGH, max_delay = "1s", headers = off;
    month(): per_month = HIGH, headers = off;
    credit(): per_month = 0, headers = off;
    refusing(): per_hour = 1, headers = off;
    windows(): per_minute = HIGH, per_hour = HIGH, per_day = HIGH, block_for = "1m", headers = off;
    computed(method: Method): per_hour = arg(HIGH - 3 + method.as_str().len() as u64), cost = arg(method.as_str().len()), headers = off;
    failures(): per_hour = HIGH, count = failures, headers = off;
    concurrent(): per_hour = HIGH, concurrent = 1000, headers = off;
}

#[rate_limit(namespace = "bench", per_hour = HIGH, cost = reserve(10), headers = off)]
async fn reserving(cost: ActualCost) -> HttpResponse {
    settle(cost).await
}

#[rate_limit(namespace = "a", per_hour = HIGH, headers = off)]
#[rate_limit(namespace = "b", per_hour = HIGH, headers = off)]
#[rate_limit(namespace = "c", per_hour = HIGH, headers = off)]
async fn stacked() -> HttpResponse {
    empty().await
}

#[rate_limit(namespace = "a", per_hour = HIGH, headers = off)]
#[rate_limit(namespace = "b", per_hour = HIGH, headers = off)]
#[rate_limit(namespace = "c", per_hour = HIGH, headers = off)]
#[rate_limit(namespace = "d", per_hour = HIGH, headers = off)]
async fn four_stacked() -> HttpResponse {
    empty().await
}

pub async fn registry(load: Load, backend: impl Backend) -> Registry {
    let mut builder =
        Registry::builder().backend("default", backend).limit("wrapped", Limit::per_hour(HIGH));
    if load.key == Key::Forwarded {
        builder = builder.client_ip(behind_proxy());
    }
    if load.has_hook {
        builder = builder.on_charge(|charge| _ = std::hint::black_box(charge));
    }
    let other =
        |builder: RegistryBuilder, number| builder.limit(format!("n{number}"), Limit::per_hour(9));
    let registry = (0..load.others).fold(builder, other).build().unwrap();
    // As in a public list of abusive networks: single addresses, and ranges of many sizes.
    let mut random = fastrand::Rng::with_seed(1);
    for number in 0..load.bans {
        let address = Ipv4Addr::from(random.u32(0x0B00_0000..0xC000_0000));
        let length = if number % 2 == 0 { 32 } else { random.u8(16..=30) };
        registry.ban(&format!("{address}/{length}"), Duration::from_hours(1)).await.unwrap();
    }
    registry
}

fn attribute(load: Load, registry: Registry) -> Setup {
    let others: Vec<_> = (0..load.others.min(9)).map(|_| Registry::default()).collect();
    Arc::new(move |app| {
        let _alive = &others;
        let resource = web::resource("/");
        app.app_data(registry.clone()).service(match load.options {
            Options::HeadersOff if load.key == Key::Header => resource.to(by_header),
            Options::HeadersOff => resource.to(by_address),
            Options::Default => resource.to(default),
            Options::Remaining => resource.to(remaining),
            Options::Refused => resource.to(refusing),
            Options::Windows => resource.to(windows),
            Options::Computed => resource.to(computed),
            Options::Failures => resource.to(failures),
            Options::Reserve => resource.to(reserving),
            Options::Concurrent => resource.to(concurrent),
            Options::Stack(3) => resource.to(stacked),
            Options::Stack(_) => resource.to(four_stacked),
            Options::Brief => resource.to(brief),
            Options::Bucket => resource.to(bucket),
            Options::Plan => resource.to(plan),
            Options::Queue => resource.to(queue),
            Options::Month => resource.to(month),
            Options::Credit => resource.to(credit),
        });
    })
}

fn middleware(load: Load, backend: impl Backend, namespace: &str) -> TrypemaLimiter {
    configure(load, TrypemaLimiter::builder(backend).namespace(namespace))
}

fn configure(load: Load, limiter: TrypemaLimiterBuilder<impl Backend>) -> TrypemaLimiter {
    if load.options == Options::Plan {
        let lookup = |request: HttpRequest| async move {
            Ok((request.peer_addr().unwrap().ip(), Limit::per_hour(HIGH)))
        };
        return limiter.headers(HeaderMode::Off).lookup(lookup).build().unwrap();
    }
    let limiter = limiter.limit(Limit::per_hour(limit(load)));
    let limiter = match load.key {
        Key::Header => limiter.extractor(Header::new("x-api-key").unwrap()),
        Key::Forwarded => limiter.extractor(behind_proxy()),
        Key::Ipv4 | Key::Ipv6 => limiter.extractor(PeerIp::default()),
    };
    let has_headers = matches!(load.options, Options::Default | Options::Remaining);
    let limiter = if has_headers { limiter } else { limiter.headers(HeaderMode::Off) };
    let limiter = match load.options {
        Options::HeadersOff
        | Options::Default
        | Options::Refused
        | Options::Stack(_)
        | Options::Plan => limiter,
        Options::Brief => limiter.limit(Limit::per_second(HIGH)),
        Options::Bucket => limiter.limit(Limit::per_hour(HIGH).burst(HIGH)),
        Options::Queue => limiter.max_delay(Duration::from_secs(1)),
        Options::Month => limiter.limit(Limit::per_month(HIGH)),
        Options::Credit => limiter.limit(Limit::per_month(0)),
        Options::Remaining => limiter.remaining_header(true),
        Options::Windows => limiter
            .limit(Limit::per_minute(HIGH).and(Limit::per_hour(HIGH)).and(Limit::per_day(HIGH)))
            .block_for(Duration::from_secs(60)),
        Options::Computed => limiter
            .rate_fn(|_, _| RateLimit::per_hour_or_panic(HIGH as f64))
            .cost_fn(|request| request.method().as_str().len() as u64),
        Options::Failures => limiter.count(Count::Failures),
        Options::Reserve => limiter.reserve_fn(|_| 10),
        Options::Concurrent => limiter.concurrent(1000),
    };
    limiter.build().unwrap()
}

fn spend(load: Load, limiter: &TrypemaLimiter) -> Setup {
    let clients =
        (0..load.clients).map(|client| limiter.client(&load.address(client).to_string()).unwrap());
    // Leaked, so that the handler pays for no reference count.
    let clients: &[_] = clients.collect::<Vec<_>>().leak();
    Arc::new(move |app| {
        app.service(web::resource("/").to(move |request: HttpRequest| {
            let client = &clients[load.client_at(request.peer_addr().unwrap().ip())];
            async move {
                match client.spend(1).await {
                    Ok(_) => HttpResponse::Ok().finish(),
                    Err(_) => HttpResponse::TooManyRequests().finish(),
                }
            }
        }));
    })
}
