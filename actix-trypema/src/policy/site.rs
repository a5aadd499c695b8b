//! One attribute in the source, as a `static`.

use std::{
    collections::HashMap,
    sync::{
        Arc, LazyLock, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{extract::KeyExtractor, policy::Policy};
use crate::{
    error::{ConfigError, Location},
    throttle::Throttle,
};

/// An attribute.
pub struct Site {
    /// Where it is.
    pub location: Location,
    /// Its namespace.
    pub namespace: &'static str,
    /// The backend that it names.
    pub backend: Option<&'static str>,
    /// Whether it says `limit = configured`.
    pub is_configured: bool,
    /// Its key.
    pub key: KeySpec,
    /// The key as it was written.
    pub key_source: &'static str,
    /// Sets its other options, over a registry's defaults.
    pub configure: fn(&mut Policy),
    /// What `#[utoipa::path]` says of its handler.
    #[cfg(feature = "utoipa")]
    pub operation: fn() -> super::operation_name::OperationName,
    /// What the process knows of it.
    pub state: SiteState,
}

/// The option `key`.
pub enum KeySpec {
    /// The registry's `client_ip`.
    Ip,
    /// Any extractor, `global` and `header(..)` included.
    Extractor(fn() -> Result<Arc<dyn KeyExtractor>, ConfigError>),
    /// One of the handler's arguments.
    Arg,
    /// One of the handler's arguments where it has a value, and else the registry's `client_ip`.
    ArgOrIp,
}

/// What the process knows of an attribute.
#[derive(Default)]
pub struct SiteState {
    index: OnceLock<usize>,
    /// Whether its own options have it record outcomes, and its `backend_timeout`.
    options: OnceLock<(bool, Duration)>,
    pub(crate) log: Throttle,
}

impl SiteState {
    /// The state of an attribute that has seen no request.
    #[must_use]
    pub const fn new() -> Self {
        Self { index: OnceLock::new(), options: OnceLock::new(), log: Throttle::new() }
    }
}

/// Makes an attribute known to [`Registry::verify`](crate::Registry::verify).
pub struct Linked(pub &'static Site);

inventory::collect!(Linked);

impl Site {
    /// Every attribute in the binary, in source order.
    pub(crate) fn all() -> &'static [&'static Self] {
        static ALL: LazyLock<Vec<&Site>> = LazyLock::new(|| {
            let mut sites: Vec<_> = inventory::iter::<Linked>().map(|linked| linked.0).collect();
            sites.sort_by_key(|site| (site.location.file, site.location.line));
            sites
        });
        &ALL
    }

    pub(crate) fn of_namespace(namespace: &str) -> &'static [&'static Self] {
        static GROUPS: LazyLock<HashMap<&str, Vec<&Site>>> = LazyLock::new(|| {
            let mut groups: HashMap<_, Vec<_>> = HashMap::new();
            for &site in Site::all() {
                groups.entry(site.namespace).or_default().push(site);
            }
            groups
        });
        GROUPS.get(namespace).map_or(&[], Vec::as_slice)
    }

    /// A small number that no other attribute has, under which registries keep its limiter.
    pub(crate) fn index(&self) -> usize {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        *self.state.index.get_or_init(|| NEXT.fetch_add(1, Relaxed))
    }

    pub(crate) fn records(&self) -> bool {
        self.options().0
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.options().1
    }

    fn options(&self) -> (bool, Duration) {
        *self.state.options.get_or_init(|| {
            let mut policy = Policy::default();
            (self.configure)(&mut policy);
            (policy.records(), policy.budget.backend_timeout)
        })
    }
}
