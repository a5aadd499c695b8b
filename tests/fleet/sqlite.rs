//! What is particular to a file: its lock, its disk, and files that are not ours.

use std::time::Duration;

use actix_trypema::{ConfigError, Sqlite};
use actix_trypema_suite::{Fixture, OnSqlite, Server, TestApp, sleep_ms, within};
use futures_util::FutureExt;

use crate::{
    cluster::limiter,
    owed::{builder, comes_to, running},
};

#[test]
fn a_file_that_is_not_ours_is_refused_untouched() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    std::fs::write(path("notes.txt"), "Not a database. ".repeat(99)).unwrap();
    for (name, sql) in [
        ("app.db", "CREATE TABLE users (id)"),
        ("wal.db", "PRAGMA journal_mode = WAL; PRAGMA application_id = 7"),
    ] {
        rusqlite::Connection::open(path(name)).unwrap().execute_batch(sql).unwrap();
    }
    let contents = || {
        let files = std::fs::read_dir(&folder).unwrap().map(|file| file.unwrap().path());
        files
            .map(|path| (std::fs::read(&path).unwrap(), path))
            .collect::<std::collections::BTreeSet<_>>()
    };
    let before = contents();
    for name in ["notes.txt", "app.db", "wal.db", "no-such-folder/limits.db", ""] {
        let error = Sqlite::open(path(name)).unwrap_err();
        assert!(
            matches!(error, ConfigError::SqliteUnusable { .. }) && error.to_string().contains(name),
            "{error}"
        );
    }
    assert!(contents() == before);
}

#[actix_web::test]
async fn a_locked_file_blocks_no_worker_and_loses_no_cost() {
    let file = OnSqlite::default();
    let app = TestApp::behind(&limiter(file.backend(60).await, 9, 100)).await;
    let billed = builder(file.backend(60).await, "billed", "1000000/month")
        .backend_timeout(Duration::from_millis(500));
    let billed = billed.reserve_fn(|_| 2000).build().unwrap();
    let responses = running(&billed, 50, 10).await;

    let other = file.connection();
    other.execute_batch("BEGIN IMMEDIATE").unwrap();
    drop(responses);
    assert!(app.get("/").now_or_never().is_none());
    assert_eq!(app.get("/").await.status, 503);
    // That is longer than an update waits for the lock.
    sleep_ms(3500).await;
    drop(other);
    comes_to(&billed, 500).await;
    within(3, "limiting resumes", async || app.get("/").await.status == 200).await;
}

#[test]
fn a_full_disk_goes_to_the_failure_policy() {
    let file = OnSqlite::default();
    let mut command = std::process::Command::new("sh");
    command.args(["-c", "trap '' XFSZ; ulimit -f 400; exec $0", env!("CARGO_BIN_EXE_node")]);
    let node = Server::spawn(command.env("DATABASE_FILE", file.path()));
    let status = |route, client: u32| node.get(route, &[("client", &client.to_string())]).status();
    assert_eq!(status("/closed", 0), 200);
    assert!((1..2000).any(|client| status("/closed", client) == 503));
    assert_eq!([status("/closed", 2000), status("/open", 2000)], [503, 200]);
}
