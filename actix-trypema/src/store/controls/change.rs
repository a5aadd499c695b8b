//! A change to the controls, and how it is stored.

use std::time::Duration;

use ipnet::IpNet;

#[derive(Clone)]
pub enum Change {
    /// A length of zero lifts the ban.
    Ban(IpNet, Duration),
    /// A namespace, and the text of its limit. `None` withdraws it.
    Limit(String, Option<String>),
    /// Some of the namespace's clients may be blocked for this long. Until then, a request whose
    /// limit is `unlimited` must ask the store all the same.
    Blocks(String, Duration),
}

impl Change {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Ban(..) => "ban",
            Self::Limit(..) => "limit",
            Self::Blocks(..) => "blocks",
        }
    }

    /// Its field and its value, which is empty for a removal. `now` is in Unix milliseconds.
    pub fn field(&self, now: u64) -> (String, String) {
        let end = |length: &Duration| (u128::from(now) + length.as_millis()).to_string();
        let (name, value) = match self {
            Self::Ban(range, length) if length.is_zero() => (range.to_string(), String::new()),
            Self::Ban(range, length) => (range.to_string(), end(length)),
            Self::Limit(namespace, text) => (namespace.clone(), text.clone().unwrap_or_default()),
            Self::Blocks(namespace, length) => (namespace.clone(), end(length)),
        };
        (format!("{} {name}", self.kind()), value)
    }

    /// The inverse of [`field`](Self::field). `None` for a field of any other kind.
    pub fn parse(field: &str, value: &str, now: u64) -> Option<Self> {
        let left =
            Duration::from_millis(value.parse().map_or(0, |end: u64| end.saturating_sub(now)));
        Some(match field.split_once(' ')? {
            ("ban", range) => Self::Ban(range.parse::<IpNet>().ok()?.trunc(), left),
            ("limit", name) => Self::Limit(name.into(), (!value.is_empty()).then(|| value.into())),
            ("blocks", namespace) => Self::Blocks(namespace.into(), left),
            _ => return None,
        })
    }
}
