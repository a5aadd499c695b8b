//! From a URL to a connection: TLS, credentials and Sentinels. `transport` uses the connections.

mod connection;
mod credentials;
mod sentinel;
mod server;
#[cfg(feature = "__tls")]
mod tls;
pub mod url;

pub use self::{
    connection::{Connection, Connector, in_time, ping},
    credentials::Credentials,
    sentinel::SENTINEL_RIGHTS,
    server::Access,
};
