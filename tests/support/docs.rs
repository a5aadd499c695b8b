//! Compiles every Rust example in the manual.

#[doc = include_str!("../../README.md")]
mod readme {}

#[doc = include_str!("../../docs/attribute.md")]
mod attribute {}

#[cfg(feature = "redis")]
#[doc = include_str!("../../docs/backends.md")]
mod backends {}

#[doc = include_str!("../../docs/keys.md")]
mod keys {}

#[doc = include_str!("../../docs/login.md")]
mod login {}

#[doc = include_str!("../../docs/middleware.md")]
mod middleware {}

#[doc = include_str!("../../docs/operations.md")]
mod operations {}

#[doc = include_str!("../../docs/quotas.md")]
mod quotas {}

#[doc = include_str!("../../docs/responses.md")]
mod responses {}

#[doc = include_str!("../../docs/testing.md")]
mod testing {}
