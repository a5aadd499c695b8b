//! What hosted Redis needs: slow token services, few commands while idle, and eviction that is seen.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use actix_trypema::{
    ConfigError, Redis, Registry, rate_limit,
    redis::{self, BasicAuth},
    trypema::WindowSize,
};
use actix_trypema_suite::{
    Logs, RedisServer, Server, TestApp, cluster_node, from, sleep_ms, within,
};
use actix_web::get;

use crate::{cluster::limiter, setup::documented_acl};

async fn registry(url: &str) -> Registry {
    let builder = Registry::builder().backend("default", Redis::connect(url).await.unwrap());
    builder.limit("idle-site", "100/minute".parse().unwrap()).build().unwrap()
}

/// A proxy that answers `MGET` as Envoy does, by asking for each key alone. Returns its URL.
fn splitting_proxy(server: u16) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    let serve = move |mut client: TcpStream| -> Option<()> {
        let mut requests = BufReader::new(client.try_clone().ok()?);
        let mut server = BufReader::new(TcpStream::connect(("127.0.0.1", server)).ok()?);
        let mut ask = |command: &[u8]| {
            server.get_mut().write_all(command).ok()?;
            read_value(&mut server)
        };
        loop {
            let request = read_value(&mut requests)?;
            let words = redis::parse_redis_value(&request).ok()?;
            let words: Vec<Vec<u8>> = redis::from_redis_value(words).ok()?;
            let mut reply = Vec::new();
            if words[0] == b"MGET" {
                write!(reply, "*{}\r\n", words.len() - 1).ok()?;
                for key in &words[1..] {
                    reply.extend(ask(&redis::cmd("GET").arg(key).get_packed_command())?);
                }
            } else {
                reply = ask(&request)?;
            }
            client.write_all(&reply).ok()?;
        }
    };
    std::thread::spawn(move || {
        for client in listener.incoming().take(100).flatten() {
            std::thread::spawn(move || serve(client));
        }
    });
    url
}

/// The bytes of one value in Redis's protocol.
fn read_value(stream: &mut BufReader<TcpStream>) -> Option<Vec<u8>> {
    let mut value = Vec::new();
    stream.read_until(b'\n', &mut value).ok()?;
    let length = String::from_utf8_lossy(value.get(1..)?).trim().parse::<u64>();
    match (value[0], length) {
        (b'$', Ok(length)) => drop(stream.take(length + 2).read_to_end(&mut value).ok()?),
        (b'*', Ok(length)) => {
            for _ in 0..length {
                value.extend(read_value(stream)?);
            }
        }
        _ => {}
    }
    Some(value)
}

#[actix_web::test]
async fn no_script_crosses_slots_on_a_cluster_behind_a_proxy() {
    let node = cluster_node();
    node.run::<()>("CLUSTER ADDSLOTSRANGE 0 16383");
    let is_up = async || node.run::<String>("CLUSTER INFO").contains("cluster_state:ok");
    within(20, "the cluster is up", is_up).await;
    node.run::<()>("CONFIG SET slowlog-log-slower-than 0 slowlog-max-len 100000");

    let backend = Redis::connect(splitting_proxy(node.port)).await.unwrap();
    let app = TestApp::behind(&limiter(backend, 2, 5000)).await;
    assert_eq!(app.statuses("/", 3).await, [200, 200, 429]);
    // Valkey 9.1 fails every app's scripts once one has crossed slots.
    assert_eq!(node.run::<u8>("EVAL return(redis.call('INCR',KEYS[1])) 1 other-app"), 1);
    for entry in node.run::<Vec<Vec<redis::Value>>>("SLOWLOG GET -1") {
        let words: Vec<Vec<u8>> = redis::from_redis_value_ref(&entry[3]).unwrap();
        assert!(words[0] != b"MGET" || words.len() == 2, "a script read several keys");
    }
}

#[actix_web::test]
async fn a_slow_token_service_is_waited_for_and_asked_once() {
    let server = RedisServer::default();
    server.run::<()>("ACL SETUSER app on >token ~* +@all");
    let fetches = Arc::new(AtomicU32::new(0));
    let counted = Arc::clone(&fetches);
    let callback = move || {
        counted.fetch_add(1, Relaxed);
        async {
            sleep_ms(2000).await;
            Ok(BasicAuth::new("app".into(), "token".into()))
        }
    };
    let window = WindowSize::minutes_or_panic(1);
    let backend = Redis::connect_with(server.url(), window, |it| it.credentials(callback));
    let app = TestApp::behind(&limiter(backend.await.unwrap(), 2, 1000)).await;
    assert_eq!(app.statuses("/", 3).await, [200, 200, 429]);
    let connections = async || server.run::<String>("CLIENT LIST").matches("user=app").count() == 2;
    within(1, "the worker connects too", connections).await;
    assert_eq!(fetches.load(Relaxed), 1);
}

#[rate_limit(namespace = "idle-route", per_minute = 100, backend_timeout = "2s")]
#[get("/")]
async fn route() -> &'static str {
    ""
}

