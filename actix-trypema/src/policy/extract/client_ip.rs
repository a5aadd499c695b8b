use std::fmt;

/// A handler's parameter: the address that the registry's `client_ip` finds, spelt as it is counted. An
/// IPv6 client is its network. A request without an address gets 400.
///
/// ```
/// use actix_trypema::{extract::ClientIp, rate_limit};
/// use actix_web::web;
///
/// #[rate_limit(namespace = "comments", per_minute = 5, key = arg(format!("{ip} {article}")))]
/// async fn comment(ip: ClientIp, article: web::Path<u64>) -> &'static str {
///     "Thank you"
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ClientIp(pub(crate) String);

impl ClientIp {
    /// As in `203.0.113.7` or `2001:db8::/64`.
    #[must_use]
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for ClientIp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
