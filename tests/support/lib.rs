//! What the tests share: an app to call, backends to run on, servers to start and logs to read.

mod app;
mod backends;
#[cfg(feature = "redis")]
mod cluster;
mod logs;
mod nginx;
#[cfg(feature = "postgres")]
mod postgres;
mod process;
#[cfg(feature = "redis")]
mod proxy;
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
mod readme {}
#[cfg(feature = "redis")]
mod redis_server;
mod relay;
mod storages;

#[cfg(feature = "sqlite")]
pub use self::storages::OnSqlite;
pub use self::{
    app::{Reply, TestApp, address, from, get, header_number, sleep_ms, used, within},
    backends::{Fixture, OnLocal, OnTestClock, Stoppable, per_minute},
    logs::Logs,
    nginx::Nginx,
    process::{HttpReply, Server, free_port, signal},
    relay::Relay,
    storages::{Memory, OnCustom},
};
#[cfg(feature = "redis")]
pub use self::{
    backends::{OnHybrid, OnRedis},
    cluster::{Cluster, cluster_node},
    proxy::Twemproxy,
    redis_server::RedisServer,
};
#[cfg(feature = "postgres")]
pub use self::{
    postgres::{PgBouncer, PostgresServer},
    storages::{OnOwnPostgres, OnPostgres},
};
