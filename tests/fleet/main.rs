//! `Redis` and `Hybrid` against real servers: several instances, floods and outages.

mod atomic;
mod batches;
mod calendar;
mod cluster;
mod controls;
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
mod proxies;
mod sentinel;
mod setup;
mod slots;
mod soak;
mod soak_billing;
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
trait Shared: actix_trypema_suite::Fixture + std::ops::Deref<Target = RedisServer> {}

impl<F: actix_trypema_suite::Fixture + std::ops::Deref<Target = RedisServer>> Shared for F {}
