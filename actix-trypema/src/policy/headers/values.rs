//! Numbers and texts as header values.

use std::sync::LazyLock;

use actix_web::http::header::HeaderValue;

use crate::policy::intern::intern;

/// Most numbers in headers are small, and those take no allocation.
pub(super) fn number(value: u64) -> HeaderValue {
    static SMALL: LazyLock<String> =
        LazyLock::new(|| (0..10_000).map(|it| format!("{it:4}")).collect::<Vec<_>>().concat());
    let small = usize::try_from(value).ok().filter(|value| *value < 10_000);
    small.map_or_else(
        || value.into(),
        |it| HeaderValue::from_static(SMALL[4 * it..][..4].trim_ascii_start()),
    )
}

pub(super) fn suppression(factor: f64) -> HeaderValue {
    value(format!("{factor:.3}"))
}

pub(super) fn value(text: String) -> HeaderValue {
    HeaderValue::try_from(text).expect("namespaces and numbers are visible ASCII")
}

/// Workers clone it without contending for a reference count.
pub(super) fn lasting(text: &str) -> HeaderValue {
    HeaderValue::from_static(intern(text))
}
