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
fn hardened_login_locks_an_account_and_then_an_address() {
    let server = Server::example("hardened_login", &[]);
    let login = |email: &str, password: &str| {
        let form = ("content-type", "application/x-www-form-urlencoded");
        server.send("POST", "/login", &[form], &format!("email={email}&password={password}"))
    };
    // The good login clears the four failures before it.
    for (password, status, times) in [("typo", 401, 4), ("demo", 200, 1), ("guess", 401, 5)] {
        for _ in 0..times {
            assert_eq!(login("demo@example.com", password).status(), status);
        }
    }
    assert_eq!(login("+Demo@example.com", "demo").headers()["retry-after"], "1800");
    for attempt in 12..=21 {
        let status = if attempt <= 20 { 401 } else { 429 };
        assert_eq!(login(&format!("user{attempt}@example.com"), "guess").status(), status);
    }
}

#[cfg(all(feature = "json", feature = "metrics", feature = "serde", feature = "utoipa"))]
#[cfg(all(feature = "postgres", feature = "sqlite"))]
mod saas {
    use std::io::{Read, Write};

    use actix_trypema_suite::{OnPostgres, OnSqlite, Server};

    fn start(env: &[(&str, &str)]) -> Server {
        Server::example("saas", &[&[("DATABASE_FILE", ":memory:")], env].concat())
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

        let forwarded = [("x-forwarded-for", "203.0.113.7")];
        assert_eq!(server.send("POST", "/admin/tokens/acme", &forwarded, "50").status(), 404);
        assert_eq!(server.send("POST", "/admin/tokens/acme", &[], "50").status(), 204);
        assert_eq!(complete("free-key", "a").headers()["x-ratelimit-limit"], "50");
        let rejected = r#"ratelimit_rejected_total{namespace="tokens",strategy="absolute",shadow="false",reason="rate"} 1"#;
        assert!(server.get("/admin/metrics", &[]).body().contains(rejected));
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
                .send("POST", "/admin/limits/site", &[], "3/hour, 9/1M")
                .body()
                .starts_with(r#""9/1M" is not"#)
        );
        assert_eq!(server.send("POST", "/admin/limits/site", &[], "3/hour").status(), 200);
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
#[test]
fn the_gateway_streams_settles_and_refuses_as_openai_does() {
    let server = Server::example("gateway", &[]);
    let send = |key, body| {
        let headers = [("authorization", key), ("content-type", "application/json")];
        server.send("POST", "/v1/chat/completions", &headers, body)
    };
    let header = |reply: &actix_trypema_suite::HttpReply, name: &str| -> u64 {
        reply.headers()[name].to_str().unwrap().parse().unwrap()
    };
    assert_eq!(send("Bearer sk-none", "{}").status(), 401);
    let streamed = send("Bearer sk-free", r#"{"stream":true,"max_tokens":900}"#);
    assert!(streamed.body().ends_with("data: [DONE]\n\n"));
    assert_eq!(header(&streamed, "x-ratelimit-remaining-tokens"), 100);
    // The 900 have been settled as 5, or these would not fit.
    assert!(send("Bearer sk-free", r#"{"max_tokens":900}"#).body().contains("Once upon a time."));

    let refused = send("Bearer sk-free", "{}");
    assert!(refused.status() == 429 && refused.body().contains(r#""code":"rate_limit_exceeded""#));
    assert_eq!(header(&refused, "x-ratelimit-remaining-requests"), 0);
    assert!((990..=1000).contains(&header(&refused, "x-ratelimit-remaining-tokens")));
    std::thread::sleep(std::time::Duration::from_millis(header(&refused, "retry-after-ms")));
    assert_eq!(send("Bearer sk-free", "{}").status(), 200);
}
