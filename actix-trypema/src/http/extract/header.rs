use actix_web::{dev::ServiceRequest, http::header::HeaderName};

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
}

impl KeyExtractor for Header {
    fn extract<'r>(&self, request: &'r ServiceRequest) -> Result<Key<'r>, KeyError> {
        let lines = request.headers().get_all(&self.name);
        let mut values = lines.map(|line| line.as_bytes().trim_ascii());
        let value = values.next().unwrap_or_default();
        // The app might authenticate one value while the limiter counts another.
        if values.any(|other| other != value) {
            return Err(KeyError::AmbiguousHeader(self.name.clone()));
        }
        match std::str::from_utf8(value) {
            Ok("") => Err(KeyError::MissingHeader(self.name.clone())),
            Ok(text) => Ok(text.into()),
            Err(_) => Err(KeyError::InvalidHeader(self.name.clone())),
        }
    }

    fn parse<'t>(&self, text: &'t str) -> Option<Key<'t>> {
        Some(text.trim_ascii()).filter(|text| !text.is_empty()).map(Key::from)
    }

    fn describe(&self) -> String {
        format!("header({:?})", self.name.as_str())
    }
}

pub(super) fn header_name(name: &str) -> Result<HeaderName, ConfigError> {
    name.parse().map_err(|_| ConfigError::InvalidHeaderName(name.to_owned()))
}
