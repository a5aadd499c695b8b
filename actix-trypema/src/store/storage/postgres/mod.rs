//! Postgres, as a storage.

mod backend;
mod fault;
mod pool;
mod table;
mod url;

pub use self::backend::Postgres;
