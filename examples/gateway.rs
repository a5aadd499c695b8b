//! An LLM gateway that OpenAI's clients understand, in front of a mock upstream.
//!
//! `cargo run --example gateway --features json`
//!
//! The upstream fails for the model `mock-down`, and takes its time for `mock-slow`.

use std::{
    convert::Infallible,
    env,
    future::{Ready, ready},
    time::{Duration, UNIX_EPOCH},
};

use actix_trypema::{
    ActualCost, HeaderMode, KeyExtractor, Limit, Registry, RejectionInfo, RejectionKind,
    extract::Bearer, rate_limit,
};
use actix_web::{
    App, FromRequest, HttpRequest, HttpResponse, HttpResponseBuilder, HttpServer,
    dev::{Payload, ServiceRequest},
    error::InternalError,
    post,
    rt::time::sleep,
    web::{Bytes, Json, JsonConfig},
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
        let (organisation, requests, a_minute, a_month) = match &*key {
            "sk-trial" => ("initech", Limit::per_minute(600).burst(100), 90_000, 5000),
            "sk-free" => ("acme", Limit::per_minute(30).burst(2), 1000, 10_000),
            "sk-pro" => ("globex", Limit::per_minute(600).burst(100), 1_000_000, 100_000_000),
            _ => {
                let message = "Incorrect API key provided.";
                let response = error(
                    HttpResponse::Unauthorized(),
                    "invalid_request_error",
                    "invalid_api_key",
                    message,
                );
                return ready(Err(InternalError::from_response(message, response).into()));
            }
        };
        let tokens = Limit::per_minute(a_minute).burst(a_minute).and(Limit::per_month(a_month));
        ready(Ok(Self { key, organisation, requests, tokens }))
    }
}

#[derive(Deserialize)]
struct Completion {
    model: String,
    messages: Vec<Value>,
    max_completion_tokens: Option<u32>,
    /// Its older name.
    max_tokens: Option<u32>,
    stream: Option<bool>,
    #[serde(default)]
    stream_options: Value,
}

impl Completion {
    /// Each word is a token. Use your model's tokenizer here.
    fn prompt_tokens(&self) -> u64 {
        let texts = self.messages.iter().flat_map(|message| match &message["content"] {
            Value::Array(parts) => parts.iter().map(|part| &part["text"]).collect(),
            text => vec![text],
        });
        texts.filter_map(Value::as_str).map(|text| text.split_whitespace().count() as u64).sum()
    }

    fn max_completion_tokens(&self) -> u64 {
        self.max_completion_tokens.or(self.max_tokens).unwrap_or(256).into()
    }

    fn reply(&self, object: &str, choices: &[Value], usage: &Value) -> Value {
        let created = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        json!({
            "id": "chatcmpl-mock", "object": object, "created": created, "model": self.model,
            "choices": choices, "usage": usage,
        })
    }
}

// The first guards the reading of the body. The other three are one decision.
#[rate_limit(namespace = "address", per_second = 100, headers = off)]
#[rate_limit(namespace = "requests", key = arg(caller.key), limit = arg(caller.requests))]
#[rate_limit(
    namespace = "tokens",
    key = arg(caller.organisation),
    limit = arg(caller.tokens),
    cost = reserve(arg(body.prompt_tokens() + body.max_completion_tokens()))
)]
#[rate_limit(namespace = "upstream", key = arg("all"), per_minute = 10_000, headers = off)]
#[post("/v1/chat/completions")]
async fn complete(caller: Caller, body: Json<Completion>, cost: ActualCost) -> HttpResponse {
    // A client that leaves before the first token pays for its prompt.
    let prompt_tokens = body.prompt_tokens();
    cost.set(prompt_tokens);
    let Some(events) = upstream(&body.model, body.max_completion_tokens()).await else {
        cost.set(0);
        return error(
            HttpResponse::BadGateway(),
            "server_error",
            "upstream_failed",
            "The model is unavailable.",
        );
    };
    let events = events.inspect(move |event| cost.set(prompt_tokens + event.tokens));
    let usage = move |tokens: u64| json!({ "prompt_tokens": prompt_tokens, "completion_tokens": tokens, "total_tokens": prompt_tokens + tokens });
    if body.stream == Some(true) {
        streamed(body.into_inner(), events, usage)
    } else {
        whole(&body, events.collect().await, usage)
    }
}

