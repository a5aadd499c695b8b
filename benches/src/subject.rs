//! Each limiter around the same empty handler, with the same key and the same headers.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use actix_trypema::{
    Hybrid, Local, Postgres, Redis, Sqlite,
    trypema::{WindowSize, redis::RedisKey},
};
use actix_web::{
    HttpResponse,
    web::{self, ServiceConfig},
};

use crate::{
    load::{Key, Load, Options, Store},
    ours, peers, upsert,
};

/// Puts a route on `/`. Every app configured with one shares its counts.
pub type Setup = Arc<dyn Fn(&mut ServiceConfig) + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Bare,
    Attribute,
    Middleware,
    /// A handler that calls `spend` on a `Client` that it already has.
    Spend,
    Governor,
    Extensible,
    /// A handler that counts its request in a database, as people write it by hand.
    Upsert,
}

/// In an hour, so that a refused client stays refused for the whole run.
pub const HIGH: u64 = 4_000_000_000;

pub fn limit(load: Load) -> u64 {
    if load.options == Options::Refused { 1 } else { HIGH }
}

pub async fn empty() -> HttpResponse {
    HttpResponse::Ok().finish()
}

impl Subject {
    pub const LIMITERS: [Self; 5] =
        [Self::Attribute, Self::Middleware, Self::Spend, Self::Governor, Self::Extensible];

    /// `None` where the subject has nothing like the load. A peer's Redis connection runs on the
    /// calling thread. For SQLite, `url` is a folder.
    pub async fn setup(self, load: Load, url: &str) -> Option<Setup> {
        let route = self.route(load, url).await?;
        if !load.has_two_scopes {
            return Some(route);
        }
        Some(Arc::new(move |app| {
            for path in ["/a", "/b"] {
                app.service(web::scope(path).configure(|scope| route(scope)));
            }
        }))
    }

    async fn route(self, load: Load, url: &str) -> Option<Setup> {
        static RUN: AtomicU32 = AtomicU32::new(0);
        let prefix = format!("bench-{}", RUN.fetch_add(1, Relaxed));
        let (key, hour) = (RedisKey::new_or_panic(prefix.clone()), WindowSize::hours_or_panic(1));
        let file = format!("{url}/{prefix}.db");
        let is_plain = matches!(
            load.options,
            Options::HeadersOff
                | Options::Refused
                | Options::Windows
                | Options::Bucket
                | Options::Month
                | Options::Credit
        );
        Some(match (self, load.store) {
            (Self::Bare, _) => Arc::new(|app| _ = app.service(web::resource("/").to(empty))),
            (Self::Governor, Store::Local) => peers::governor(load),
            (Self::Extensible, Store::Local) => peers::extensible_in_process(load),
            (Self::Extensible, Store::Redis | Store::Hybrid) => {
                peers::extensible_on_redis(load, url, &prefix).await
            }
            (Self::Upsert, Store::Postgres) => upsert::on_postgres(url).await,
            (Self::Upsert, Store::Sqlite) => upsert::on_sqlite(&file),
            (Self::Governor | Self::Extensible | Self::Upsert, _) => return None,
            (Self::Spend, _) if !is_plain || load.key != Key::Ipv4 => return None,
            (_, Store::Local) => ours::setup(self, load, Local::new(hour).unwrap()).await,
            (_, Store::Postgres) => {
                let backend = Postgres::connect_with(url, hour, |it| it.prefix(prefix)).await;
                ours::setup(self, load, backend.unwrap()).await
            }
            (_, Store::Sqlite) => {
                ours::setup(self, load, Sqlite::open_with(file, hour, |it| it).unwrap()).await
            }
            (_, Store::Hybrid) => {
                ours::setup(
                    self,
                    load,
                    Hybrid::connect_with(url, hour, |it| it.prefix(key)).await.unwrap(),
                )
                .await
            }
            (_, Store::Redis | Store::Cluster | Store::Stalled) => {
                ours::setup(
                    self,
                    load,
                    Redis::connect_with(url, hour, |it| it.prefix(key)).await.unwrap(),
                )
                .await
            }
        })
    }
}
