//! The manual. Begin with [getting started](getting_started).

/// A page whose examples need a feature is tested only with it.
macro_rules! pages {
    ($($name:ident $(if $($feature:literal)and+)?),* $(,)?) => {$(
        $(#[cfg(any(all($(feature = $feature),+), not(doctest)))])?
        #[doc = actix_trypema_macros::__guide_page!($name)]
        pub mod $name {}
    )*};
}

pages! {
    admin if "admin",
    architecture,
    attribute,
    backends if "redis",
    billing,
    concurrency,
    configuration,
    databases if "__postgres" and "sqlite",
    fleet,
    from_actix_governor,
    gateway,
    getting_started if "redis",
    keys,
    limits,
    login,
    middleware,
    openapi if "utoipa",
    operations,
    other_ways,
    performance,
    queues,
    quotas if "serde",
    redis if "__redis-tls",
    responses,
    spending,
    storage if "sqlite",
    stored_format,
    testing,
}
