//! Who is counted: the extractors that turn a request into a key.

mod address;
mod bearer;
mod client_ip;
mod composite;
mod error;
mod extractor;
mod header;
mod hops;
mod or;
mod peer_ip;
mod proxies;
pub(crate) mod range;
mod real_ip;
pub(crate) mod route;

pub(crate) use self::{
    address::{embedded_ipv4, is_private},
    extractor::{counts_by_address, counts_by_credentials},
};
pub use self::{
    bearer::Bearer,
    client_ip::ClientIp,
    composite::Composite,
    error::KeyError,
    extractor::{Global, KeyExtractor},
    header::Header,
    or::Or,
    peer_ip::PeerIp,
    proxies::TrustedProxies,
    real_ip::RealIp,
};
pub use crate::key::Key;
