//! The attribute beside other crates' attributes and middleware.

use std::{
    collections::HashSet,
    io::{Read, Write},
    net::TcpStream,
};

use actix_cors::Cors;
use actix_trypema::rate_limit;
use actix_trypema_suite::{Fixture, OnLocal, TestApp, get, per_minute};
use actix_web::{
    App, Error, HttpRequest, HttpResponse, HttpServer, Responder, dev::ServiceRequest, get,
    http::Method, post, web,
};
use actix_web_grants::{GrantsMiddleware, protect};
use utoipa::OpenApi;

#[derive(serde::Deserialize, utoipa::ToSchema)]
struct Note {
    text: String,
}

async fn grants(request: &ServiceRequest) -> Result<HashSet<String>, Error> {
    Ok([request.query_string().to_owned()].into())
}

macro_rules! in_order {
    ($test:ident: $($attributes:tt)*) => {
        mod $test {
            use super::*;

            $($attributes)*

            #[derive(OpenApi)]
            #[openapi(paths(save))]
            struct Api;

            #[actix_web::test]
            async fn all_of_them_work() {
                all_work(save, serde_json::to_value(Api::openapi()).unwrap()).await;
            }
        }
    };
}

in_order! { first:
    #[rate_limit(namespace = "notes", per_minute = 2)]
    #[rate_limit(namespace = "note", per_minute = 9, key = arg(note.text))]
    #[utoipa::path]
    #[post("/notes/{id}")]
    #[tracing::instrument(skip(note))]
    #[protect("write")]
    async fn save(id: web::Path<u32>, note: web::Json<Note>) -> impl Responder {
        format!("{id} {}", note.text)
    }
}

in_order! { between:
    #[utoipa::path]
    #[tracing::instrument(skip(note))]
    #[rate_limit(namespace = "notes", per_minute = 2)]
    #[protect("write")]
    #[post("/notes/{id}")]
    async fn save(id: web::Path<u32>, note: web::Json<Note>) -> Result<impl Responder, Error> {
        Ok(format!("{id} {}", note.text))
    }
}

in_order! { last:
    #[utoipa::path]
    #[post("/notes/{id}")]
    #[protect("write")]
    #[tracing::instrument(skip_all)]
    #[rate_limit(namespace = "notes", per_minute = 2)]
    async fn save(id: web::Path<u32>, note: web::Json<Note>) -> HttpResponse {
        HttpResponse::Ok().body(format!("{id} {}", note.text))
    }
}

async fn all_work(save: impl actix_web::dev::HttpServiceFactory + 'static, api: serde_json::Value) {
    let operation = &api["paths"]["/notes/{id}"]["post"];
    assert_eq!(operation["parameters"][0]["name"], "id", "{api}");
    assert_eq!(operation["parameters"][0]["schema"]["type"], "integer");
    let body = &operation["requestBody"]["content"]["application/json"];
    assert_eq!(body["schema"]["$ref"], "#/components/schemas/Note");

    let app = App::new().app_data(OnLocal.registry().await);
    let app = TestApp::new(app.wrap(GrantsMiddleware::with_extractor(grants)).service(save)).await;
    for (grant, status) in [("write", 200), ("read", 403), ("write", 429)] {
        let request = get(&format!("/notes/7?{grant}")).method(Method::POST);
        let reply = app.send(request.set_json(serde_json::json!({ "text": "hi" }))).await;
        assert_eq!((reply.status, reply.body == "7 hi"), (status, status == 200));
    }
}

#[rate_limit(namespace = "cors", per_minute = 1)]
#[get("/attribute")]
async fn cross_origin() -> &'static str {
    ""
}

#[actix_web::test]
async fn a_refusal_has_its_cors_headers_and_a_preflight_is_free() {
    let limiter = OnLocal.limiter(60).await.rate(per_minute(1)).build().unwrap();
    let app = App::new()
        .app_data(OnLocal.registry().await)
        .wrap(Cors::permissive())
        .service(cross_origin)
        .service(web::resource("/middleware").wrap(limiter).to(HttpResponse::Ok));
    let app = TestApp::new(app).await;
    let origin = ("origin", "https://example.com");
    for path in ["/attribute", "/middleware"] {
        let preflight = get(path).method(Method::OPTIONS).insert_header(origin);
        let preflight = preflight.insert_header(("access-control-request-method", "GET"));
        assert_eq!(app.send(preflight).await.status, 200);
        for status in [200, 429] {
            let reply = app.send(get(path).insert_header(origin)).await;
            assert_eq!(
                (reply.status, reply.header("access-control-allow-origin")),
                (status, Some(origin.1))
            );
        }
    }
}

#[rate_limit(namespace = "socket", per_minute = 1)]
#[get("/")]
async fn socket(request: HttpRequest, body: web::Payload) -> Result<HttpResponse, Error> {
    let (response, mut session, mut messages) = actix_ws::handle(&request, body)?;
    actix_web::rt::spawn(async move {
        if let Some(Ok(actix_ws::Message::Text(text))) = messages.recv().await {
            session.text(text).await.unwrap();
        }
    });
    Ok(response)
}

#[actix_web::test]
async fn a_websocket_upgrade_is_limited_and_then_talks() {
    let server =
        HttpServer::new(|| App::new().app_data(actix_trypema::Registry::default()).service(socket))
            .workers(1)
            .disable_signals();
    let server = server.bind("127.0.0.1:0").unwrap();
    let address = server.addrs()[0];
    actix_web::rt::spawn(server.run());

    let upgrade = move || {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(std::time::Duration::from_secs(10))).unwrap();
        let request = "GET / HTTP/1.1\r\nhost: test\r\nconnection: upgrade\r\nupgrade: websocket\r\n\
                       sec-websocket-version: 13\r\nsec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";
        stream.write_all(request.as_bytes()).unwrap();
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_eq!((&stream).take(1).read_to_string(&mut head).unwrap(), 1);
        }
        (stream, head)
    };
    let client = web::block(move || {
        let (mut stream, head) = upgrade();
        assert!(
            head.starts_with("HTTP/1.1 101") && head.contains("x-ratelimit-limit: 1"),
            "{head}"
        );
        stream.write_all(b"\x81\x82\0\0\0\0hi").unwrap();
        let mut frame = [0; 4];
        stream.read_exact(&mut frame).unwrap();
        assert_eq!(&frame, b"\x81\x02hi");
        assert!(upgrade().1.starts_with("HTTP/1.1 429"));
    });
    client.await.unwrap();
}
