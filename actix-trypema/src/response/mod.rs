//! What clients see: headers, refusals and their bodies.

mod headers;
mod responder;

pub(crate) use self::headers::{Advertiser, Notice, Written};
#[cfg(feature = "json")]
pub use self::responder::JsonResponder;
pub use self::responder::{RejectionInfo, RejectionResponder, TextResponder};
