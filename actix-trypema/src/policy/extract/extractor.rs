use actix_web::dev::ServiceRequest;

use super::error::KeyError;
use crate::key::{Key, Plain};

/// Finds the client that a request is counted against.
///
/// Any `fn(&ServiceRequest) -> Result<String, KeyError>` is one.
///
/// ```
/// use actix_trypema::{KeyError, KeyExtractor, extract::Key};
/// use actix_web::dev::ServiceRequest;
///
/// struct Path;
///
/// impl KeyExtractor for Path {
///     fn extract<'r>(&self, request: &'r ServiceRequest) -> Result<Key<'r>, KeyError> {
///         Ok(request.path().into())
///     }
/// }
/// ```
pub trait KeyExtractor: Send + Sync + 'static {
    /// The request's key.
    ///
    /// # Errors
    ///
    /// When the request has none. The limiter's `on_key_error` decides what follows.
    fn extract<'r>(&self, request: &'r ServiceRequest) -> Result<Key<'r>, KeyError>;

    /// The key that a person means by `text`, in `allow_keys` or when managing a client. `None` if
    /// no request could have it. By default, the text as it is.
    fn parse<'t>(&self, text: &'t str) -> Option<Key<'t>> {
        Some(text.into())
    }

    /// What this extractor counts by. [`Registry::verify`](crate::Registry::verify) takes two
    /// extractors with one description to be the same. By default, the type's name.
    fn describe(&self) -> String {
        std::any::type_name::<Self>().to_owned()
    }
}

/// Whether the extractor's keys are addresses, or can be.
pub(crate) fn counts_by_address(extractor: &dyn KeyExtractor) -> bool {
    matches!(extractor.parse("192.0.2.1"), Some(Key(Plain::Address(_))))
}

/// Whether the extractor's keys are known to be secret.
pub(crate) fn counts_by_credentials(extractor: &dyn KeyExtractor) -> bool {
    let description = extractor.describe();
    description
        .split(|c: char| !c.is_alphanumeric())
        .any(|it| matches!(it, "bearer" | "authorization"))
}

impl<F> KeyExtractor for F
where
    F: Fn(&ServiceRequest) -> Result<String, KeyError> + Send + Sync + 'static,
{
    fn extract<'r>(&self, request: &'r ServiceRequest) -> Result<Key<'r>, KeyError> {
        self(request).map(Key::from)
    }
}

/// One budget for everyone. Its plain key is the empty string.
///
/// ```
/// use actix_trypema::{Local, TrypemaLimiter, extract::Global};
///
/// let builder = TrypemaLimiter::builder(Local::default()).extractor(Global);
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Global;

impl KeyExtractor for Global {
    fn extract<'r>(&self, _: &'r ServiceRequest) -> Result<Key<'r>, KeyError> {
        Ok(Key::GLOBAL)
    }

    fn parse<'t>(&self, text: &'t str) -> Option<Key<'t>> {
        text.is_empty().then_some(Key::GLOBAL)
    }

    fn describe(&self) -> String {
        "global".to_owned()
    }
}
