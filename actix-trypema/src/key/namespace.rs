use std::{
    collections::BTreeMap,
    hash::{Hash, Hasher},
    sync::{Arc, Mutex},
};

use super::{stored::StoredKey, text::KeyText};
use crate::{error::ConfigError, sync::lock};

/// The name of a budget. Each name is kept once for the life of the process, so this is cheap to copy
/// and to compare.
#[derive(Clone, Copy)]
pub struct Namespace(&'static Interned);

struct Interned {
    name: Arc<str>,
    index: usize,
    stem: KeyText,
}

static KNOWN: Mutex<BTreeMap<Arc<str>, Namespace>> = Mutex::new(BTreeMap::new());

impl Namespace {
    pub fn new(name: &str) -> Result<Self, ConfigError> {
        let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
        if !(1..=32).contains(&name.len()) || !name.bytes().all(is_allowed) {
            return Err(ConfigError::InvalidNamespace(name.into()));
        }
        Ok(Self::intern(name))
    }

    /// A namespace for the library's own keys, which no limiter can have.
    pub fn reserved() -> Self {
        Self::intern("")
    }

    /// Whether any limiter has been made with that name.
    pub fn exists(name: &str) -> bool {
        lock(&KNOWN).contains_key(name)
    }

    fn intern(name: &str) -> Self {
        let mut known = lock(&KNOWN);
        let index = known.len();
        *known.entry(name.into()).or_insert_with_key(|name| {
            let (name, stem) = (Arc::clone(name), KeyText::stem(name));
            Self(Box::leak(Box::new(Interned { name, index, stem })))
        })
    }

    pub fn name(self) -> &'static Arc<str> {
        &self.0.name
    }

    /// A small number that no other namespace has.
    pub fn index(self) -> usize {
        self.0.index
    }

    /// The client's key as stores keep it, and as `RejectionInfo` shows it.
    pub fn key_text(self, key: &StoredKey) -> KeyText {
        self.0.stem.with(key)
    }
}

impl PartialEq for Namespace {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Namespace {}

impl Hash for Namespace {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.index().hash(state);
    }
}
