//! The choices that the attribute and the middleware have in common.

use actix_web::HttpResponse;

/// Which headers advertise the limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HeaderMode {
    /// `x-ratelimit-limit`, and its companions.
    #[default]
    Legacy,
    /// `ratelimit-policy` and `ratelimit`, as in draft-ietf-httpapi-ratelimit-headers-09.
    /// Unstable: later drafts differ.
    Ietf,
    /// None but `retry-after` on a refusal.
    Off,
}

/// What happens to a request whose key cannot be found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyErrorPolicy {
    /// Answer 400, with the cause in the body.
    #[default]
    Reject,
    /// Let it through uncounted.
    Bypass,
    /// Count it against one budget that all such requests share.
    UseGlobalKey,
}

/// Which admitted requests stay counted. The cost is reserved before the handler runs, and given
/// back if its response does not count.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub enum Count {
    /// Every one.
    #[default]
    All,
    /// Those answered with a status of 400 or above.
    Failures,
    /// Those whose response the function returns `true` for.
    When(fn(&HttpResponse) -> bool),
}

impl Count {
    pub(crate) fn gives_back(self) -> bool {
        !matches!(self, Self::All)
    }

    pub(crate) fn keeps(self, response: &HttpResponse) -> bool {
        match self {
            Self::All => true,
            Self::Failures => response.status().as_u16() >= 400,
            Self::When(counts) => counts(response),
        }
    }
}
