//! What operators set for every instance, and what they are shown of all of them.

mod bans;
mod change;
mod refused;
mod state;

pub use self::{
    change::Change,
    refused::{LIST_LIFETIME, RefusedClient},
    state::{Controls, Watcher},
};
