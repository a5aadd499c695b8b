//! A storage, as the transport of a remote store.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{
    controls::StoredControls, driver::Driver, keyspace::Keyspace, refused::RefusedLists,
    update::Storage,
};
use crate::{
    background,
    error::BackendFailure,
    key::{Key, StoredKey},
    store::{
        controls::{Change, Controls, RefusedClient},
        remote::{Activity, Class, Dispatcher, Job, Order, Route, Transport},
        settings::Settings,
        store::Answer,
    },
};

pub(super) struct StorageTransport {
    dispatcher: Arc<Dispatcher>,
    activity: Arc<Activity>,
    shared: StoredControls,
    refused: RefusedLists,
}

impl StorageTransport {
    pub fn start(storage: impl Storage, settings: &Settings, updates_at_once: usize) -> Arc<Self> {
        let (instance, keyspace) =
            (rand::random_range(1..=u32::MAX), Arc::new(Keyspace::new(storage, settings.root())));
        let (controls, dispatcher) = (Controls::new(&settings.clock), Arc::<Dispatcher>::default());
        let driver = Driver {
            dispatcher: Arc::clone(&dispatcher),
            keyspace: Arc::clone(&keyspace),
            config: settings.config(Some(instance)),
            busy: Mutex::default(),
        };
        background::runtime().spawn(driver.run(updates_at_once));
        let activity = Arc::<Activity>::default();
        // The first request then waits for the bans and published limits, if they are yet to be read.
        activity.set_asleep(true);
        let shared = StoredControls::new(Arc::clone(&keyspace), Arc::clone(&controls));
        Arc::new(Self {
            dispatcher,
            activity,
            shared,
            refused: RefusedLists { keyspace, controls, instance },
        })
    }
}

impl Transport for StorageTransport {
    fn submit(&self, job: Job, _: Route) -> Result<(), BackendFailure> {
        self.dispatcher.submit(job)
    }

    fn submit_together(&self, jobs: Vec<Job>) -> Vec<Result<(), BackendFailure>> {
        self.dispatcher.submit_together(jobs)
    }

    fn is_sharded(&self) -> bool {
        false
    }

    fn any(&self, holds: &dyn Fn(&Dispatcher) -> bool) -> bool {
        holds(&self.dispatcher)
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
            let head = self.refused.share(self.shared.keys(&[]).remove(0)).await?;
            self.shared.refresh_to(head.as_ref()).await
        })
    }

    fn poll_pause(&self) -> Duration {
        Duration::from_secs(1)
    }

    fn refused_elsewhere(self: Arc<Self>) -> Answer<Vec<RefusedClient>> {
        Box::pin(async move { self.refused.read().await })
    }

    fn check(self: Arc<Self>) -> Answer<()> {
        let (job, mut receipt) =
            Job::new([Order::touch(StoredKey::of(&Key::GLOBAL))].into(), Class::Command);
        let submitted = self.dispatcher.submit(job);
        Box::pin(async move {
            submitted?;
            receipt.delivery().await.into_result()
        })
    }
}

impl Drop for StorageTransport {
    fn drop(&mut self) {
        self.dispatcher.close();
    }
}
