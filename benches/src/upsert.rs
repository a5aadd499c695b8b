//! A fixed window in a database: one prepared upsert for each request.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use actix_web::{HttpRequest, web};
use tokio_postgres::NoTls;

use crate::subject::{Setup, empty};

const CONNECTIONS: usize = 16;
const CREATE: &str = "CREATE TABLE IF NOT EXISTS hits (key text PRIMARY KEY, hour bigint NOT NULL, count bigint NOT NULL)";
const UPSERT: &str = "INSERT INTO hits VALUES ($1, $2, 1) ON CONFLICT (key) DO UPDATE SET hour = excluded.hour, \
    count = CASE WHEN hits.hour = excluded.hour THEN hits.count + 1 ELSE 1 END RETURNING count";

fn key_and_hour(request: &HttpRequest) -> (String, i64) {
    let seconds = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    (request.peer_addr().unwrap().ip().to_string(), seconds as i64 / 3600)
}

pub async fn on_postgres(url: &str) -> Setup {
    let mut connections = Vec::new();
    for _ in 0..CONNECTIONS {
        let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
        actix_web::rt::spawn(connection);
        client.batch_execute(CREATE).await.unwrap();
        // As in a pool, a request has its connection to itself.
        connections
            .push(futures_util::lock::Mutex::new((client.prepare(UPSERT).await.unwrap(), client)));
    }
    let pool = Arc::new((connections, AtomicUsize::new(0)));
    let handler = move |request: HttpRequest| {
        let (pool, (key, hour)) = (Arc::clone(&pool), key_and_hour(&request));
        async move {
            let (connections, turn) = &*pool;
            let (upsert, client) =
                &*connections[turn.fetch_add(1, Relaxed) % CONNECTIONS].lock().await;
            client.query_one(upsert, &[&key, &hour]).await.unwrap();
            empty().await
        }
    };
    Arc::new(move |app| _ = app.service(web::resource("/").to(handler.clone())))
}

/// As durable as ours.
pub fn on_sqlite(path: &str) -> Setup {
    let connection = rusqlite::Connection::open(path).unwrap();
    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL").unwrap();
    connection.execute_batch(CREATE).unwrap();
    let connection = Arc::new(Mutex::new(connection));
    let handler = move |request: HttpRequest| {
        let (connection, row) = (Arc::clone(&connection), key_and_hour(&request));
        let upsert = move || {
            let connection = connection.lock().unwrap();
            connection.prepare_cached(UPSERT)?.query_one(row, |row| row.get::<_, i64>(0))
        };
        async {
            web::block(upsert).await.unwrap().unwrap();
            empty().await
        }
    };
    Arc::new(move |app| _ = app.service(web::resource("/").to(handler.clone())))
}
