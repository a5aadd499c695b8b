//! What attributes find in app data: named backends, the client's address, and defaults.

mod app_data;
mod builder;
mod client_ip;
mod config;
mod live;
mod namespaces;
mod policies;
mod verify;

pub use self::{
    builder::RegistryBuilder,
    namespaces::Registry,
    policies::{Policies, PolicyInfo, WindowLimit},
};
