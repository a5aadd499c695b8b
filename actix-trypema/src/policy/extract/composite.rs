use actix_web::dev::ServiceRequest;

use super::{error::KeyError, extractor::KeyExtractor};
use crate::key::Key;

/// Counts by a pair of keys.
///
/// The plain key is `first|second`. Any `%` or `|` in the first is written `%25` or `%7C`, so
/// different pairs never collide.
///
/// ```
/// use actix_trypema::extract::{Composite, Header, PeerIp};
///
/// let extractor = Composite::new(Header::new("x-tenant")?, PeerIp::default());
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Composite<A, B> {
    first: A,
    second: B,
}

impl<A: KeyExtractor, B: KeyExtractor> Composite<A, B> {
    /// Counts by both. A request that lacks either has no key.
    pub fn new(first: A, second: B) -> Self {
        Self { first, second }
    }
}

impl<A: KeyExtractor, B: KeyExtractor> KeyExtractor for Composite<A, B> {
    fn extract<'r>(&self, request: &'r ServiceRequest) -> Result<Key<'r>, KeyError> {
        Ok(join(&self.first.extract(request)?, &self.second.extract(request)?))
    }

    fn parse<'t>(&self, text: &'t str) -> Option<Key<'t>> {
        let (first, second) = text.split_once('|')?;
        let first = first.replace("%7C", "|").replace("%25", "%");
        Some(join(&self.first.parse(&first)?, &self.second.parse(second)?))
    }

    fn describe(&self) -> String {
        format!("({}, {})", self.first.describe(), self.second.describe())
    }
}

fn join(first: &Key<'_>, second: &Key<'_>) -> Key<'static> {
    format!("{}|{second}", first.text().replace('%', "%25").replace('|', "%7C")).into()
}
