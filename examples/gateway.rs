//! An LLM gateway that OpenAI's clients understand, in front of a mock upstream.
//!
//! `cargo run --example gateway --features json`

use std::{
    convert::Infallible,
    env,
    future::{Ready, ready},
    time::Duration,
};

use actix_trypema::{
    ActualCost, HeaderMode, KeyExtractor, Limit, Registry, RejectionInfo, extract::Bearer,
    rate_limit,
};
use actix_web::{
    App, FromRequest, HttpRequest, HttpResponse, HttpResponseBuilder, HttpServer,
    dev::{Payload, ServiceRequest},
    error::ErrorUnauthorized,
    post,
    web::{Bytes, Json},
};
use futures_util::{Stream, StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

/// What a database would know of an API key.
struct Caller {
    key: String,
    organisation: &'static str,
    requests: Limit,
    tokens: Limit,
}

impl FromRequest for Caller {
    type Error = actix_web::Error;
    type Future = Ready<actix_web::Result<Self>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let request = ServiceRequest::from_request(request.clone());
        let key = Bearer.extract(&request).map(|key| key.to_string()).unwrap_or_default();
        let (organisation, requests, tokens, a_month) = match &*key {
            "sk-free" => ("acme", Limit::per_minute(30).burst(2), 1000, 10_000),
            "sk-pro" => ("globex", Limit::per_minute(600).burst(100), 90_000, 10_000_000),
            _ => return ready(Err(ErrorUnauthorized("Unknown API key"))),
        };
        let tokens = Limit::per_minute(tokens).burst(tokens).and(Limit::per_month(a_month));
        ready(Ok(Self { key, organisation, requests, tokens }))
    }
}

#[derive(Deserialize)]
struct Completion {
    max_tokens: Option<u16>,
    #[serde(default)]
    stream: bool,
}

impl Completion {
    fn max_tokens(&self) -> u16 {
        self.max_tokens.unwrap_or(256)
    }
}

// The first guards the reading of the body. The other three are one decision.
#[rate_limit(namespace = "address", per_second = 100, headers = off)]
#[rate_limit(namespace = "requests", key = arg(caller.key), limit = arg(caller.requests))]
#[rate_limit(
    namespace = "tokens",
    key = arg(caller.organisation),
    limit = arg(caller.tokens),
    cost = reserve(arg(body.max_tokens()))
)]
#[rate_limit(namespace = "upstream", key = arg("all"), per_minute = 10_000, headers = off)]
#[post("/v1/chat/completions")]
async fn complete(caller: Caller, body: Json<Completion>, cost: ActualCost) -> HttpResponse {
    let words = upstream().take(body.max_tokens().into()).enumerate().map(move |(index, word)| {
        cost.set(index as u64 + 1);
        word
    });
    let reply = |object, choice: Value| json!({ "id": "1", "object": object, "created": 0, "model": "mock", "choices": [choice] });
    if !body.stream {
        let message = json!({ "role": "assistant", "content": words.collect::<String>().await });
        let choice = json!({ "index": 0, "message": message, "finish_reason": "stop" });
        return HttpResponse::Ok().json(reply("chat.completion", choice));
    }
    let chunk = move |word| {
        reply("chat.completion.chunk", json!({ "index": 0, "delta": { "content": word } }))
    };
    let events =
        words.map(move |word| chunk(word).to_string()).chain(stream::iter(["[DONE]".into()]));
    let events = events.map(|event| Ok::<_, Infallible>(Bytes::from(format!("data: {event}\n\n"))));
    HttpResponse::Ok().content_type("text/event-stream").streaming(events)
}

/// The mock model. Each word is a token.
fn upstream() -> impl Stream<Item = &'static str> {
    stream::iter(["Once", " upon", " a", " time", "."]).then(async |word| {
        actix_web::rt::time::sleep(Duration::from_millis(5)).await;
        word
    })
}

fn openai_error(info: &RejectionInfo, mut response: HttpResponseBuilder) -> HttpResponse {
    let message = format!("Rate limit reached for {}: limit {}.", info.namespace, info.limit);
    let kind = if &*info.namespace == "tokens" { "tokens" } else { "requests" };
    let error =
        json!({ "message": message, "type": kind, "param": null, "code": "rate_limit_exceeded" });
    response.json(json!({ "error": error }))
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let registry =
        Registry::builder().headers(HeaderMode::OpenAi).responder(openai_error).build()?;
    registry.verify()?;

    let port = env::var("PORT").map_or(Ok(8080), |port| port.parse())?;
    let server = HttpServer::new(move || App::new().app_data(registry.clone()).service(complete))
        // Ends the stream of a client that has left, and so settles its cost.
        .h1_allow_half_closed(false)
        .bind(("127.0.0.1", port))?;
    println!(
        "curl -i http://{}/v1/chat/completions -H 'authorization: Bearer sk-free' --json '{{\"model\":\"mock\"}}'",
        server.addrs()[0]
    );
    Ok(server.run().await?)
}
