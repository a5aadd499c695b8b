//! The choices that the attribute and the middleware have in common.

use actix_web::{HttpResponse, http::StatusCode};

use super::responder::RejectionInfo;

/// Which headers advertise the limit.
///
/// ```
/// use actix_trypema::{HeaderMode, Registry};
///
/// let registry = Registry::builder().headers(HeaderMode::GitHub).build()?;
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HeaderMode {
    /// `x-ratelimit-limit`, and its companions.
    #[default]
    Legacy,
    /// `ratelimit-policy` and `ratelimit`, as in drafts 09 and 10 of the IETF's `RateLimit` fields.
    Ietf,
    /// `x-ratelimit-limit`, `-remaining` and `-reset`, on admissions and refusals, as GitHub sends.
    GitHub,
    /// `x-ratelimit-limit-`, `-remaining-` and `-reset-`, ending in `tokens` for a limiter with a cost
    /// and else in `requests`, and `retry-after-ms` on a refusal, as OpenAI sends. A refusal has
    /// `x-should-retry: false` if no wait helps, or the wait is over a minute.
    OpenAi,
    /// None but `retry-after` on a refusal.
    Off,
}

/// What happens to a request whose key cannot be found.
///
/// ```
/// use actix_trypema::{KeyErrorPolicy, Local, TrypemaLimiter};
///
/// let builder = TrypemaLimiter::builder(Local::default()).on_key_error(KeyErrorPolicy::Bypass);
/// ```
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
///
/// ```
/// use actix_trypema::{Count, Local, TrypemaLimiter};
///
/// let builder = TrypemaLimiter::builder(Local::default()).count(Count::Failures);
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub enum Count {
    /// Every one.
    #[default]
    All,
    /// Those answered with a status of 400 or above, but for 502, 503, 504 and another limiter's
    /// refusal, which say nothing of the client's guess.
    Failures,
    /// Those whose response the function returns `true` for.
    When(fn(&HttpResponse) -> bool),
}

impl Count {
    pub(crate) fn gives_back(self) -> bool {
        !matches!(self, Self::All)
    }

    /// `ending` is the response or an inner middleware's error, whose response can be built only once.
    #[inline]
    pub(crate) fn keeps(self, ending: Result<&HttpResponse, &actix_web::Error>) -> bool {
        match (self, ending) {
            (Self::Failures, Ok(response)) => {
                is_failure(response.status()) && !response.extensions().contains::<RejectionInfo>()
            }
            (Self::Failures, Err(error)) => is_failure(error.as_response_error().status_code()),
            (Self::When(counts), Ok(response)) => counts(response),
            (Self::All, _) | (Self::When(_), Err(_)) => true,
        }
    }
}

/// 500 counts, as some handlers answer a wrong password with it.
fn is_failure(status: StatusCode) -> bool {
    matches!(status.as_u16(), 400..=501 | 505..)
}
