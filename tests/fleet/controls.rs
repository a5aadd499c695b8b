//! Running a fleet from one place: bans, published limits, blocks, the most refused, and health.

use std::time::Duration;

use actix_trypema::{Backend, Hybrid, Limit, Redis, Registry};
use actix_trypema_suite::{
    Cluster, RedisServer, TestApp, Twemproxy, address, from, sleep_ms, within,
};
use futures_util::future::{join, try_join_all};

use crate::calendar::Clock;

const HOUR: Duration = Duration::from_hours(1);

struct Instance {
    registry: Registry,
    app: TestApp,
}

impl Instance {
    async fn on(backend: impl Backend) -> Self {
        let registry = Registry::builder().backend("default", backend);
        let registry = registry.limit("site", Limit::per_day(3)).build().unwrap();
        let limiter =
            registry.middleware_builder("site").unwrap().backend_timeout(Duration::from_secs(1));
        Self { app: TestApp::behind(&limiter.build().unwrap()).await, registry }
    }

    async fn at(url: &str) -> Self {
        Self::on(Redis::connect(url).await.unwrap()).await
    }

    async fn status(&self, peer: &str) -> u16 {
        self.app.send(from(peer, "/")).await.status
    }

    /// How many bans it enforces, and its limit.
    fn state(&self) -> (usize, Option<u64>) {
        let site = self.registry.policies().into_iter().find(|it| it.namespace == "site").unwrap();
        (self.registry.known_bans().len(), site.limits.first().and_then(|it| it.limit))
    }

    async fn comes_to(&self, state: (usize, Option<u64>)) {
        within(2, &format!("{state:?}"), async || self.state() == state).await;
    }
}

async fn everything_reaches_every_instance(url: &str) {
    let (a, b) = (Instance::at(url).await, Instance::on(Hybrid::connect(url).await.unwrap()).await);
    let (ban, publish) = (
        a.registry.ban("198.51.100.0/24", HOUR),
        b.registry.publish_limit("site", Limit::per_day(5)),
    );
    let (banned, published) = join(ban, publish).await;
    banned.and(published).unwrap();
    let later = Instance::at(url).await;
    assert_eq!(later.status("198.51.100.7").await, 403);
    assert_eq!(later.app.admitted("/", 9).await, 5);
    for instance in [&a, &b] {
        instance.comes_to((1, Some(5))).await;
        assert_eq!(instance.status("198.51.100.7").await, 403);
        assert_eq!(instance.app.admitted("/", 3).await, 0);
        instance.registry.health().await.unwrap();
    }
    let counts = async || {
        Vec::from_iter(
            a.registry.limited().await.unwrap().into_iter().map(|it| (it.key, it.refusals)),
        )
    };
    within(2, "all refusals are summed", async || counts().await == [("203.0.113.7".into(), 10)])
        .await;

    assert!(b.registry.unban("198.51.100.0/24").await.unwrap());
    b.registry.publish_limit("site", Limit::unlimited()).await.unwrap();
    a.comes_to((0, None)).await;
    b.registry.client("site", "192.0.2.1").unwrap().block(HOUR).await.unwrap();
    within(2, "the block holds without a limit", async || a.status("192.0.2.1").await == 429).await;
    assert!(later.registry.withdraw_limit("site").await.unwrap());
    a.comes_to((0, Some(3))).await;
}

fn restrict(server: &RedisServer) {
    server.run::<()>(&crate::setup::documented_acl("limiter"));
}

fn as_limiter(url: &str) -> String {
    url.replace("://", "://limiter:secret@")
}

#[actix_web::test]
async fn on_one_server_under_the_manuals_rights() {
    let server = RedisServer::default();
    restrict(&server);
    everything_reaches_every_instance(&as_limiter(&server.url())).await;
    assert!(server.run::<Vec<actix_trypema::redis::Value>>("ACL LOG").is_empty());
}

#[actix_web::test]
async fn on_a_cluster_whose_every_shard_counts_for_health() {
    let cluster = Cluster::start().await;
    cluster.nodes().for_each(restrict);
    everything_reaches_every_instance(&as_limiter(&cluster.url())).await;
    let instance = Instance::at(&cluster.url()).await;
    for primary in &cluster.primaries {
        within(5, "it is healthy", async || instance.registry.health().await.is_ok()).await;
        primary.run::<()>("CLIENT PAUSE 1200 WRITE");
        assert!(instance.registry.health().await.is_err());
    }
}

