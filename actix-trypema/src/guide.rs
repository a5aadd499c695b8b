//! The manual. Start with [the attribute](attribute).

/// A page whose examples need a feature is tested only with it.
macro_rules! pages {
    ($($name:ident $(if $feature:literal)?),* $(,)?) => {$(
        $(#[cfg(any(feature = $feature, not(doctest)))])?
        #[doc = actix_trypema_macros::__guide_page!($name)]
        pub mod $name {}
    )*};
}

pages! {
    architecture,
    attribute,
    backends if "redis",
    concurrency,
    configuration,
    from_actix_governor,
    gateway,
    keys,
    limits,
    login,
    middleware,
    openapi if "utoipa",
    operations,
    performance,
    queues,
    quotas if "serde",
    redis if "__tls",
    responses,
    spending,
    testing,
}
