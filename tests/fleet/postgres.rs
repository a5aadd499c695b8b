//! What is particular to Postgres: URLs, roles, a pooler, locks and crashes.

use std::{
    io::{Read, Write},
    net::TcpListener,
    sync::Arc,
    time::Duration,
};

use actix_trypema::{ConfigError, Postgres};
use actix_trypema_suite::{
    OnPostgres, PostgresServer, Relay, TestApp, address, free_port, from, sleep_ms, within,
};
use futures_util::future::{join, join_all, try_join_all};
use rustls::{
    ServerConfig, ServerConnection,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};

use crate::{
    authority::Authority,
    cluster::limiter,
    owed::{builder, comes_to, running},
};

async fn app(url: &str, limit: u64, timeout: u64) -> TestApp {
    TestApp::behind(&limiter(Postgres::connect(url).await.unwrap(), limit, timeout)).await
}

async fn refusal(url: &str) -> String {
    let error = Postgres::connect(url).await.expect_err(url);
    assert!(matches!(error, ConfigError::PostgresUnusable(_) | ConfigError::PostgresUrl(_)));
    assert!(!error.to_string().contains("hunter"), "{error}");
    error.to_string()
}

#[actix_web::test]
async fn instances_that_start_together_make_one_table_and_take_few_connections() {
    let database = OnPostgres::default();
    let backends = try_join_all((0..8).map(|_| Postgres::connect(database.url()))).await.unwrap();
    let app = TestApp::behind(&limiter(backends.into_iter().next().unwrap(), 1, 5000)).await;
    let replies = join_all((0..2000).map(|client| app.send(from(&address(client), "/")))).await;
    assert!(replies.iter().all(|reply| reply.status == 200));
    let connections = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'actix-trypema'";
    within(5, "few are open", async || database.run(connections).parse::<u8>().unwrap() <= 4).await;
}

#[actix_web::test]
async fn a_mistake_fails_with_its_fix_and_a_server_that_is_down_does_not() {
    let database = OnPostgres::default();
    let url = database.url();
    for (url, fix) in [
        (url.replace("hunter2", "hunter3"), "user and password"),
        (url.replace(":hunter2", ""), "user and password"),
        (url.clone() + "x", "create the database"),
        (url.clone() + "?sslmode=require", "sslmode=prefer"),
        (url.clone() + "?sslmode=required", "verify-full"),
        (url.clone() + "?timeout=5", "timeout"),
        (url.clone() + "?options=-c%20default_transaction_read_only%3Don", "primary"),
        (url.replace("hunter2", "a/hunter2"), "percent-encode"),
        (url.replace("hunter2", "a?hunter2"), "percent-encode"),
        (url.replace("postgres:", "mysql:"), "postgres://"),
    ] {
        let message = refusal(&url).await;
        assert!(message.contains(fix), "{url}: {message}");
    }
    let down = format!("postgres://admin@127.0.0.1:{}/app", free_port());
    assert_eq!(app(&down, 9, 200).await.get("/").await.status, 503);
}

#[actix_web::test]
async fn the_urls_that_hosts_hand_out_work() {
    let (server, database) = (PostgresServer::shared(), OnPostgres::default());
    database.run("CREATE ROLE signs SUPERUSER LOGIN PASSWORD 'p@ss#1'");
    let url = database.url();
    let urls = [
        format!(" \"{}\"\r\n", url.replace("postgres:", "PostgreSQL:")),
        url.clone() + "?pgbouncer=true&connection_limit=1&schema=public&sslmode=disable",
        url.clone() + "?sslmode=prefer&connect_timeout=10&application_name=shop",
        url.replace("admin:hunter2", "signs:p@ss#1"),
        url.replace("admin:hunter2", "signs:p%40ss%231"),
        format!(
            "postgres://admin:hunter2@/{}?host={}&port={}",
            database.0,
            server.socket(),
            server.port
        ),
    ];
    for url in &urls {
        assert_eq!(app(url, urls.len() as u64, 5000).await.get("/").await.status, 200, "{url}");
    }
    assert_eq!(app(&url, urls.len() as u64, 5000).await.get("/").await.status, 429);
}

#[actix_web::test]
async fn a_role_that_may_not_make_the_table_is_given_the_sql() {
    let database = OnPostgres::default();
    database.run("CREATE ROLE limited LOGIN PASSWORD 'hunter2'");
    let url = database.url().replace("admin", "limited");
    let sql = |message: String| message.split('`').nth(1).unwrap().to_owned();
    database.run(&sql(refusal(&url).await));
    assert_eq!(app(&url, 1, 5000).await.statuses("/", 2).await, [200, 429]);

    database.run("REVOKE DELETE ON actix_trypema FROM limited");
    database.run(&sql(refusal(&url).await));
    Postgres::connect(&url).await.unwrap();
}

