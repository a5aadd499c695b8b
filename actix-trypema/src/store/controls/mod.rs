//! What operators set for every instance, and what they are shown of all of them.

mod bans;
mod refused;
mod state;

#[cfg(feature = "redis")]
pub use self::refused::{MINUTE, MINUTES};
pub use self::{
    refused::RefusedClient,
    state::{Change, Controls, Watcher},
};
