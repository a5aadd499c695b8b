//! Each example, as a process, over HTTP.

use actix_trypema_suite::Server;

const JSON: (&str, &str) = ("content-type", "application/json");

#[test]
fn login_refuses_the_sixth_request_whichever_of_its_four_workers_gets_it() {
    let server = Server::example("login", &[]);
    for status in [200, 200, 200, 200, 200, 429] {
        let headers = [JSON, ("connection", "close")];
        let reply = server.send("POST", "/login", &headers, r#"{"user":"demo","password":"demo"}"#);
        assert_eq!(reply.status(), status);
        assert_eq!(reply.headers().contains_key("retry-after"), status == 429);
        assert!(!reply.headers().contains_key("x-ratelimit-limit"));
    }
}

#[test]
fn hardened_login_blocks_a_guesser_and_then_its_address() {
    let server = Server::example("hardened_login", &[]);
    let login = |email: &str| {
        let form = ("content-type", "application/x-www-form-urlencoded");
        server.send(
            "POST",
            "/login",
            &[form],
            &format!("email={email}&password=guess&captcha=solved"),
        )
    };
    for attempt in 1..=6 {
        assert_eq!(login("demo@example.com").status(), if attempt <= 5 { 401 } else { 429 });
    }
    for attempt in 7..=21 {
        let status = if attempt <= 20 { 401 } else { 429 };
        assert_eq!(login(&format!("user{attempt}@example.com")).status(), status);
    }
}

#[cfg(all(feature = "json", feature = "metrics", feature = "serde", feature = "utoipa"))]
#[cfg(all(feature = "postgres", feature = "sqlite"))]
mod saas {
    use std::io::{Read, Write};

    use actix_trypema_suite::{OnPostgres, OnSqlite, Server};

    fn start(env: &[(&str, &str)]) -> Server {
        Server::example(
            "saas",
            &[&[("DATABASE_FILE", ":memory:"), ("ADMIN_TOKEN", "secret")], env].concat(),
        )
    }

    #[test]
    fn usage_outlasts_a_restart_on_either_database() {
        let (sqlite, postgres) = (OnSqlite::default(), OnPostgres::default());
        let (path, url) = (sqlite.path(), postgres.url());
        for database in [("DATABASE_FILE", path.to_str().unwrap()), ("DATABASE_URL", &url)] {
            let server = start(&[database]);
            server.send("POST", "/complete", FREE, "a b c");
            assert!(server.get("/me/usage", FREE).body().contains(r#""used":3"#));
            drop(server);
            assert!(start(&[database]).get("/me/usage", FREE).body().contains(r#""used":3"#));
        }
    }

    const OPERATOR: &[(&str, &str)] = &[("x-admin-token", "secret")];
    const FREE: &[(&str, &str)] = &[("x-api-key", "free-key")];

    #[test]
    fn tokens_are_charged_after_the_answer_and_an_operator_can_step_in() {
        let server = start(&[]);
        let complete = |key: &str, prompt: &str| {
            server.send("POST", "/complete", &[("x-api-key", key)], prompt)
        };
        assert_eq!(complete("wrong", "a").status(), 401);
        assert_eq!(complete("free-key", "a b").body(), "a\nb\n");
        assert_eq!(complete("free-key", "a b c d e f g h i").status(), 200);
        assert!(complete("free-key", "a").body().contains(r#""violated-policies":["tokens"]"#));
        assert_eq!(complete("pro-key", &"a ".repeat(99)).status(), 200);
        assert!(server.get("/me/usage", FREE).body().contains(r#""calendar":true,"used":11"#));

        assert_eq!(server.send("POST", "/admin/tokens/acme/pi_1", FREE, "50").status(), 404);
        for _ in 0..2 {
            assert_eq!(
                server.send("POST", "/admin/tokens/acme/pi_1", OPERATOR, "50").status(),
                204
            );
        }
        assert_eq!(complete("free-key", "a").headers()["x-ratelimit-remaining"], "46");
        assert!(server.get("/me/usage", FREE).body().contains(r#""credit":49"#));
        let rejected = r#"ratelimit_rejected_total{namespace="tokens",strategy="absolute",shadow="false",reason="rate"} 1"#;
        assert!(server.get("/admin/metrics", OPERATOR).body().contains(rejected));
        assert!(
            server
                .get("/openapi.json", &[])
                .body()
                .contains(r#"["site: 100/1s","tokens: varies/month"]"#)
        );
    }

    #[test]
    fn a_limit_comes_from_the_environment_and_changes_while_running() {
        let server = start(&[("SITE_LIMIT", " 2 per Hour;\r\n")]);
        let statuses = || [(); 3].map(|()| server.get("/models", &[]).status().as_u16());
        assert_eq!(statuses(), [200, 200, 429]);
        assert_eq!(server.get("/health", &[]).status(), 200);
        assert!(
            server
                .send("POST", "/admin/limits/site", OPERATOR, "3/hour, 9/1M")
                .body()
                .starts_with(r#""9/1M" is not"#)
        );
        assert_eq!(server.send("POST", "/admin/limits/site", OPERATOR, "3/hour").status(), 200);
        assert_eq!(statuses(), [200, 429, 429]);

        let office = start(&[("SITE_LIMIT", "1/hour"), ("OFFICE", "127.0.0.0/8")]);
        assert!((0..70).all(|_| office.get("/models", &[]).status() == 200));
    }

    #[test]
    #[should_panic(expected = r#""5/fortnight" is not a limit"#)]
    fn a_bad_limit_stops_the_start() {
        start(&[("SITE_LIMIT", "10/s, 5/fortnight")]);
    }

    #[test]
    fn a_tenant_has_two_exports_at_a_time() {
        let server = start(&[]);
        let exports = [(); 3].map(|()| server.open("/export", FREE));
        assert_eq!(exports.each_ref().map(|(status, _)| *status), [200, 200, 429]);
    }

    #[test]
    fn a_websockets_messages_are_limited() {
        let server = start(&[]);
        let upgrade = [
            ("connection", "upgrade"),
            ("upgrade", "websocket"),
            ("sec-websocket-version", "13"),
            ("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA=="),
            FREE[0],
        ];
        let (status, mut socket) = server.open("/chat", &upgrade);
        assert_eq!(status, 101);
        for expected in ["hi", "hi", "hi", "Slow down"] {
            // A text frame, with a mask of zeros.
            socket.write_all(b"\x81\x82\0\0\0\0hi").unwrap();
            let mut head = [0; 2];
            socket.read_exact(&mut head).unwrap();
            let mut text = vec![0; head[1].into()];
            socket.read_exact(&mut text).unwrap();
            assert_eq!(text, expected.as_bytes());
        }
    }
}

#[cfg(feature = "redis")]
#[test]
fn fleet_shares_one_limit_and_rides_out_an_outage() {
    let redis = actix_trypema_suite::RedisServer::default();
    let servers = [(); 2].map(|()| Server::example("fleet", &[("REDIS_URL", &redis.url())]));
    let login = |server: usize, client| {
        servers[server % 2].send("POST", "/login", &[("x-forwarded-for", client)], "").status()
    };
    for (turn, status) in [200, 200, 200, 200, 200, 429].into_iter().enumerate() {
        assert_eq!(login(turn, "203.0.113.7"), status);
    }
    assert_eq!(login(0, "203.0.113.8"), 200);

    redis.kill();
    assert_eq!(login(0, "203.0.113.9"), 503);
    assert_eq!((0..110).filter(|_| servers[0].get("/api", &[]).status() == 200).count(), 100);
}

#[cfg(feature = "json")]
mod gateway {
    use std::{io::Write, net::TcpStream, thread::sleep, time::Duration};

    use actix_trypema_suite::{HttpReply, Server};
    use serde_json::{Value, json};

    const PATH: &str = "/v1/chat/completions";

    /// It has a prompt of three words, unless `options` has another.
    fn request(mut options: Value) -> String {
        let fields = options.as_object_mut().unwrap();
        fields.entry("model").or_insert("mock".into());
        fields.entry("messages").or_insert(json!([{ "role": "user", "content": "Tell a story" }]));
        options.to_string()
    }

    fn send(server: &Server, key: &str, options: Value) -> HttpReply {
        let headers = [("authorization", &*format!("Bearer {key}")), super::JSON];
        server.send("POST", PATH, &headers, &request(options))
    }

    fn number(reply: &HttpReply, name: &str) -> u64 {
        reply.headers()[name].to_str().unwrap().parse().unwrap()
    }

    fn body(reply: &HttpReply) -> Value {
        serde_json::from_str(reply.body()).unwrap()
    }

    #[test]
    fn it_streams_settles_and_refuses_as_openai_does() {
        let server = Server::example("gateway", &[]);
        assert_eq!(body(&send(&server, "sk-none", json!({})))["error"]["code"], "invalid_api_key");
        let options = json!({ "stream": true, "stream_options": { "include_usage": true }, "max_tokens": 897 });
        let streamed = send(&server, "sk-free", options);
        assert_eq!(number(&streamed, "x-ratelimit-remaining-tokens"), 997);
        let events =
            streamed.body().strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        let events: Vec<Value> =
            events.map(|it| serde_json::from_str(&it["data: ".len()..]).unwrap()).collect();
        assert_eq!(
            events[0]["choices"][0]["delta"],
            json!({ "role": "assistant", "content": "Once" })
        );
        assert_eq!(events[5]["choices"][0]["finish_reason"], "stop");
        assert_eq!(
            (&events[6]["choices"], &events[6]["usage"]["total_tokens"]),
            (&json!([]), &json!(8))
        );
        // The 900 have been settled as 8, or these would not fit.
        assert!(
            send(&server, "sk-free", json!({ "max_tokens": 897 }))
                .body()
                .contains("Once upon a time.")
        );

        let refused = send(&server, "sk-free", json!({}));
        assert_eq!(body(&refused)["error"]["code"], "rate_limit_exceeded");
        assert_eq!(number(&refused, "x-ratelimit-remaining-requests"), 0);
        assert!(!refused.headers().contains_key("x-should-retry"));
        sleep(Duration::from_millis(number(&refused, "retry-after-ms")));
        assert_eq!(send(&server, "sk-free", json!({})).status(), 200);
    }

    #[test]
    fn it_counts_the_prompt_and_honours_max_completion_tokens() {
        let server = Server::example("gateway", &[]);
        let messages = json!([{ "role": "user", "content": [{ "type": "text", "text": "word ".repeat(200_000) }] }]);
        let options =
            json!({ "messages": messages, "max_completion_tokens": 2, "max_tokens": null });
        let reply = body(&send(&server, "sk-pro", options));
        assert_eq!(reply["choices"][0]["message"]["content"], "Once upon");
        assert_eq!(reply["choices"][0]["finish_reason"], "length");
        assert_eq!(
            reply["usage"],
            json!({ "prompt_tokens": 200_000, "completion_tokens": 2, "total_tokens": 200_002 })
        );
        assert_eq!(
            send(&server, "sk-pro", json!({ "max_completion_tokens": 100_000 })).status(),
            200
        );
    }

    #[test]
    fn a_failed_call_is_free_and_a_client_that_leaves_pays_for_its_prompt() {
        let server = Server::example("gateway", &[]);
        // What is left of the month.
        let left = || {
            let reply = send(&server, "sk-trial", json!({ "model": "mock-down", "max_tokens": 1 }));
            number(&reply, "x-ratelimit-remaining-tokens")
        };
        let await_left = |tokens| {
            let is_there = |_| {
                sleep(Duration::from_millis(150));
                left() == tokens
            };
            assert!((0..60).any(is_there), "{} are left, and not {tokens}", left());
        };
        for _ in 0..3 {
            assert_eq!(
                send(&server, "sk-trial", json!({ "model": "mock-down", "max_tokens": 4096 }))
                    .status(),
                502
            );
        }
        assert_eq!(left(), 5000);

        let slow = request(json!({ "model": "mock-slow", "stream": true, "max_tokens": 4096 }));
        let mut socket = TcpStream::connect(&server.origin["http://".len()..]).unwrap();
        let head = "host: test\r\nauthorization: Bearer sk-trial\r\ncontent-type: application/json";
        write!(
            socket,
            "POST {PATH} HTTP/1.1\r\n{head}\r\ncontent-length: {}\r\n\r\n{slow}",
            slow.len()
        )
        .unwrap();
        await_left(5000 - 4099);
        drop(socket);
        await_left(5000 - 3);
        assert_eq!(server.stderr(), "initech is billed 3 tokens\n");
    }

    #[test]
    fn a_spent_plan_is_insufficient_quota_and_is_not_retried() {
        let server = Server::example("gateway", &[]);
        let long = || json!({ "messages": [{ "role": "user", "content": "word ".repeat(3000) }] });
        assert_eq!(send(&server, "sk-trial", long()).status(), 200);
        let refused = send(&server, "sk-trial", long());
        assert_eq!(body(&refused)["error"]["code"], "insufficient_quota");
        assert_eq!(
            refused.headers().contains_key("x-should-retry"),
            number(&refused, "retry-after") > 60
        );
    }
}