#[actix_web::test]
async fn behind_a_proxy_whose_every_shard_counts_for_health() {
    let proxy = Twemproxy::start();
    everything_reaches_every_instance(&proxy.url).await;
    let instance = Instance::at(&proxy.url).await;
    for shard in &proxy.shards {
        within(5, "it is healthy", async || instance.registry.health().await.is_ok()).await;
        shard.kill();
        assert!(instance.registry.health().await.is_err());
        shard.start();
    }
}

#[actix_web::test]
async fn through_sentinels_and_a_failover() {
    let primary = RedisServer::default();
    let (replica, sentinels) = (primary.replica().await, primary.sentinels().await);
    let url = format!("redis+sentinel://127.0.0.1:{}/service", sentinels[0].port);
    everything_reaches_every_instance(&url).await;
    let (a, b) = (Instance::at(&url).await, Instance::at(&url).await);
    a.registry.ban("192.0.2.1", HOUR).await.unwrap();
    primary.replicate_to(&replica).await;
    primary.kill();
    within(30, "a ban is taken", async || a.registry.ban("192.0.2.2", HOUR).await.is_ok()).await;
    within(5, "it is healthy", async || b.registry.health().await.is_ok()).await;
    b.comes_to((2, Some(3))).await;
}

#[actix_web::test]
async fn they_stay_in_force_through_an_outage_and_follow_what_redis_has_after_it() {
    let server = RedisServer::default();
    let url = server.url().replace("://", "://default:hunter2@");
    let (a, b) = (Instance::at(&url).await, Instance::at(&url).await);
    a.registry.ban("198.51.100.0/24", HOUR).await.unwrap();
    a.registry.publish_limit("site", Limit::per_day(5)).await.unwrap();
    b.comes_to((1, Some(5))).await;
    b.registry.client("site", "192.0.2.1").unwrap().block(HOUR).await.unwrap();

    server.pause();
    let stalled = b.registry.health().await.unwrap_err().to_string();
    assert_eq!(stalled, r#""default" cannot decide, as the backend did not answer within 200ms"#);
    server.kill();
    sleep_ms(1200).await;
    let down = b.registry.health().await.unwrap_err().to_string();
    assert!(down.contains("refused") && !down.contains("hunter2"), "{down}");
    assert_eq!([b.status("198.51.100.7").await, b.status("192.0.2.1").await], [403, 429]);
    assert_eq!(b.state(), (1, Some(5)));
    assert!(
        b.registry.unban("198.51.100.0/24").await.is_err() && b.registry.limited().await.is_err()
    );

    // It starts empty, and the new changes get the numbers of the lost ones.
    server.start();
    let c = Instance::at(&url).await;
    for number in 0..3 {
        c.registry.ban(&address(number), HOUR).await.unwrap();
    }
    b.comes_to((3, Some(3))).await;
    let is_told = async || c.registry.limited().await.unwrap().len() == 1;
    within(3, "the refusal during the outage is listed", is_told).await;
}

#[actix_web::test]
async fn a_limit_that_is_off_does_not_fail_closed_because_someone_is_blocked() {
    let server = RedisServer::default();
    let registry =
        Registry::builder().backend("default", Redis::connect(server.url()).await.unwrap());
    let registry = registry.on_backend_error(actix_trypema::BackendErrorPolicy::FailClosed);
    let registry = registry.limit("site", Limit::unlimited()).build().unwrap();
    let app = TestApp::behind(&registry.middleware("site").unwrap()).await;
    registry.client("site", "192.0.2.1").unwrap().block(HOUR).await.unwrap();
    server.kill();
    assert_eq!(app.get("/").await.status, 200);
    assert_eq!(app.send(from("192.0.2.1", "/")).await.status, 429);
}

#[test]
fn the_calls_work_from_any_thread_and_without_a_runtime() {
    let server = RedisServer::default();
    let calls = async move {
        let registry = Registry::builder().backend("default", Redis::connect(server.url()).await?);
        let registry = registry.limit("site", Limit::per_day(3)).build()?;
        registry.ban("192.0.2.1", HOUR).await?;
        registry.publish_limit("site", Limit::per_day(5)).await?;
        registry.client("site", "alice")?.block(HOUR).await?;
        registry.health().await?;
        let found = (registry.bans().await?.len(), registry.limited().await?.len());
        let were_there =
            registry.unban("192.0.2.1").await? && registry.withdraw_limit("site").await?;
        Ok::<_, Box<dyn std::error::Error + Send + Sync>>((found, were_there))
    };
    let result = std::thread::spawn(|| futures_executor::block_on(calls)).join().unwrap();
    assert_eq!(result.unwrap(), ((1, 0), true));
}

#[actix_web::test]
async fn many_changes_at_once_are_all_kept_and_an_idle_instance_polls_one_value() {
    let server = RedisServer::default();
    let (a, b) = (Instance::at(&server.url()).await, Instance::at(&server.url()).await);
    let ban =
        async |number| [&a, &b][number as usize % 2].registry.ban(&address(number), HOUR).await;
    try_join_all((0..12_000).map(ban)).await.unwrap();
    a.comes_to((12_000, Some(3))).await;
    b.comes_to((12_000, Some(3))).await;
    assert_eq!(Instance::at(&server.url()).await.state().0, 12_000);

    let sent = server.stat("total_net_output_bytes");
    let scans = server.calls_of("hscan");
    assert!(a.registry.unban(&address(7)).await.unwrap());
    b.comes_to((11_999, Some(3))).await;
    let scripts = server.script_calls();
    sleep_ms(1500).await;
    assert_eq!(server.script_calls(), scripts);
    assert!(server.calls_of("hscan") <= scans + 1);
    assert!(server.stat("total_net_output_bytes") - sent < 30_000);
}

#[actix_web::test]
async fn bans_that_have_ended_do_not_pile_up() {
    let server = RedisServer::default();
    let instance = Instance::at(&server.url()).await;
    for number in 0..2000 {
        instance.registry.ban(&address(number), Duration::from_millis(1)).await.unwrap();
    }
    let fields: Vec<String> = server.run("HKEYS actix-trypema.v2:controls");
    assert!(fields.iter().filter(|field| field.starts_with("ban ")).count() < 300);
}

#[actix_web::test]
async fn a_full_redis_is_unhealthy_and_still_takes_a_ban() {
    let server = RedisServer::default();
    let instance = Instance::at(&server.url()).await;
    server.run::<()>("CONFIG SET maxmemory 1");
    assert!(instance.registry.health().await.unwrap_err().to_string().ends_with("OOM"));
    instance.registry.ban("192.0.2.1", HOUR).await.unwrap();
    assert_eq!(instance.status("192.0.2.1").await, 403);
}

#[actix_web::test]
async fn a_user_with_fewer_rights_keeps_limiting() {
    let server = RedisServer::default();
    Instance::at(&server.url()).await.registry.ban("192.0.2.1", HOUR).await.unwrap();
    for (number, (lacking, sees_bans)) in (0..).zip([("-hdel", true), ("-@hash -pexpire", false)]) {
        restrict(&server);
        server.run::<()>(&format!("ACL SETUSER limiter {lacking}"));
        let instance = Instance::at(&as_limiter(&server.url())).await;
        let mut statuses = Vec::new();
        for _ in 0..4 {
            statuses.push(instance.status(&address(number)).await);
            sleep_ms(300).await;
        }
        assert_eq!(statuses, [200, 200, 200, 429]);
        assert_eq!(instance.status("192.0.2.1").await == 403, sees_bans);
        instance.registry.health().await.unwrap();
        let error = instance.registry.ban("192.0.2.2", HOUR).await.unwrap_err();
        assert!(error.to_string().contains("+hdel"), "{error}");
    }
}

#[actix_web::test]
async fn a_client_with_one_percent_of_a_flood_is_first_and_no_secret_is_stored() {
    let server = RedisServer::default();
    let start = async || {
        // The refusals are made in process, and listed through Redis.
        let registry =
            Registry::builder().backend("default", Redis::connect(server.url()).await.unwrap());
        let registry = registry.backend("near", actix_trypema::Local::default());
        registry.limit_on("near", "api", Limit::per_day(1)).build().unwrap()
    };
    let (instances, reader) = ([start().await, start().await], start().await);
    for number in 0..1_010_000 {
        let key = if number % 101 == 0 { "sk-heavy".into() } else { format!("sk-{number}") };
        instances[number % 2].client("api", &key).unwrap().spend(2).await.unwrap_err();
    }
    let is_counted =
        async || reader.limited().await.unwrap().first().is_some_and(|it| it.refusals > 9500);
    within(3, "the flood is listed", is_counted).await;
    let limited = reader.limited().await.unwrap();
    assert_eq!(limited[0].key, actix_trypema::derived_key("api", "sk-heavy"));
    assert!(limited[0].refusals <= 10_000 && limited[1].refusals == 1 && limited.len() == 100);
    for key in server.keys().iter().filter(|key| key.contains("refused")) {
        let lists = server.run::<Vec<String>>(&format!("HVALS {key}")).concat();
        assert!(lists.len() < 25_000 && !lists.contains("sk-"));
        assert!((1..=600).contains(&server.run::<i64>(&format!("TTL {key}"))));
    }
    assert_eq!(server.calls_of("scan"), 3, "one page for each instance's look for format v1");
}

#[actix_web::test]
async fn refusals_are_listed_under_the_minute_of_rediss_clock() {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (redis_clock, app_clock) = (Clock::at(now + 3600), Clock::at(now - 1800));
    let server = RedisServer::with(&[], &redis_clock.env());
    let url = server.url();
    let env = [app_clock.env(), vec![("REDIS_URL", &url)]].concat();
    let node = actix_trypema_suite::Server::start(env!("CARGO_BIN_EXE_node"), &env);
    let refusals = (0..3).filter(|_| node.get("/daily/redis", &[("client", "a")]).status() == 429);
    assert_eq!(refusals.count(), 1);

    let registry = Registry::builder().backend("default", Redis::connect(&url).await.unwrap());
    let registry = registry.limit("daily-redis", Limit::per_day(2)).build().unwrap();
    within(5, "it is listed", async || registry.limited().await.unwrap().len() == 1).await;
}

#[actix_web::test]
async fn changes_follow_their_key_while_its_slot_moves() {
    let cluster = Cluster::start().await;
    let (ours, theirs) = (Instance::at(&cluster.url()).await, Instance::at(&cluster.url()).await);
    ours.registry.ban("198.51.100.1", HOUR).await.unwrap();
    let key = "actix-trypema.v2:controls";
    let has_key = |node: &&RedisServer| node.keys().iter().any(|it| it == key);
    let (from, others): (Vec<_>, Vec<_>) = cluster.primaries.iter().partition(has_key);
    let (from, to) = (from[0], others[0]);
    let slot: u16 = from.run(&format!("CLUSTER KEYSLOT {key}"));
    to.run::<()>(&format!(
        "CLUSTER SETSLOT {slot} IMPORTING {}",
        from.run::<String>("CLUSTER MYID")
    ));
    from.run::<()>(&format!(
        "CLUSTER SETSLOT {slot} MIGRATING {}",
        to.run::<String>("CLUSTER MYID")
    ));
    from.run::<()>(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", to.port));

    ours.registry.ban("198.51.100.2", HOUR).await.unwrap();
    theirs.comes_to((2, Some(3))).await;
    assert!(to.calls_of("asking") > 0);
}

#[actix_web::test]
async fn bans_that_are_made_at_once_cannot_pass_the_bound() {
    let server = RedisServer::default();
    let fill = "for n = 1, 99990 do \
        redis.call('HSET', KEYS[1], string.format('ban 10.%d.%d.%d/32', n / 65536, n / 256 % 256, n % 256), 9e12) end \
        redis.call('HSET', KEYS[1], 'head', '1 0')";
    let mut redis = actix_trypema::redis::Client::open(server.url()).unwrap();
    let mut call = actix_trypema::redis::cmd("EVAL");
    call.arg(fill).arg(1).arg("actix-trypema.v2:controls").exec(&mut redis).unwrap();
    let registry = Instance::at(&server.url()).await.registry;
    assert_eq!(registry.known_bans().len(), 99_990);

    let bans = (0..50).map(async |number| registry.ban(&address(number), HOUR).await);
    let results = futures_util::future::join_all(bans).await;
    assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 10);
    assert_eq!(registry.bans().await.unwrap().len(), 100_000);
}
