//! Any store that can read and write a few keys as one step. The rules run in this process.

pub mod backend;
mod check;
mod controls;
mod driver;
mod keyspace;
#[cfg(feature = "__postgres")]
pub mod postgres;
mod records;
mod refused;
#[cfg(feature = "sqlite")]
pub mod sqlite;
#[cfg(any(feature = "__postgres", feature = "sqlite"))]
mod sweep;
mod transport;
mod update;

pub use self::{
    check::{CheckError, check},
    update::{Storage, StorageError, Update, Write},
};
