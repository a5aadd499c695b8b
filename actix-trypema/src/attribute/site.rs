//! One attribute in the source, as a `static`.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use actix_web::dev::ServiceRequest;

use crate::{
    BackendFailure, ConfigError, Count, ErrorAction, HeaderMode, KeyErrorPolicy, KeyExtractor,
    Location, RejectionResponder, Strategy, pipeline::Rate, throttle::Throttle,
};

/// An attribute.
pub struct Site {
    /// What it says.
    pub spec: Spec,
    /// What the process knows of it.
    pub state: SiteState,
}

/// An attribute's options. `None` leaves one to the registry or to the default.
#[expect(missing_docs, reason = "the fields are the attribute's options")]
pub struct Spec {
    pub location: Location,
    pub namespace: &'static str,
    /// Shortest window first.
    pub rates: &'static [Rate],
    pub key: KeySpec,
    /// The key as it was written.
    pub key_source: &'static str,
    pub cost: u64,
    pub backend: &'static str,
    pub strategy: Strategy,
    pub headers: Option<HeaderMode>,
    pub remaining_header: bool,
    pub responder: Option<fn() -> Arc<dyn RejectionResponder>>,
    pub exclude: Option<fn(&ServiceRequest) -> bool>,
    pub on_key_error: KeyErrorPolicy,
    pub on_error: Option<OnError>,
    pub backend_timeout: Option<Duration>,
    pub permissive: bool,
    pub record_outcome: bool,
    pub count: Count,
    pub block_for: Option<Duration>,
}

impl Spec {
    /// The options that an attribute leaves out.
    pub const DEFAULT: Self = Self {
        location: Location { handler: "", file: "", line: 0 },
        namespace: "",
        rates: &[],
        key: KeySpec::Ip,
        key_source: "ip",
        cost: 1,
        backend: crate::registry::DEFAULT_BACKEND,
        strategy: Strategy::Absolute,
        headers: None,
        remaining_header: false,
        responder: None,
        exclude: None,
        on_key_error: KeyErrorPolicy::Reject,
        on_error: None,
        backend_timeout: None,
        permissive: false,
        record_outcome: false,
        count: Count::All,
        block_for: None,
    };
}

/// The option `key`.
pub enum KeySpec {
    /// The registry's `client_ip`.
    Ip,
    /// Any extractor, `global` and `header(..)` included.
    Extractor(fn() -> Result<Arc<dyn KeyExtractor>, ConfigError>),
    /// One of the handler's arguments.
    Arg,
}

/// The option `on_error`.
#[expect(missing_docs, reason = "the variants are those of `BackendErrorPolicy`")]
pub enum OnError {
    FailOpen,
    FailClosed,
    Fallback,
    Custom(fn(&BackendFailure) -> ErrorAction),
}

/// What the process knows of an attribute.
#[derive(Default)]
pub struct SiteState {
    index: OnceLock<usize>,
    pub(crate) log: Throttle,
}

impl SiteState {
    /// The state of an attribute that has seen no request.
    #[must_use]
    pub const fn new() -> Self {
        Self { index: OnceLock::new(), log: Throttle::new() }
    }

    /// A small number that no other attribute has, under which registries keep its limiter.
    pub(crate) fn index(&self) -> usize {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        *self.index.get_or_init(|| NEXT.fetch_add(1, Relaxed))
    }
}

/// Makes an attribute known to [`Registry::verify`](crate::Registry::verify).
pub struct Linked(pub &'static Site);

inventory::collect!(Linked);

impl Site {
    /// Every attribute in the binary, in source order.
    pub(crate) fn all() -> Vec<&'static Self> {
        let mut sites: Vec<_> = inventory::iter::<Linked>().map(|linked| linked.0).collect();
        sites.sort_by_key(|site| (site.spec.location.file, site.spec.location.line));
        sites
    }
}
