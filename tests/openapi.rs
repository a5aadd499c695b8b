//! The 429 and the limit are on every limited operation, and on no other.
#![expect(dead_code, reason = "the handlers only need to be linked")]

use actix_trypema::{HeaderMode, Limit, Registry, openapi::RateLimits, rate_limit};
use actix_web::{get, post};
use serde_json::{Value, json};
use utoipa::{Modify, OpenApi};

#[rate_limit(namespace = "ip", per_second = 9, headers = off)]
#[rate_limit(namespace = "plan", per_month = arg(plan.len()), concurrent = 2, headers = github)]
#[utoipa::path(responses((status = 429, description = "Over the plan.")))]
#[post("/above")]
async fn above(plan: String) -> String {
    plan
}

#[utoipa::path(operation_id = "renamed")]
#[get("/below")]
#[rate_limit(namespace = "tuned", limit = configured)]
async fn below() -> String {
    String::new()
}

#[rate_limit(namespace = "shadow", per_minute = 1, permissive = true)]
#[utoipa::path(get, path = "/above")]
async fn shadow() -> String {
    String::new()
}

/// It is not documented, and has the name of an unlimited one that is.
#[rate_limit(namespace = "twin", per_minute = 1)]
#[get("/twin")]
async fn health() -> String {
    String::new()
}

#[rate_limit(namespace = "api", per_minute = 5)]
mod api {
    use actix_web::get;

    #[utoipa::path]
    #[get("/list")]
    pub async fn list() -> String {
        String::new()
    }

    #[rate_limit(skip)]
    #[utoipa::path]
    #[get("/health")]
    pub async fn health() -> String {
        String::new()
    }
}

mod open {
    use actix_web::get;

    #[utoipa::path]
    #[get("/open")]
    pub async fn list() -> String {
        String::new()
    }
}

#[derive(OpenApi)]
#[openapi(paths(api::list, api::health))]
struct Nested;

#[derive(OpenApi)]
#[openapi(paths(above, below, shadow, open::list), nest((path = "/v1", api = Nested)), modifiers(&RateLimits))]
struct Api;

/// Each limited operation, with its limits and the names of its 429's headers.
fn limited(api: &utoipa::openapi::OpenApi) -> Value {
    let (api, mut found) = (serde_json::to_value(api).unwrap(), json!({}));
    for (path, item) in api["paths"].as_object().unwrap() {
        for (method, operation) in item.as_object().unwrap() {
            let headers = operation["responses"]["429"]["headers"].as_object();
            assert_eq!(headers.is_some(), operation["x-rate-limits"].is_array());
            if let Some(headers) = headers {
                let names = headers.keys().map(|name| name.trim_start_matches("x-ratelimit-"));
                found[format!("{method} {path}")] =
                    json!([operation["x-rate-limits"], names.collect::<Vec<_>>().join(" ")]);
            }
        }
    }
    found
}

#[test]
fn attributes_are_shown_as_written() {
    let api = Api::openapi();
    assert_eq!(
        limited(&api),
        json!({
            "post /above": [["ip: 9/1s", "plan: varies/month, 2 at once"], "retry-after limit remaining reset"],
            "get /below": [["tuned: as configured"], "retry-after limit"],
            "get /v1/list": [["api: 5/1m"], "retry-after limit"],
        })
    );
    assert_eq!(
        serde_json::to_value(api).unwrap()["paths"]["/above"]["post"]["responses"]["429"]["description"],
        "Over the plan. Limits: ip: 9/1s; plan: varies/month, 2 at once."
    );
}

#[test]
fn a_registry_gives_its_limits_headers_and_middleware() {
    let registry =
        Registry::builder().headers(HeaderMode::Ietf).limit("api", Limit::per_day(7).utc());
    let registry = registry.limit("site", Limit::per_second(1)).build().unwrap();
    let modifier =
        RateLimits::of(&registry).scope("/health/", &registry.middleware("site").unwrap());
    registry.set_limit("site", Limit::per_second(3)).unwrap();
    let mut api = Nested::openapi();
    modifier.modify(&mut api);
    let headers = "ratelimit ratelimit-policy retry-after";
    assert_eq!(
        limited(&api),
        json!({ "get /list": [["api: 7/1day utc"], headers], "get /health": [["site: 3/1s"], headers] })
    );

    let mut api = Nested::openapi();
    RateLimits::of(&Registry::builder().enabled(false).build().unwrap()).modify(&mut api);
    assert_eq!(limited(&api), json!({}));
}

#[test]
fn a_handler_inside_a_function_is_found_by_its_name() {
    #[rate_limit(namespace = "inner", per_hour = 4)]
    #[utoipa::path]
    #[get("/inner")]
    async fn inner() -> String {
        String::new()
    }

    #[derive(OpenApi)]
    #[openapi(paths(inner), modifiers(&RateLimits))]
    struct Api;
    assert_eq!(
        limited(&Api::openapi()),
        json!({ "get /inner": [["inner: 4/1h"], "retry-after limit"] })
    );
}
