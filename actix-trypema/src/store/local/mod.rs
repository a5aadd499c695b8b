//! Counting in this process, on Trypema's local provider.

mod backend;
mod clients;
mod counter;
mod window;
mod workers;

pub use self::backend::Local;
