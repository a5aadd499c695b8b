use actix_web::{dev::ServiceRequest, http::header::AUTHORIZATION};

use super::{
    error::KeyError,
    extractor::KeyExtractor,
    header::{credentials, single_value},
};
use crate::key::Key;

/// Counts by the token of `authorization: Bearer ..`, which is also its plain key.
///
/// ```
/// use actix_trypema::{Local, TrypemaLimiter, extract::Bearer};
///
/// let builder = TrypemaLimiter::builder(Local::default()).extractor(Bearer);
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Bearer;

impl KeyExtractor for Bearer {
    fn extract<'r>(&self, request: &'r ServiceRequest) -> Result<Key<'r>, KeyError> {
        let token = credentials(single_value(request, &AUTHORIZATION)?, "Bearer");
        token.map(Key::from).ok_or(KeyError::NoBearerToken)
    }

    fn parse<'t>(&self, text: &'t str) -> Option<Key<'t>> {
        let text = text.trim_ascii();
        Some(credentials(text, "Bearer").unwrap_or(text)).filter(|it| !it.is_empty()).map(Key::from)
    }

    fn describe(&self) -> String {
        "bearer".to_owned()
    }
}
