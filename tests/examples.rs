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
    for (password, status) in [("demo", 200), ("guess", 401)] {
        for _ in 0..5 {
            assert_eq!(login("demo@example.com", password).status(), status);
        }
    }
    assert_eq!(login("+Demo@example.com", "demo").headers()["retry-after"], "1800");
    for attempt in 12..=21 {
        let status = if attempt <= 20 { 401 } else { 429 };
        assert_eq!(login(&format!("user{attempt}@example.com"), "guess").status(), status);
    }
}

#[cfg(all(feature = "json", feature = "metrics"))]
#[test]
fn saas_charges_plans_and_lets_an_operator_step_in() {
    let server = Server::example("saas", &[]);
    let store = |key| server.send("POST", "/items", &[JSON, ("x-api-key", key)], "[1,2,3,4]");
    assert_eq!(store("wrong").status(), 401);
    assert!(store("free-key").body().contains(r#""remaining":6"#));
    assert_eq!(store("free-key").status(), 200);
    assert!(store("free-key").body().starts_with(r#"{"error":"rate_limited","namespace":"quota""#));
    assert_eq!(store("pro-key").headers()["x-ratelimit-limit"], "10000");

    let forwarded = [("x-forwarded-for", "203.0.113.7")];
    assert_eq!(server.send("POST", "/admin/acme?limit=50", &forwarded, "").status(), 404);
    assert_eq!(
        server.send("POST", "/admin/acme?limit=50", &[], "").body(),
        r#"{"limit":50,"used":8}"#
    );
    assert_eq!(store("free-key").headers()["x-ratelimit-remaining"], "38");
    assert_eq!(
        server.send("POST", "/admin/acme?reset=true", &[], "").body(),
        r#"{"limit":null,"used":0}"#
    );

    let rejected =
        r#"ratelimit_rejected_total{namespace="quota",strategy="absolute",shadow="false"} 1"#;
    assert!(server.get("/metrics", &[]).body().contains(rejected));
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
