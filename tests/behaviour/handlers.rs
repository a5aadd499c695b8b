//! The attribute on the handlers that people write, with no lint from its expansion.
#![deny(warnings, clippy::pedantic)]

use std::{
    cell::Cell,
    future::{Ready, ready},
    rc::Rc,
};

use actix_trypema::rate_limit;
use actix_trypema_suite::{TestApp, get};
use actix_web::{
    Error, FromRequest, HttpRequest, HttpResponse, Responder,
    dev::{HttpServiceFactory, Payload, ServiceRequest},
    error::{ErrorImATeapot, PayloadError},
    get,
    http::Method,
    post, route, routes, scope,
    test::TestRequest,
    web,
};
use futures_util::{StreamExt, stream};

/// Asserts that the first request gets `body`, and the second a refusal.
pub async fn limited_to_one(
    service: impl HttpServiceFactory + 'static,
    request: impl Fn() -> TestRequest,
    body: &str,
) {
    let app = TestApp::fresh(service).await;
    let reply = app.send(request()).await;
    assert_eq!((reply.status, &*reply.body, reply.limit()), (200, body, Some(1)));
    assert_eq!(app.send(request()).await.status, 429);
}

fn post(path: &str) -> TestRequest {
    get(path).method(Method::POST)
}

macro_rules! above_and_below {
    ($($test:ident: $(#[$route:meta])*;)*) => {$(
        #[actix_web::test]
        async fn $test() {
            #[rate_limit(namespace = "above", per_minute = 1)]
            $(#[$route])*
            async fn above() -> impl Responder {
                "above"
            }

            $(#[$route])*
            #[rate_limit(namespace = "below", per_minute = 1)]
            async fn below() -> impl Responder {
                "below"
            }

            limited_to_one(above, || get("/"), "above").await;
            limited_to_one(below, || get("/"), "below").await;
        }
    )*};
}

above_and_below! {
    around_get: #[get("/")];
    around_route: #[route("/", method = "GET", method = "POST")];
    around_routes: #[routes] #[get("/")] #[post("/other")];
}

#[scope("/api")]
mod api {
    use actix_trypema::rate_limit;
    use actix_web::{Responder, get};

    /// Documented, and public.
    #[rate_limit(namespace = "scoped", per_minute = 1)]
    #[get("/scoped")]
    pub async fn scoped() -> impl Responder {
        "scoped"
    }
}

#[actix_web::test]
async fn inside_a_scope() {
    limited_to_one(api::scoped, || get("/api/scoped"), "scoped").await;
}

#[actix_web::test]
async fn with_sixteen_extractors() {
    type M = Method;
    #[rate_limit(namespace = "sixteen", per_minute = 1)]
    #[rustfmt::skip]
    async fn handler(
        first: M, _: M, _: M, _: M, _: M, _: M, _: M, _: M,
        _: M, _: M, _: M, _: M, _: M, _: M, _: M, last: HttpRequest,
    ) -> String {
        format!("{first} {}", last.path())
    }
    limited_to_one(web::resource("/").route(web::get().to(handler)), || get("/"), "GET /").await;
}

#[derive(serde::Deserialize, serde::Serialize)]
struct Item {
    name: String,
}

fn item() -> Item {
    Item { name: "pen".into() }
}

#[actix_web::test]
async fn with_patterns_and_a_json_body() {
    #[rate_limit(namespace = "patterns", per_minute = 1)]
    #[post("/{id}")]
    async fn handler(
        gate: web::Path<u8>,
        web::Json(Item { name: mut call }): web::Json<Item>,
        _: HttpRequest,
        #[cfg(any())] missing: NoSuchType,
        #[cfg(test)] output: Method,
    ) -> String {
        call.push('s');
        format!("{output} {gate} {call}")
    }
    limited_to_one(handler, || post("/3").set_json(item()), "POST 3 pens").await;
}

#[actix_web::test]
async fn beside_handlers_with_everyday_names() {
    #[get("/call")]
    async fn call() -> &'static str {
        ""
    }
    #[rate_limit(namespace = "names", per_minute = 1)]
    #[get("/")]
    async fn error() -> &'static str {
        "error"
    }
    limited_to_one((call, error), || get("/"), "error").await;
}

#[actix_web::test]
async fn with_a_form_body() {
    #[rate_limit(namespace = "form", per_minute = 1)]
    #[post("/")]
    async fn handler(form: web::Form<Item>) -> web::Json<impl serde::Serialize> {
        web::Json(form.into_inner())
    }
    limited_to_one(handler, || post("/").set_form(item()), r#"{"name":"pen"}"#).await;
}

#[rate_limit(namespace = "echo", per_minute = 1)]
#[post("/")]
async fn echo(mut body: web::Payload) -> Result<HttpResponse, Error> {
    let first = body.next().await.transpose()?.unwrap_or_default();
    Ok(HttpResponse::Ok().streaming(stream::iter([Ok(first), Ok("!".into())]).chain(body)))
}

#[actix_web::test]
async fn with_streamed_bodies() {
    limited_to_one(echo, || post("/").set_payload("hello"), "hello!").await;
}

#[actix_web::test]
async fn a_refused_body_is_never_read() {
    #[rate_limit(namespace = "unread", per_minute = 1)]
    #[post("/")]
    async fn handler(body: web::Bytes) -> web::Bytes {
        body
    }
    let app = TestApp::fresh(handler).await;
    for (status, is_read) in [(200, true), (429, false)] {
        let read = Rc::new(Cell::new(false));
        let flag = Rc::clone(&read);
        let body = stream::once(async move {
            flag.set(true);
            Ok::<_, PayloadError>(web::Bytes::new())
        });
        let (request, _) =
            post("/").to_request().replace_payload(Payload::from(body.boxed_local()));
        assert_eq!((app.send_raw(request).await.status, read.get()), (status, is_read));
    }
}

thread_local!(static ALIVE: Cell<Option<bool>> = const { Cell::new(None) });

struct Permit;

impl FromRequest for Permit {
    type Error = Error;
    type Future = Ready<Result<Self, Error>>;

    fn from_request(_: &HttpRequest, _: &mut Payload) -> Self::Future {
        ALIVE.set(Some(true));
        ready(Ok(Self))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        ALIVE.set(Some(false));
    }
}

#[actix_web::test]
async fn an_unnamed_extractor_lives_through_the_handler_and_never_starts_on_a_refusal() {
    #[rate_limit(namespace = "permit", per_minute = 1)]
    #[get("/")]
    async fn handler(_: Permit) -> String {
        format!("{:?}", ALIVE.get())
    }
    let app = TestApp::fresh(handler).await;
    assert_eq!(app.get("/").await.body, "Some(true)");
    assert_eq!(ALIVE.take(), Some(false));
    assert_eq!((app.get("/").await.status, ALIVE.get()), (429, None));
}

#[actix_web::test]
async fn with_question_marks_and_early_returns() {
    #[rate_limit(namespace = "returns", per_minute = 3)]
    #[get("/{word}")]
    async fn handler(
        word: web::Path<String>,
    ) -> Result<impl Responder, Box<dyn std::error::Error>> {
        const EARLY: &str = "early";
        if *word == EARLY {
            return Err(Box::new(std::fmt::Error));
        }
        Ok((word.parse::<u8>()? + 1).to_string())
    }
    let app = TestApp::fresh(handler).await;
    assert_eq!(app.get("/1").await.body, "2");
    for path in ["/early", "/nan"] {
        let reply = app.get(path).await;
        assert_eq!((reply.status, reply.limit(), reply.has_error), (500, Some(3), true));
    }
    assert_eq!(app.get("/1").await.status, 429);
}

#[actix_web::test]
async fn a_generic_function_has_one_budget() {
    #[rate_limit(namespace = "generic", per_minute = 2, cost = arg(COST))]
    async fn handler<T, const COST: u8>(value: web::Path<T>) -> impl Responder
    where
        T: serde::de::DeserializeOwned + ToString + 'static,
    {
        value.into_inner().to_string()
    }
    let number = web::resource("/number/{value}").to(handler::<u8, 1>);
    let app =
        TestApp::fresh((number, web::resource("/text/{value}").to(handler::<String, 1>))).await;
    assert_eq!(app.get("/number/07").await.body, "7");
    assert_eq!(app.get("/text/07").await.body, "07");
    assert_eq!(app.get("/number/07").await.status, 429);
}

struct Shop(&'static str);

impl Shop {
    const LIMIT: u64 = 1;

    #[rate_limit(namespace = "associated", per_minute = Shop::LIMIT)]
    async fn show(shop: web::Data<Self>) -> Result<String, Error> {
        let Self(name) = **shop;
        Ok(name.strip_prefix('p').ok_or(ErrorImATeapot(""))?.into())
    }
}

#[actix_web::test]
async fn an_associated_function_uses_self() {
    let resource = web::resource("/").app_data(web::Data::new(Shop("pens")));
    limited_to_one(resource.to(Shop::show), || get("/"), "ens").await;
}

#[rate_limit(namespace = "absent", per_minute = 1)]
#[cfg(any())]
async fn configured() -> NoSuchType {}

#[cfg(test)]
#[rate_limit(namespace = "present", per_minute = 1)]
async fn configured() -> &'static str {
    "present"
}

#[actix_web::test]
async fn cfg_is_kept() {
    limited_to_one(web::resource("/").to(configured), || get("/"), "present").await;
}

#[actix_web::test]
async fn attributes_on_either_side_of_the_route_are_one_decision() {
    #[rate_limit(namespace = "top", per_minute = 3)]
    #[get("/")]
    #[rate_limit(namespace = "bottom", per_minute = 2)]
    async fn handler() -> &'static str {
        ""
    }
    let app = TestApp::fresh(handler).await;
    for refuser in [None, None, Some("bottom"), Some("bottom")] {
        let rejection = app.get("/").await.rejection;
        assert_eq!(rejection.as_ref().map(|info| &*info.namespace), refuser);
    }
}

#[actix_web::test]
async fn exclusions_and_constant_costs() {
    fn is_probe(request: &ServiceRequest) -> bool {
        request.query_string() == "probe"
    }
    #[rate_limit(namespace = "costly", per_minute = 5, cost = 2, exclude = is_probe)]
    #[get("/costly")]
    async fn costly() -> &'static str {
        ""
    }
    #[rate_limit(namespace = "costly", per_minute = 5, cost = 0)]
    #[get("/free")]
    async fn free() -> &'static str {
        ""
    }
    let app = TestApp::fresh((costly, free)).await;
    assert_eq!(app.admitted("/costly", 4).await, 2);
    for path in ["/costly?probe", "/free"] {
        let reply = app.get(path).await;
        assert_eq!((reply.status, reply.limiter_headers()), (200, vec![]));
    }
}
