//! One backend's way to Redis, and what it keeps for each namespace.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{runtime::Handle, task::AbortHandle};

use super::{
    background, import::Import, refusals::Refusals, router::Router, slots::Slots, url::Seeds,
};
use crate::{
    error::ConfigError,
    store::{ceiling::Ceiling, local::Local, once_map::OnceMap, settings::Settings},
};

const UPKEEP_PAUSE: Duration = Duration::from_secs(1);
const MAX_PREFIX: usize = 200;

pub(super) struct RedisStore {
    pub settings: Settings,
    pub runtime: &'static Handle,
    pub router: Arc<Router>,
    pub import: Arc<Import>,
    upkeep: AbortHandle,
    namespaces: OnceMap<Arc<str>, Namespace>,
    next_namespace_id: AtomicUsize,
    fallback: OnceLock<Local>,
}

pub(super) struct Namespace {
    pub id: usize,
    pub refusals: Refusals,
    /// The clients that this instance has counted in Redis.
    pub ceiling: Ceiling,
    pub slots: Arc<Slots>,
}

impl RedisStore {
    /// It connects in the background, so that an app starts while Redis is down.
    pub fn start(seeds: Seeds, settings: Settings) -> Result<Arc<Self>, ConfigError> {
        if settings.prefix.len() > MAX_PREFIX {
            return Err(ConfigError::PrefixTooLong);
        }
        settings.for_window(settings.window.as_seconds())?;
        let (runtime, import) = (background::runtime()?, Arc::new(Import::new(&settings.prefix)));
        if seeds.is_cluster {
            import.skip();
        }
        let (router, routing) =
            Router::start(runtime, seeds, &settings.prefix, Arc::clone(&import));
        let upkeep = runtime.spawn({
            let (import, first) = (Arc::clone(&import), router.dispatchers().remove(0));
            async move { tokio::join!(routing, import.run(&first)) }
        });
        Ok(Arc::new(Self {
            settings,
            runtime,
            router,
            import,
            upkeep: upkeep.abort_handle(),
            namespaces: OnceMap::default(),
            next_namespace_id: AtomicUsize::new(0),
            fallback: OnceLock::new(),
        }))
    }

    pub fn namespace(&self, name: &Arc<str>) -> Arc<Namespace> {
        let make = || {
            let id = self.next_namespace_id.fetch_add(1, Relaxed);
            let namespace = Arc::new(Namespace {
                id,
                refusals: Refusals::default(),
                ceiling: Ceiling::new(self.settings.max_clients),
                slots: Arc::new(Slots::new(Arc::clone(&self.router))),
            });
            background::repeat(self.runtime, &namespace, UPKEEP_PAUSE, |namespace| {
                namespace.refusals.sweep();
                namespace.slots.renew();
            });
            Ok::<_, std::convert::Infallible>(namespace)
        };
        let Ok(namespace) = self.namespaces.get_or_try(Arc::clone(name), make);
        namespace
    }

    pub fn fallback(&self) -> Result<Local, ConfigError> {
        if let Some(local) = self.fallback.get() {
            return Ok(local.clone());
        }
        // Keys in Redis expire by themselves, so cleanup may have been turned off as needless.
        let local = Local::with_settings(&Settings { cleanup: true, ..self.settings.clone() })?;
        Ok(self.fallback.get_or_init(|| local).clone())
    }
}

impl Drop for RedisStore {
    fn drop(&mut self) {
        self.upkeep.abort();
        self.router.dispatchers().iter().for_each(|dispatcher| dispatcher.close());
    }
}
