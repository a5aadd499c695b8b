//! What attributes find in app data: named backends, the client's address, and defaults.

mod app_data;
mod bans;
mod builder;
mod changes;
mod client_ip;
mod config;
mod health;
mod limited;
mod live;
mod namespaces;
mod policies;
mod verify;

pub use self::{
    bans::Ban,
    builder::RegistryBuilder,
    changes::PublishedLimit,
    limited::LimitedClient,
    namespaces::Registry,
    policies::{LimitSource, Policies, PolicyInfo, WindowLimit},
};
