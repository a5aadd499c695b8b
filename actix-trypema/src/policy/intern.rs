use std::{collections::BTreeSet, sync::Mutex};

use crate::sync::lock;

/// A lasting copy of a name or a number from the set-up. Each text is leaked once.
pub fn intern(text: &str) -> &'static str {
    static TEXTS: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut texts = lock(&TEXTS);
    let text = texts.get(text).copied().unwrap_or_else(|| String::leak(text.into()));
    texts.insert(text);
    text
}
