use actix_web::dev::ServiceRequest;
use ipnet::IpNet;

use super::{
    error::KeyError,
    extractor::{KeyExtractor, counts_by_address},
};
use crate::key::Key;

/// Counts by one key where a request has it, and else by another: by user, or else by address.
///
/// ```
/// use actix_trypema::{KeyError, Registry, extract::Or};
/// use actix_web::{HttpMessage, dev::ServiceRequest};
///
/// struct UserId(u64);
///
/// fn user(request: &ServiceRequest) -> Result<String, KeyError> {
///     let id = request.extensions().get::<UserId>().map(|user| user.0.to_string());
///     id.ok_or(KeyError::Custom("not logged in"))
/// }
///
/// let extractor = Or::new(user, Registry::default().client_ip());
/// ```
#[derive(Clone, Debug)]
pub struct Or<A, B> {
    first: A,
    second: B,
}

impl<A: KeyExtractor, B: KeyExtractor> Or<A, B> {
    /// The first must be authenticated, or a client can make up a new one for each request.
    pub fn new(first: A, second: B) -> Self {
        Self { first, second }
    }
}

impl<A: KeyExtractor, B: KeyExtractor> KeyExtractor for Or<A, B> {
    fn extract<'r>(&self, request: &'r ServiceRequest) -> Result<Key<'r>, KeyError> {
        self.first.extract(request).map(Key::into_name).or_else(|_| self.second.extract(request))
    }

    fn parse<'t>(&self, text: &'t str) -> Option<Key<'t>> {
        // Beside addresses, a range is meant as many clients, and not as one client's name.
        let is_range = || text.trim().parse::<IpNet>().is_ok() && counts_by_address(&self.second);
        let name = || self.first.parse(text).filter(|_| !is_range()).map(Key::into_name);
        self.second.parse(text).or_else(name)
    }

    fn describe(&self) -> String {
        format!("{}, or else {}", self.first.describe(), self.second.describe())
    }
}
