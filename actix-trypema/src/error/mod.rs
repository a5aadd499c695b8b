//! What can go wrong: in the set-up, in a backend, and in managing a client.

mod backend;
mod config;
mod manage;

pub use self::{backend::*, config::*, manage::*};
