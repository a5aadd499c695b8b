/// What happens to a client that reaches its limit.
///
/// ```
/// use actix_trypema::{Local, Strategy, TrypemaLimiter};
///
/// let builder = TrypemaLimiter::builder(Local::default()).strategy(Strategy::Suppressed);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Strategy {
    /// A hard stop at the limit.
    #[default]
    Absolute,
    /// Past the limit, a growing share of requests is shed, up to a hard stop at the limit times
    /// the backend's `hard_limit_factor`. Set that above 1, say to 1.5: at 1 nothing is gradual.
    Suppressed,
}

impl Strategy {
    /// The name that the attribute and the metrics use.
    #[must_use]
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Absolute => "absolute",
            Self::Suppressed => "suppressed",
        }
    }
}
