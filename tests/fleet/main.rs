//! The shared backends against real servers: several instances, floods and outages.

mod atomic;
#[cfg(any(feature = "postgres", feature = "redis-tls"))]
mod authority;
mod batches;
mod billing;
mod calendar;
mod cluster;
mod controls;
#[cfg(all(feature = "postgres", feature = "sqlite"))]
mod databases;
mod distance;
mod floods;
mod healing;
mod holds;
mod hosted;
mod hybrid;
mod instances;
mod key_floods;
mod outages;
mod overload;
mod owed;
#[cfg(feature = "postgres")]
mod postgres;
mod proxies;
mod sentinel;
mod setup;
mod slots;
mod soak;
mod soak_billing;
#[cfg(feature = "sqlite")]
mod sqlite;
mod stacks;
mod stored;
#[cfg(feature = "redis-tls")]
mod tls;
mod upgrade;
mod waiters;
mod workers;

use actix_trypema_suite::{RedisServer, Server};

/// A server process that counts in `redis`.
fn node(redis: &RedisServer) -> Server {
    Server::start(env!("CARGO_BIN_EXE_node"), &[("REDIS_URL", &redis.url())])
}

/// A fixture that has a Redis server.
trait Shared: actix_trypema_suite::Stoppable + std::ops::Deref<Target = RedisServer> {}

impl<F: actix_trypema_suite::Stoppable + std::ops::Deref<Target = RedisServer>> Shared for F {}
