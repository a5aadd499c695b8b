//! The attribute from edition 2021, with the dependency renamed and every lint on.
#![deny(warnings, missing_docs, clippy::pedantic)]
#![forbid(unsafe_code, unreachable_code, unused_variables)]

use actix_web::{web, Error, HttpResponse, Responder};
use limiter::rate_limit;

/// `missing_docs` fails the build unless this comment is kept.
#[rate_limit(namespace = "a", per_minute = 1, key = global, headers = ietf, on_error = fallback)]
#[rate_limit(namespace = "b", per_hour = 9, key = arg(name), cost = arg(name.len()), count = failures)]
pub async fn greet(name: web::Path<String>) -> impl Responder {
    let cell = std::cell::RefCell::new(name.into_inner());
    cell.borrow_mut().push('!');
    cell.take()
}

/// A body that never reaches its end.
///
/// # Errors
///
/// Always.
#[rate_limit(namespace = "c", limit = 5, window = "90s", key = header("x-key"), block_for = "1m")]
pub async fn diverge() -> Result<HttpResponse, Error> {
    loop {
        actix_web::rt::task::yield_now().await;
        "x".parse::<u8>().map_err(actix_web::error::ErrorBadRequest)?;
    }
}

#[cfg(test)]
#[actix_web::test]
async fn the_limit_is_enforced() {
    use actix_web::{test, App};

    let app = test::init_service(App::new().route("/{name}", web::get().to(greet))).await;
    for status in [200, 429] {
        let request = test::TestRequest::get().uri("/you").to_request();
        assert_eq!(test::call_service(&app, request).await.status(), status);
    }
}
