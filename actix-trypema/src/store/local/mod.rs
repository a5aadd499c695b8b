//! Counting in this process, on Trypema's local provider.

mod backend;
mod clients;
mod counter;
mod window;

pub use self::backend::Local;
