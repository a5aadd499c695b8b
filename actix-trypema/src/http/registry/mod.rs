//! What attributes find in app data: named backends, the client's address, and defaults.

mod builder;
mod config;
mod lookup;
mod policies;
mod proxy_warning;
mod slots;
mod verify;

pub use self::{
    builder::RegistryBuilder,
    lookup::Registry,
    policies::{Policies, PolicyInfo, WindowLimit},
};
