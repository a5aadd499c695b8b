//! What Postgres and SQLite have in common: processes that share them, restarts, and rows that expire.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use actix_trypema::{Limit, Registry};
use actix_trypema_suite::{
    Fixture, OnPostgres, OnSqlite, Server, TestApp, address, from, on_databases, used, within,
};
use futures_util::future::try_join_all;

on_databases!(
    two_processes_admit_exactly_the_limit_between_them,
    no_answered_decision_is_lost_with_a_killed_process,
    all_is_kept_over_a_restart_and_reaches_other_instances,
    a_flood_of_keys_leaves_the_table_bounded,
    the_stored_format_is_read,
);

trait Database: Fixture {
    fn node(&self) -> Server;

    fn rows(&self) -> u64;

    fn insert(&self, key: &str, hex: &str);
}

impl Database for OnPostgres {
    fn node(&self) -> Server {
        Server::start(env!("CARGO_BIN_EXE_node"), &[("DATABASE_URL", &self.url())])
    }

    fn rows(&self) -> u64 {
        self.run("SELECT count(*) FROM actix_trypema").parse().unwrap()
    }

    fn insert(&self, key: &str, hex: &str) {
        self.run(&format!(
            "INSERT INTO actix_trypema (key, value, expires) VALUES ('{key}', '\\x{hex}', NULL)"
        ));
    }
}

impl Database for OnSqlite {
    fn node(&self) -> Server {
        Server::start(
            env!("CARGO_BIN_EXE_node"),
            &[("DATABASE_FILE", self.path().to_str().unwrap())],
        )
    }

    fn rows(&self) -> u64 {
        let count = "SELECT count(*) FROM actix_trypema";
        self.connection().query_row(count, [], |row| row.get::<_, u32>(0)).unwrap().into()
    }

    fn insert(&self, key: &str, hex: &str) {
        let insert = format!(
            "INSERT INTO actix_trypema (key, value, expires) VALUES ('{key}', x'{hex}', NULL)"
        );
        self.connection().execute_batch(&insert).unwrap();
    }
}

async fn registry(database: &impl Database, limit: Limit) -> Registry {
    let registry = Registry::builder().backend("default", database.backend(60).await);
    registry.limit("site", limit.clone()).limit("unsynced", limit).build().unwrap()
}

async fn two_processes_admit_exactly_the_limit_between_them(database: impl Database + Sync) {
    // Both find it without a table.
    let nodes = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| database.node())).map(|it| it.join().unwrap())
    });
    let admitted: usize = std::thread::scope(|scope| {
        let hit = |node: &Server| {
            (0..50).filter(|_| node.get("/exact", &[("client", "a")]).status() == 200).count()
        };
        let threads: Vec<_> =
            nodes.iter().cycle().take(8).map(|node| scope.spawn(move || hit(node))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    assert_eq!(admitted, 100);
}

async fn no_answered_decision_is_lost_with_a_killed_process(database: impl Database) {
    let (node, answered) = (database.node(), AtomicU64::new(0));
    let load = || {
        let url = format!("{}/unsynced", node.origin);
        let agent = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).build());
        while let Ok(reply) = agent.get(&url).header("client", "a").call() {
            answered.fetch_add(reply.headers().contains_key("x-ratelimit-limit").into(), Relaxed);
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(load);
        }
        std::thread::sleep(Duration::from_millis(700));
        node.signal("KILL");
    });
    let key = actix_trypema::derived_key("unsynced", "a");
    let registry = registry(&database, Limit::per_hour(1_000_000)).await;
    let (stored, answered) =
        (used(&registry.listed_client("unsynced", &key).unwrap()).await, answered.into_inner());
    assert!(answered > 0 && stored >= answered, "{answered} were answered, and {stored} stored");
}

async fn all_is_kept_over_a_restart_and_reaches_other_instances(database: impl Database) {
    let hour = Duration::from_hours(1);
    let (first, other) = (
        registry(&database, Limit::per_month(9)).await,
        registry(&database, Limit::per_month(9)).await,
    );
    first.ban("198.51.100.0/24", hour).await.unwrap();
    first.publish_limit("site", Limit::per_month(3)).await.unwrap();
    first.client("site", "192.0.2.1").unwrap().block(hour).await.unwrap();
    assert_eq!(TestApp::behind(&first.middleware("site").unwrap()).await.admitted("/", 5).await, 3);
    let has_all = async || {
        let refusals: Vec<_> =
            other.limited().await.unwrap().iter().map(|it| it.refusals).collect();
        (other.known_bans().len(), other.published_limits().len(), refusals) == (1, 1, vec![2])
    };
    within(3, "it reaches the other instance", has_all).await;
    drop((first, other));

    let restarted = registry(&database, Limit::per_month(9)).await;
    restarted.health().await.unwrap();
    let app = TestApp::behind(&restarted.middleware("site").unwrap()).await;
    for (peer, status) in [("203.0.113.7", 429), ("192.0.2.1", 429), ("198.51.100.9", 403)] {
        assert_eq!(app.send(from(peer, "/")).await.status, status);
    }
    assert_eq!(app.send(from("192.0.2.2", "/")).await.limit(), Some(3));
}

async fn a_flood_of_keys_leaves_the_table_bounded(database: impl Database) {
    let registry = registry(&database, Limit::per_second(5)).await;
    let lasting = registry.client("site", "192.0.2.1").unwrap();
    lasting.set_limit(actix_trypema::trypema::WindowSize::seconds_or_panic(1), 7).await.unwrap();
    for wave in 0..4_u32 {
        for batch in 0..30 {
            let spend = async |key: u32| {
                registry
                    .client("site", &address(wave * 3000 + batch * 100 + key))
                    .unwrap()
                    .spend(1)
                    .await
            };
            try_join_all((0..100).map(spend)).await.unwrap();
        }
        assert!(database.rows() <= 5000, "{} after wave {wave}", database.rows());
        database.pass_ms(2100).await;
    }
    assert_eq!(lasting.usage().await.unwrap().windows[0].limit, Some(7));
}

/// As docs/stored-format.md has it.
async fn the_stored_format_is_read(database: impl Database) {
    drop(database.backend(60).await);
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    // An override of 2 an hour.
    let record =
        ["000000000000000000000000", "05100e0000", "0000", "00000000000020", "02000000000000"];
    database.insert("actix-trypema.v2:site_203.0.113.7", &record.concat());
    let mut head = [0; 1024];
    head[4 * 0xea] = 1;
    database.insert("actix-trypema.v2:controls", &hex(&head));
    database.insert("actix-trypema.v2:controls.ea", &hex(b"ban 198.51.100.0/24\t4000000000000\n"));

    let registry = registry(&database, Limit::per_hour(9)).await;
    let app = TestApp::behind(&registry.middleware("site").unwrap()).await;
    assert_eq!(app.admitted("/", 3).await, 2);
    assert_eq!(app.send(from("198.51.100.1", "/")).await.status, 403);
    assert!(registry.unban("198.51.100.0/24").await.unwrap());
}
