//! The runtime half of `#[rate_limit]`.

pub mod args;
pub mod gate;
pub mod site;
pub mod values;
