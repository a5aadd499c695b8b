//! What an attribute or a middleware builder says: how a request is read, and how it is answered.

pub mod allow;
pub mod ban;
pub mod error_info;
pub mod extract;
pub mod failure;
pub mod headers;
pub mod http_limiter;
pub mod intern;
#[cfg(feature = "utoipa")]
pub mod operation_name;
pub mod options;
#[expect(clippy::module_inception, reason = "a file is named for its type")]
pub mod policy;
pub mod request;
pub mod responder;
pub mod site;
