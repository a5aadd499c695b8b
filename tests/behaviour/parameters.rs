//! `Registry` and `ClientIp` as parameters, and the library's errors as responses.

use std::{sync::Arc, time::Duration};

use actix_trypema::{
    ErrorInfo, Limit, Local, Registry, RejectionInfo, RejectionResponder,
    extract::{ClientIp, RealIp, TrustedProxies},
    rate_limit,
};
use actix_trypema_suite::{Fixture, OnCustom, TestApp, from, get};
use actix_web::{App, HttpResponse, HttpResponseBuilder, get, web};

#[get("/{namespace}")]
async fn reset(
    namespace: web::Path<String>,
    ip: ClientIp,
    registry: Registry,
) -> actix_web::Result<String> {
    registry.client(&namespace, ip.as_str())?.block(Duration::from_secs(1)).await?;
    registry.unban(ip.as_str()).await?;
    Ok(ip.to_string())
}

#[actix_web::test]
async fn a_handler_gets_the_registry_in_any_form_and_the_address_that_it_finds() {
    let registry = Registry::builder()
        .backend("default", Local::default())
        .limit("parameters", Limit::per_day(9));
    let proxies = TrustedProxies::new(["10.0.0.1"]).unwrap();
    let registry = registry.client_ip(RealIp::xff(proxies)).build().unwrap();
    for app in [
        App::new().app_data(registry.clone()),
        App::new().app_data(web::Data::new(registry.clone())),
        App::new().app_data(Arc::new(registry.clone())),
    ] {
        let app = TestApp::new(app.service(reset)).await;
        let forwarded =
            |client| from("10.0.0.1", "/parameters").insert_header(("x-forwarded-for", client));
        assert_eq!(app.send(forwarded("[2001:DB8::7]:443")).await.body, "2001:db8::/64");
        assert_eq!(app.send(forwarded("nonsense")).await.status, 400);
        let unknown = app.get("/unknown").await;
        assert_eq!((unknown.status, &*unknown.body), (500, "Internal Server Error"));
    }
}

#[rate_limit(namespace = "parameters-errors", per_day = 9, key = header("user"), on_error = fail_closed)]
#[get("/limited")]
async fn limited() -> &'static str {
    ""
}

/// The bodies of a 400, a 403 and a 503.
async fn errors(responder: impl RejectionResponder) -> [String; 3] {
    let fixture = OnCustom::default();
    let registry =
        Registry::builder().backend("default", fixture.backend(60).await).responder(responder);
    let registry = registry.limit("parameters", Limit::per_day(9)).build().unwrap();
    registry.ban("192.0.2.1", Duration::from_hours(1)).await.unwrap();
    let app = TestApp::with(&registry, (limited, reset)).await;
    let (no_key, banned) =
        (app.get("/limited").await, app.send(from("192.0.2.1", "/limited")).await);
    let _outage = fixture.refuse_writes();
    let unavailable = app.send(get("/limited").insert_header(("user", "ann"))).await;
    assert_eq!([no_key.status, banned.status, unavailable.status], [400, 403, 503]);
    assert_eq!((unavailable.retry_after(), app.get("/parameters").await.status), (Some(1), 503));
    [no_key.body, banned.body, unavailable.body]
}

struct Terse;

impl RejectionResponder for Terse {
    fn respond(&self, _: &RejectionInfo, mut builder: HttpResponseBuilder) -> HttpResponse {
        builder.finish()
    }

    fn respond_to_error(
        &self,
        info: &ErrorInfo,
        mut builder: HttpResponseBuilder,
    ) -> Option<HttpResponse> {
        Some(builder.body(info.kind.as_str()))
    }
}

#[actix_web::test]
async fn a_responder_can_write_the_librarys_own_errors() {
    assert_eq!(errors(Terse).await, ["invalid_key", "banned", "unavailable"]);
    assert_eq!(errors(actix_trypema::TextResponder).await[1], "This address is banned");
}

#[cfg(feature = "json")]
#[actix_web::test]
async fn the_json_responders_write_them_as_json() {
    let parse = |body: String| serde_json::from_str::<serde_json::Value>(&body).unwrap();
    let json = errors(actix_trypema::JsonResponder).await.map(parse);
    assert_eq!(json.each_ref().map(|it| &it["error"]), ["invalid_key", "banned", "unavailable"]);
    assert_eq!(json[0]["message"], "the user header is missing or empty");
    let problems = errors(actix_trypema::ProblemResponder).await.map(parse);
    assert_eq!(problems.each_ref().map(|it| &it["status"]), [400, 403, 503]);
}
