//! From a URL to a connection: TLS, credentials and Sentinels. `transport` uses the connections.

mod connection;
mod connector;
mod credentials;
mod sentinel;
mod server;
#[cfg(feature = "__redis-tls")]
mod tls;
pub mod url;

pub use self::{
    connection::{Connection, in_time, ping},
    connector::Connector,
    credentials::Credentials,
    sentinel::SENTINEL_RIGHTS,
    server::Access,
};
