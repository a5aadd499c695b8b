use actix_web::{
    dev::ServiceRequest,
    http::header::{AUTHORIZATION, HeaderName},
};

use super::{error::KeyError, extractor::KeyExtractor};
use crate::{error::ConfigError, key::Key};

/// Counts by a header's value, such as an API key.
///
/// ```
/// let extractor = actix_trypema::extract::Header::new("x-api-key")?;
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Header {
    name: HeaderName,
}

impl Header {
    /// Counts by the header with this name, in any letter case.
    ///
    /// # Errors
    ///
    /// If `name` is not a header name.
    pub fn new(name: impl AsRef<str>) -> Result<Self, ConfigError> {
        header_name(name.as_ref()).map(|name| Self { name })
    }

    /// Every spelling of an `authorization` header's scheme is the same client.
    fn key<'a>(&self, value: &'a str) -> Key<'a> {
        for scheme in if self.name == AUTHORIZATION { &["Bearer", "Basic"][..] } else { &[] } {
            if let Some(credentials) = credentials(value, scheme) {
                return format!("{scheme} {credentials}").into();
            }
        }
        value.into()
    }
}

impl KeyExtractor for Header {
    fn extract<'r>(&self, request: &'r ServiceRequest) -> Result<Key<'r>, KeyError> {
        single_value(request, &self.name).map(|value| self.key(value))
    }

    fn parse<'t>(&self, text: &'t str) -> Option<Key<'t>> {
        Some(text.trim_ascii()).filter(|text| !text.is_empty()).map(|text| self.key(text))
    }

    fn describe(&self) -> String {
        format!("header({:?})", self.name.as_str())
    }
}

/// The header's value, trimmed.
pub(super) fn single_value<'r>(
    request: &'r ServiceRequest,
    name: &HeaderName,
) -> Result<&'r str, KeyError> {
    let mut values = request.headers().get_all(name).map(|line| line.as_bytes().trim_ascii());
    let value = values.next().unwrap_or_default();
    // The app might authenticate one value while the limiter counts another.
    if values.any(|other| other != value) {
        return Err(KeyError::AmbiguousHeader(name.clone()));
    }
    match std::str::from_utf8(value) {
        Ok("") => Err(KeyError::MissingHeader(name.clone())),
        Ok(text) => Ok(text),
        Err(_) => Err(KeyError::InvalidHeader(name.clone())),
    }
}

/// What follows the scheme in a trimmed `authorization` header, if it has that scheme.
pub(super) fn credentials<'a>(value: &'a str, scheme: &str) -> Option<&'a str> {
    let (found, rest) = value.split_once([' ', '\t'])?;
    found.eq_ignore_ascii_case(scheme).then(|| rest.trim_ascii_start())
}

pub(super) fn header_name(name: &str) -> Result<HeaderName, ConfigError> {
    name.parse().map_err(|_| ConfigError::InvalidHeaderName(name.to_owned()))
}