fn whole(request: &Completion, events: Vec<Event>, usage: impl Fn(u64) -> Value) -> HttpResponse {
    let content: String = events.iter().map(|event| event.text).collect();
    let (tokens, finish_reason) =
        events.last().map_or((0, None), |it| (it.tokens, it.finish_reason));
    let message = json!({ "role": "assistant", "content": content });
    let choice = json!({ "index": 0, "message": message, "finish_reason": finish_reason });
    HttpResponse::Ok().json(request.reply("chat.completion", &[choice], &usage(tokens)))
}

fn streamed(
    request: Completion,
    events: impl Stream<Item = Event> + 'static,
    usage: impl Fn(u64) -> Value + 'static,
) -> HttpResponse {
    let lines = events.enumerate().map(move |(index, Event { text, tokens, finish_reason })| {
        let line = |choices: &[Value], usage: &Value| {
            format!("data: {}\n\n", request.reply("chat.completion.chunk", choices, usage))
        };
        let mut delta =
            if finish_reason.is_some() { json!({}) } else { json!({ "content": text }) };
        if index == 0 {
            delta["role"] = "assistant".into();
        }
        let mut lines = line(
            &[json!({ "index": 0, "delta": delta, "finish_reason": finish_reason })],
            &Value::Null,
        );
        if finish_reason.is_some() {
            if request.stream_options["include_usage"] == true {
                lines += &line(&[], &usage(tokens));
            }
            lines += "data: [DONE]\n\n";
        }
        Ok::<_, Infallible>(Bytes::from(lines))
    });
    HttpResponse::Ok().content_type("text/event-stream").streaming(lines)
}

/// What the upstream sends. The last has no text, and says why it is the last.
struct Event {
    text: &'static str,
    /// How many it has written so far.
    tokens: u64,
    finish_reason: Option<&'static str>,
}

/// The mock model. `None` if it fails.
async fn upstream(model: &str, max_tokens: u64) -> Option<impl Stream<Item = Event> + use<>> {
    const WORDS: [&str; 5] = ["Once", " upon", " a", " time", "."];
    match model {
        "mock-down" => return None,
        "mock-slow" => sleep(Duration::from_secs(30)).await,
        _ => {}
    }
    let tokens = max_tokens.min(WORDS.len() as u64);
    let finish_reason = Some(if tokens < WORDS.len() as u64 { "length" } else { "stop" });
    let words =
        (1..=tokens).zip(WORDS).map(|(tokens, text)| Event { text, tokens, finish_reason: None });
    Some(stream::iter(words.chain([Event { text: "", tokens, finish_reason }])).then(
        async |event| {
            sleep(Duration::from_millis(5)).await;
            event
        },
    ))
}

fn error(mut response: HttpResponseBuilder, kind: &str, code: &str, message: &str) -> HttpResponse {
    response
        .json(json!({ "error": { "message": message, "type": kind, "param": null, "code": code } }))
}

fn refusal(info: &RejectionInfo, response: HttpResponseBuilder) -> HttpResponse {
    if info.kind == RejectionKind::Calendar {
        let message = "You exceeded your current quota. Check your plan.";
        return error(response, "insufficient_quota", "insufficient_quota", message);
    }
    let message = format!("Rate limit reached for {}: limit {}.", info.namespace, info.limit);
    let kind = if &*info.namespace == "tokens" { "tokens" } else { "requests" };
    error(response, kind, "rate_limit_exceeded", &message)
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let registry = Registry::builder()
        .headers(HeaderMode::OpenAi)
        .responder(refusal)
        .on_charge(|charge| {
            if charge.namespace() == "tokens" {
                eprintln!("{} is billed {} tokens", charge.key(), charge.cost());
            }
        })
        .build()?;
    registry.verify()?;
    let json = JsonConfig::default().error_handler(|cause, _| {
        let response = error(
            HttpResponse::BadRequest(),
            "invalid_request_error",
            "invalid_body",
            &cause.to_string(),
        );
        InternalError::from_response(cause, response).into()
    });

    let port = env::var("PORT").map_or(Ok(8080), |port| port.parse())?;
    let server = HttpServer::new(move || {
        App::new().app_data(registry.clone()).app_data(json.clone()).service(complete)
    })
    // Ends the stream of a client that has left, and so settles its cost.
    .h1_allow_half_closed(false)
    .bind(("127.0.0.1", port))?;
    println!(
        r#"curl -i http://{}/v1/chat/completions -H 'authorization: Bearer sk-free' --json '{{"model":"mock","messages":[{{"role":"user","content":"Hello"}}]}}'"#,
        server.addrs()[0]
    );
    Ok(server.run().await?)
}
