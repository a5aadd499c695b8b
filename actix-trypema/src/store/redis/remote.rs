//! Redis, as the transport of a remote store.

use std::{sync::Arc, time::Duration};

use tokio::task::AbortHandle;

use super::{
    check::{check_every_shard, check_server},
    connect::url::Seeds,
    controls::SharedControls,
    evictions::Evictions,
    import::Import,
    refused::RefusedLists,
    script::Packer,
    transport::Router,
};
use crate::{
    background,
    error::{BackendFailure, ConfigError},
    store::{
        controls::{Change, Controls, RefusedClient},
        remote::{Activity, Dispatcher, Job, Route, Transport},
        settings::Settings,
        store::Answer,
    },
};

pub(super) struct RedisTransport {
    router: Arc<Router>,
    import: Arc<Import>,
    shared: Arc<SharedControls>,
    refused: Arc<RefusedLists>,
    evictions: Evictions,
    activity: Arc<Activity>,
    upkeep: AbortHandle,
}

impl RedisTransport {
    /// It connects in the background, so that an app starts while Redis is down.
    pub fn start(seeds: Seeds, settings: &Settings) -> Result<Arc<Self>, ConfigError> {
        settings.check()?;
        let (runtime, instance) = (background::start()?, rand::random_range(1..=u32::MAX));
        let packer = Packer {
            root: settings.root(),
            config: settings.config(Some(instance)),
            clock: settings.clock.clone(),
        };
        let import = Arc::new(Import::new(settings));
        let activity = Arc::<Activity>::default();
        let (router, routing) =
            Router::start(runtime, seeds, packer, activity.clone(), import.clone());
        let shared = Arc::new(SharedControls::new(router.clone(), &settings.clock));
        let refused =
            Arc::new(RefusedLists { router: router.clone(), shared: shared.clone(), instance });
        let upkeep = runtime.spawn({
            let (import, refused) = (import.clone(), refused.clone());
            async move { tokio::join!(routing, import.run(&refused.router), refused.share()) }
        });
        Ok(Arc::new(Self {
            router,
            import,
            shared,
            refused,
            evictions: Evictions::default(),
            activity,
            upkeep: upkeep.abort_handle(),
        }))
    }

    /// Fails for what waiting will not mend.
    pub async fn check_server(self: Arc<Self>) -> Result<(), ConfigError> {
        let check = async move {
            if check_server(&self.router, &self.shared, &self.import).await? {
                self.evictions.poll(&self.router).await;
            }
            Ok(())
        };
        background::runtime().spawn(check).await.unwrap_or(Ok(()))
    }
}

impl Transport for RedisTransport {
    fn submit(&self, job: Job, route: Route) -> Result<(), BackendFailure> {
        match route {
            Route::InOrder => self.router.submit(job),
            Route::Any { may_block } => self.router.submit_from_worker(job, may_block),
        }
    }

    fn submit_together(&self, jobs: Vec<Job>) -> Vec<Result<(), BackendFailure>> {
        self.router.submit_together(jobs)
    }

    fn is_sharded(&self) -> bool {
        self.router.is_sharded()
    }

    fn any(&self, holds: &dyn Fn(&Dispatcher) -> bool) -> bool {
        self.router.any(holds)
    }

    fn activity(&self) -> &Arc<Activity> {
        &self.activity
    }

    fn controls(&self) -> &Arc<Controls> {
        &self.shared.controls
    }

    fn change(self: Arc<Self>, change: Change) -> Answer<bool> {
        Box::pin(async move { self.shared.change(change).await })
    }

    fn refresh(self: Arc<Self>) -> Answer<()> {
        Box::pin(async move { self.shared.refresh().await })
    }

    fn poll(self: Arc<Self>) -> Answer<()> {
        Box::pin(async move {
            self.shared.poll().await?;
            self.evictions.poll(&self.router).await;
            Ok(())
        })
    }

    fn poll_pause(&self) -> Duration {
        Duration::from_millis(500)
    }

    fn evictions(self: Arc<Self>) -> Answer<u64> {
        Box::pin(async move { self.evictions.count(&self.router).await })
    }

    fn refused_elsewhere(self: Arc<Self>) -> Answer<Vec<RefusedClient>> {
        Box::pin(async move { self.refused.read().await })
    }

    fn check(self: Arc<Self>) -> Answer<()> {
        Box::pin(async move { check_every_shard(&self.router).await })
    }
}

impl Drop for RedisTransport {
    fn drop(&mut self) {
        self.upkeep.abort();
        self.router.dispatchers().iter().for_each(|dispatcher| dispatcher.close());
    }
}