#[actix_web::test]
async fn an_idle_instance_sends_next_to_nothing_and_wakes_to_the_present() {
    let (quiet, server) = (RedisServer::default(), RedisServer::default());
    let node = Server::start(
        env!("CARGO_BIN_EXE_node"),
        &[("REDIS_URL", &quiet.url()), ("WORKERS", "16")],
    );
    for _ in 0..64 {
        node.get("/open", &[("client", "a"), ("connection", "close")]);
    }
    let mut sleepers = Vec::new();
    for _ in 0..4 {
        sleepers.push(registry(&server.url()).await);
    }
    let attribute = TestApp::with(&sleepers[0], route).await;
    let middleware = TestApp::behind(&sleepers[1].middleware("idle-site").unwrap()).await;
    assert_eq!(attribute.get("/").await.limit(), Some(100));

    sleep_ms(30_000).await;
    let before = quiet.stat("total_commands_processed");
    sleep_ms(10_000).await;
    // Reading the number takes three commands.
    assert!(quiet.stat("total_commands_processed") - before <= 3 + 1);

    let operator = registry(&server.url()).await;
    operator.publish_limit("idle-route", "7/minute".parse().unwrap()).await.unwrap();
    operator.publish_limit("idle-site", "5/minute".parse().unwrap()).await.unwrap();
    operator.ban("198.51.100.7", Duration::from_hours(1)).await.unwrap();
    // A host may close idle connections, too.
    server.run::<()>("CLIENT KILL TYPE normal");
    sleep_ms(500).await;
    assert_eq!(attribute.get("/").await.limit(), Some(7));
    assert_eq!(middleware.send(from("198.51.100.7", "/")).await.status, 403);
    assert!(sleepers[2].client("idle-site", "198.51.100.7").unwrap().spend(1).await.is_err());
    let usage = sleepers[3].client("idle-site", "203.0.113.7").unwrap().usage().await.unwrap();
    assert_eq!(usage.windows[0].limit, Some(5));
}

#[actix_web::test]
async fn evictions_are_logged_and_counted() {
    let (logs, server) = (Logs::capture(), RedisServer::default());
    server.run::<()>(&documented_acl("limiter"));
    let registry = registry(&server.url().replace("//", "//limiter:secret@")).await;
    assert_eq!(registry.evictions().await.unwrap(), []);

    for key in 0..50 {
        registry.client("idle-site", &format!("198.51.100.{key}")).unwrap().spend(1).await.unwrap();
    }
    server.run::<()>("CONFIG SET maxmemory-policy volatile-lru maxmemory 1");
    let is_logged = async || logs.lines().iter().any(|line| line.contains("has evicted"));
    within(15, "it is logged", is_logged).await;
    assert_eq!(
        registry.evictions().await.unwrap(),
        [("default".into(), server.stat("evicted_keys"))]
    );
}

#[actix_web::test]
async fn a_server_that_refuses_time_in_scripts_is_named() {
    let server = RedisServer::with_options(&["--rename-command", "TIME", ""]);
    let error = Redis::connect(server.url()).await.unwrap_err();
    assert!(matches!(error, ConfigError::RedisWithoutTime) && error.to_string().contains("TIME"));
}

/// How many guesses each of 20 accounts gets on average, while a daily limit's keys fill Redis four times over.
async fn guesses_under(policy: &str) -> f64 {
    let server = RedisServer::default();
    let backend = Redis::connect(server.url()).await.unwrap();
    let limiter = |namespace: &str, limit: &str| {
        let limiter = actix_trypema::TrypemaLimiter::builder(backend.clone()).namespace(namespace);
        limiter.extractor(actix_trypema::extract::Bearer).limit(limit.parse().unwrap())
    };
    let login = limiter("login", "5/15m").block_for(Duration::from_mins(30)).build().unwrap();
    let daily = limiter("daily", "100/day").build().unwrap();
    let (memory, mut guesses) = (server.stat("used_memory") + 1_000_000, 0_u32);
    server.run::<()>(&format!("CONFIG SET maxmemory {memory} maxmemory-policy {policy}"));
    for round in 0..5 {
        for account in 0..20 {
            let account = login.client(&account.to_string()).unwrap();
            for _ in 0..6 {
                guesses += u32::from(account.spend(1).await.is_ok());
            }
        }
        for batch in 0..if round < 4 { 50 } else { 0 } {
            let spend =
                async |key| daily.client(&format!("{round}-{batch}-{key}")).unwrap().spend(1).await;
            futures_util::future::join_all((0..100).map(spend)).await;
        }
        // An instance repeats a refusal for a second.
        sleep_ms(1100).await;
    }
    f64::from(guesses) / 20.0
}

#[actix_web::test]
async fn the_advised_policy_keeps_blocked_logins_blocked() {
    let policies =
        ["noeviction", "volatile-ttl", "volatile-lru", "volatile-lfu", "volatile-random"];
    let guesses = futures_util::future::join_all(policies.map(guesses_under)).await;
    println!("guesses: {:?}", policies.iter().zip(&guesses).collect::<Vec<_>>());
    assert!(guesses[0] <= 5.0 && guesses[1] > 5.0);
}
