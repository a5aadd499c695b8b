//! A client's key: plain, as an extractor finds it, and as stores keep it.

mod namespace;
mod plain;
mod stored;
mod text;

pub use self::{
    namespace::Namespace,
    plain::{Key, Plain},
    stored::StoredKey,
    text::{KeyText, derived_key, parse_derived_key},
};