#[actix_web::test]
async fn each_sslmode_checks_what_libpq_checks() {
    let (ours, other) = (Authority::new(), Authority::new());
    let pem = |name| String::from_utf8(ours.read(name)).unwrap();
    let (certificate, key) = (pem("cert"), pem("key"));
    let rules = "local all all trust\nhostssl all all 127.0.0.1/32 scram-sha-256";
    let files = [("server.crt", &*certificate), ("server.key", &key), ("pg_hba.conf", rules)];
    let server = PostgresServer::with(&["ssl=on", "fsync=off"], &files);
    let url = |host: &str, query: &str| {
        format!("{}?{query}", server.url("postgres").replace("127.0.0.1", host))
    };
    let [ours, other] = [&ours, &other].map(|it| format!("sslrootcert={}", it.path("ca")));
    for url in [
        url("127.0.0.1", ""),
        url("127.0.0.1", "sslmode=require&channel_binding=require"),
        url("127.0.0.1", &format!("sslmode=verify-ca&{ours}")),
        url("localhost", &format!("sslmode=verify-full&{ours}")),
    ] {
        assert_eq!(app(&url, 9, 5000).await.get("/").await.status, 200, "{url}");
    }
    for url in [
        url("127.0.0.1", "sslmode=disable"),
        url("127.0.0.1", &format!("sslmode=require&{other}")),
        url("127.0.0.1", &format!("sslmode=verify-full&{ours}")),
        url("localhost", "sslmode=verify-full"),
    ] {
        assert!(refusal(&url).await.contains("sslmode"), "{url}");
    }
}

/// Whether `connect` ends a handshake with a server that has this certificate and this key.
async fn shakes_hands(query: &str, certificate: &[u8], key: &[u8]) -> bool {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let key = provider.key_provider.load_private_key(PrivateKeyDer::from_pem_slice(key).unwrap());
    let chain = vec![CertificateDer::from_pem_slice(certificate).unwrap()];
    let identity = SingleCertAndKey::from(CertifiedKey::new(chain, key.unwrap()));
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(identity));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("postgres://app:hunter2@{}/app?{query}", listener.local_addr().unwrap());
    let server = std::thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        // The client asks for TLS in eight bytes, and `S` agrees.
        socket.read_exact(&mut [0; 8]).unwrap();
        socket.write_all(b"S").unwrap();
        ServerConnection::new(Arc::new(config)).unwrap().complete_io(&mut socket).is_ok()
    });
    _ = Postgres::connect(url).await;
    server.join().unwrap()
}

#[actix_web::test]
async fn channel_binding_refuses_a_server_that_has_only_copied_the_certificate() {
    let (ours, other) = (Authority::new(), Authority::new());
    let query = "sslmode=require&channel_binding=require";
    assert!(shakes_hands(query, &ours.read("cert"), &ours.read("key")).await);
    assert!(!shakes_hands(query, &ours.read("cert"), &other.read("key")).await);
}

#[actix_web::test]
async fn it_is_exact_through_pgbouncer_in_transaction_mode() {
    let database = OnPostgres::default();
    let bouncer = PostgresServer::shared().pgbouncer(&database.0);
    let apps = join_all((0..4).map(|_| app(&bouncer.url, 150, 5000))).await;
    let admitted = join_all(apps.iter().cycle().take(12).map(|app| app.admitted("/", 20))).await;
    assert_eq!(admitted.iter().sum::<usize>(), 150);
    assert!(refusal(&bouncer.url.replace("hunter2", "hunter3")).await.contains("password"));
    assert!(refusal(&format!("{}x", bouncer.url)).await.contains("database"));
}

#[actix_web::test]
async fn a_frozen_instance_holds_its_lock_only_for_its_timeout() {
    let database = OnPostgres::default();
    let (url, port) = (database.url(), PostgresServer::shared().port);
    let relay = Relay::to(port, Duration::ZERO);
    let frozen = app(&url.replace(&port.to_string(), &relay.port.to_string()), 2, 200).await;
    let other = app(&url, 2, 1500).await;
    let _held = relay.hold_answers();
    let after_it = async {
        sleep_ms(50).await;
        other.statuses("/", 3).await
    };
    let (frozen, other) = join(frozen.get("/"), after_it).await;
    assert_eq!((frozen.status, other), (503, vec![200, 200, 429]));
}

#[actix_web::test]
async fn costs_are_settled_across_a_crash_and_a_stall() {
    let server = PostgresServer::default();
    let backend = Postgres::connect(server.url("postgres")).await.unwrap();
    let limiter = builder(backend, "billed", "1000000/month").reserve_fn(|_| 2000).build().unwrap();
    let responses = running(&limiter, 50, 10).await;
    server.kill();
    drop(responses);
    sleep_ms(500).await;
    server.start();
    comes_to(&limiter, 500).await;

    let responses = running(&limiter, 50, 3000).await;
    server.pause();
    drop(responses);
    sleep_ms(6000).await;
    server.resume();
    comes_to(&limiter, 150_500).await;
}

#[actix_web::test]
async fn a_request_is_one_commit_and_a_refused_flood_stays_off_the_database() {
    let server = PostgresServer::with(&["fsync=off", "log_statement=all"], &[]);
    let app = app(&server.url("postgres"), 10, 5000).await;
    let decisions =
        || server.log().matches("$1 = '{actix-trypema.v2:test_203.0.113.7}'\n").count() / 2;
    assert_eq!((app.admitted("/", 10).await, decisions()), (10, 10));
    let (start, commits) = (std::time::Instant::now(), server.log().matches("COMMIT\n").count());
    while start.elapsed() < Duration::from_secs(3) {
        assert_eq!(app.at_once("/", 20).await, [429; 20]);
        sleep_ms(1).await;
    }
    // One of the two a second is the poll for bans.
    let commits = server.log().matches("COMMIT\n").count() - commits;
    assert!(commits as u64 <= 2 * (start.elapsed().as_secs() + 2), "{commits}");
}
