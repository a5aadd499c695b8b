//! By user when logged in, and else by address.

use actix_trypema::{
    Registry,
    extract::{Header, Or, RealIp, TrustedProxies},
    rate_limit,
};
use actix_trypema_suite::{Fixture, TestApp, from, on_every_backend, per_minute, used};
use actix_web::{HttpRequest, HttpResponse, get, web};

on_every_backend!(a_user_has_one_budget_anywhere_and_a_guest_that_of_its_address);

fn user(request: &HttpRequest) -> Option<&str> {
    request.headers().get("user")?.to_str().ok()
}

#[rate_limit(namespace = "visitors", per_minute = 2, key = arg_or_ip(user(&request)))]
#[get("/attribute")]
async fn visit(request: HttpRequest) -> &'static str {
    ""
}

async fn a_user_has_one_budget_anywhere_and_a_guest_that_of_its_address(fixture: impl Fixture) {
    let registry = Registry::builder().backend("default", fixture.backend(60).await);
    let registry = registry
        .client_ip(RealIp::xff(TrustedProxies::new(["10.0.0.1"]).unwrap()))
        .build()
        .unwrap();
    let extractor = Or::new(Header::new("user").unwrap(), registry.client_ip());
    let limiter =
        fixture.limiter(60).await.extractor(extractor).rate(per_minute(2)).build().unwrap();
    let wrapped = web::resource("/middleware").wrap(limiter.clone()).to(HttpResponse::Ok);
    let app = TestApp::with(&registry, (visit, wrapped)).await;
    for path in ["/attribute", "/middleware"] {
        for (user, address, status) in [
            (Some("alice"), "192.0.2.1", 200),
            (Some("alice"), "192.0.2.2", 200),
            (Some("alice"), "192.0.2.3", 429),
            (Some("192.0.2.1"), "192.0.2.9", 200),
            (None, "192.0.2.1", 200),
            (None, "192.0.2.1", 200),
            (None, "192.0.2.1", 429),
            (None, "2001:db8::1", 200),
        ] {
            let request = from("10.0.0.1", path).insert_header(("x-forwarded-for", address));
            let request =
                user.into_iter().fold(request, |it, user| it.insert_header(("user", user)));
            assert_eq!(app.send(request).await.status, status, "{path} {user:?} {address}");
        }
    }
    for (key, expected) in [("alice", 2), ("2001:db8::2", 1)] {
        assert_eq!(used(&registry.client("visitors", key).unwrap()).await, expected);
        assert_eq!(used(&limiter.client(key).unwrap()).await, expected);
    }
}
