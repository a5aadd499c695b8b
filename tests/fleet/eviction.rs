//! Redis evicts some of a client's keys, and not the others.

use std::sync::Arc;

use actix_trypema::{BackendErrorPolicy, ErrorAction, Local, Strategy, trypema::RateLimit};
use actix_trypema_suite::{TestApp, on_shared_backends, sleep_ms};
use futures_util::future::join_all;

use crate::Shared;

on_shared_backends!(a_client_recovers_its_exact_limit_under_every_policy);

async fn a_client_recovers_its_exact_limit_under_every_policy(fixture: impl Shared) {
    let reject = ErrorAction::Reject { status: actix_web::http::StatusCode::BAD_GATEWAY };
    let policies = [
        BackendErrorPolicy::FailOpen,
        BackendErrorPolicy::FailClosed,
        BackendErrorPolicy::Fallback(
            Local::new(actix_trypema::trypema::WindowSize::seconds_or_panic(2)).unwrap(),
        ),
        BackendErrorPolicy::Custom(Arc::new(move |_| reject)),
    ];
    let absolute = (1..16).map(|evicted| (Strategy::Absolute, evicted));
    let suppressed = [1, 2, 4, 16, 32, 63].map(|evicted| (Strategy::Suppressed, evicted));

    let check = async |(strategy, evicted): (Strategy, usize)| {
        let namespace = format!("evicted-{evicted}");
        let limiter = (fixture.limiter(2).await)
            .namespace(&namespace)
            .strategy(strategy)
            .rate(RateLimit::per_second_or_panic(1.5))
            .on_backend_error(policies[evicted % 4].clone());
        let app = TestApp::behind(&limiter.build().unwrap()).await;
        assert_eq!(app.admitted("/", 4).await, 3);
        for (bit, part) in ["h", "a", "t", "w", "hd", "d"].iter().enumerate() {
            if evicted & (1 << bit) != 0 {
                let strategy = strategy.as_str();
                fixture.run::<()>(&format!(
                    "DEL actix-trypema.v1.2s:{namespace}_203.0.113.7:{strategy}:{part}"
                ));
            }
        }
        // It stays active, so no sweep can be what heals it. Its next refusal does.
        sleep_ms(1100).await;
        assert!(app.admitted("/", 6).await <= 4);
        sleep_ms(2100).await;
        assert_eq!(app.admitted("/", 7).await, 3, "{strategy:?} {evicted:06b}");
    };
    join_all(absolute.chain(suppressed).map(check)).await;
}
