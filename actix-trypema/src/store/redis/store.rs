//! One backend's way to Redis, and what it keeps for each namespace.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use redis::ErrorKind;
use tokio::{runtime::Handle, task::AbortHandle, time::timeout};

use super::{
    background, connection::Connector, dispatcher::Dispatcher, driver::Driver, import::Import,
    refusals::Refusals,
};
use crate::{
    error::ConfigError,
    store::{local::Local, once_map::OnceMap, settings::Settings},
};

const START_UP_WAIT: Duration = Duration::from_millis(500);
const SWEEP_PAUSE: Duration = Duration::from_secs(1);
const MAX_PREFIX: usize = 200;

pub(super) struct RedisStore {
    pub settings: Settings,
    pub runtime: &'static Handle,
    pub dispatcher: Arc<Dispatcher>,
    import: Arc<Import>,
    scans: AbortHandle,
    namespaces: OnceMap<Arc<str>, Namespace>,
    next_namespace_id: AtomicUsize,
    fallback: OnceLock<Local>,
}

pub(super) struct Namespace {
    pub id: usize,
    pub refusals: Refusals,
}

impl RedisStore {
    /// It connects in the background, so that an app starts while Redis is down.
    pub fn start(connector: Connector, settings: Settings) -> Result<Arc<Self>, ConfigError> {
        if settings.prefix.len() > MAX_PREFIX {
            return Err(ConfigError::PrefixTooLong);
        }
        settings.for_window(settings.window.as_seconds())?;
        let (runtime, dispatcher) = (background::runtime()?, Arc::<Dispatcher>::default());
        let root = format!("{}.v2:", settings.prefix).into();
        let import = Arc::new(Import::new(&settings.prefix));
        runtime.spawn(
            Driver::new(Arc::clone(&dispatcher), connector, root, Arc::clone(&import)).run(),
        );
        let scans = runtime.spawn({
            let (import, dispatcher) = (Arc::clone(&import), Arc::clone(&dispatcher));
            async move { import.run(&dispatcher).await }
        });
        Ok(Arc::new(Self {
            settings,
            runtime,
            dispatcher,
            import,
            scans: scans.abort_handle(),
            namespaces: OnceMap::default(),
            next_namespace_id: AtomicUsize::new(0),
            fallback: OnceLock::new(),
        }))
    }

    /// Connects if Redis is up. Only wrong credentials are an error: waiting will not mend those.
    pub async fn check_server(&self) -> Result<(), ConfigError> {
        let (dispatcher, import) = (Arc::clone(&self.dispatcher), Arc::clone(&self.import));
        let check = async move {
            let check = async {
                let () = dispatcher.connection().await?.query(&redis::cmd("TIME")).await?;
                import.first_scan().await;
                Ok::<_, redis::RedisError>(())
            };
            timeout(START_UP_WAIT, check).await.unwrap_or(Ok(()))
        };
        match self.runtime.spawn(check).await {
            Ok(Err(error))
                if error.kind() == ErrorKind::AuthenticationFailed
                    || matches!(error.code(), Some("NOAUTH" | "WRONGPASS")) =>
            {
                Err(ConfigError::RedisCredentials)
            }
            _ => Ok(()),
        }
    }

    pub fn namespace(&self, name: &Arc<str>) -> Arc<Namespace> {
        let make = || {
            let id = self.next_namespace_id.fetch_add(1, Relaxed);
            let namespace = Arc::new(Namespace { id, refusals: Refusals::default() });
            background::repeat(self.runtime, &namespace, SWEEP_PAUSE, |it| it.refusals.sweep());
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
        self.scans.abort();
        self.dispatcher.close();
    }
}
