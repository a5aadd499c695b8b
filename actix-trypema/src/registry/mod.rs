//! What attributes find in app data: named backends, the client's address, and defaults.

mod app_data;
mod bans;
mod builder;
mod changes;
mod client;
mod client_ip;
mod config;
mod credit;
mod decision;
mod health;
mod limited;
mod live;
mod managing;
mod namespace;
mod policies;
#[expect(clippy::module_inception, reason = "a file is named for its type")]
mod registry;
mod spending;
mod verify;

pub use self::{
    bans::Ban,
    builder::RegistryBuilder,
    client::{Client, Limiters},
    decision::{Admitted, Refused},
    limited::{LimitedClient, NamespaceRefusals, Refusals},
    namespace::PublishedLimit,
    policies::{LimitSource, Policies, PolicyInfo, WindowLimit},
    registry::Registry,
};
