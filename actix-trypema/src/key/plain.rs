use std::{
    borrow::Cow,
    fmt,
    net::{IpAddr, Ipv4Addr},
};

use ipnet::IpNet;

/// A client's plain key: an address, or any text. Make one with `.into()` from a `&str` or a
/// `String`; `Display` spells it out.
///
/// ```
/// let key = actix_trypema::extract::Key::from("alice");
/// assert_eq!(key.to_string(), "alice");
/// ```
#[derive(Clone)]
pub struct Key<'a>(pub(crate) Plain<'a>);

#[derive(Clone)]
pub enum Plain<'a> {
    /// An IPv4 host, or an IPv6 network with its host bits cleared.
    Address(IpNet),
    /// An IPv4 host that an IPv6 address claims to stand for.
    Embedded(Ipv4Addr),
    Text(Cow<'a, str>),
    /// Text that is never taken for an address, because other clients of its namespace are addresses.
    Name(Cow<'a, str>),
}

impl Key<'_> {
    pub(crate) const GLOBAL: Self = Self(Plain::Text(Cow::Borrowed("")));

    /// Keeps a user who is named like an address from spending that address's budget.
    pub(crate) fn into_name(self) -> Self {
        match self.0 {
            Plain::Text(text) => Self(Plain::Name(text)),
            _ => self,
        }
    }

    /// The addresses that it stands for, if it is a client's address.
    pub(crate) fn network(&self) -> Option<IpNet> {
        match &self.0 {
            Plain::Address(client) => Some(*client),
            Plain::Embedded(host) => Some(IpNet::V4((*host).into())),
            Plain::Name(_) => None,
            // A `client_ip` of the user's own may give its addresses as text.
            Plain::Text(text) => text.parse::<IpAddr>().ok().map(|it| it.to_canonical().into()),
        }
    }

    pub(crate) fn text(&self) -> Cow<'_, str> {
        match &self.0 {
            Plain::Address(_) | Plain::Embedded(_) => self.to_string().into(),
            Plain::Text(text) | Plain::Name(text) => Cow::Borrowed(text),
        }
    }
}

impl<'a> From<&'a str> for Key<'a> {
    fn from(text: &'a str) -> Self {
        Self(Plain::Text(text.into()))
    }
}

impl From<String> for Key<'_> {
    fn from(text: String) -> Self {
        Self(Plain::Text(text.into()))
    }
}

impl fmt::Display for Key<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Plain::Address(host) if host.prefix_len() == host.max_prefix_len() => {
                host.addr().fmt(f)
            }
            Plain::Address(network) => network.fmt(f),
            Plain::Embedded(host) => host.fmt(f),
            Plain::Text(text) | Plain::Name(text) => text.fmt(f),
        }
    }
}

impl fmt::Debug for Key<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Plain::Address(_) | Plain::Embedded(_) => write!(f, "Key({self})"),
            // It may be a token.
            Plain::Text(_) | Plain::Name(_) => f.write_str("Key(..)"),
        }
    }
}
