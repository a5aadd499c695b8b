//! Lets the workers of one server share a backend that each of them builds.
//!
//! `HttpServer::new`'s closure runs once for each worker and socket, and a backend for each would
//! multiply every limit. Handlers run on the same threads, and what they build is their own. actix
//! does not say which of the two is running, so that is told from the thread and its runtime.

use std::{
    cell::OnceCell,
    panic::Location,
    sync::{
        Arc, Mutex, Weak,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
    },
};

use actix_rt::System;
use tokio::{runtime::Handle, task};

use super::store::LocalStore;
use crate::{
    record::Operation,
    store::{
        controls::Controls,
        settings::Settings,
        store::{Pending, Store},
    },
    sync::lock,
};

/// The counts behind one `Local`.
#[derive(Clone)]
pub(super) enum Counts {
    Known(Arc<LocalStore>),
    Unsure(Arc<Unsure>),
}

/// For a backend that was built either by a worker's first handler to build one, or by a
/// `data_factory` that has awaited something. Only the second can be given an HTTP request to limit.
pub(super) struct Unsure {
    own: Arc<LocalStore>,
    shared: Arc<LocalStore>,
    siblings: Arc<Siblings>,
}

/// The unsure backends of one origin. Once one is given a request, all are known to be the app's.
#[derive(Default)]
struct Siblings {
    are_in_app: AtomicBool,
    own_stores: Mutex<Vec<Weak<LocalStore>>>,
}

/// Where and how a worker built a backend.
#[derive(PartialEq)]
struct Origin {
    /// `None` under a plain Tokio runtime, where nothing tells servers apart.
    system: Option<usize>,
    call_site: &'static Location<'static>,
    settings: Settings,
}

impl Counts {
    /// On any thread but a worker's, such as a test's, they are always new.
    #[track_caller]
    pub fn new(settings: Settings) -> Self {
        match is_building_app() {
            Some(true) => Self::Known(shared(settings).0),
            Some(false) => Self::Known(LocalStore::new(settings)),
            None => {
                let (own, (shared, siblings)) =
                    (LocalStore::new(settings.clone()), shared(settings));
                lock(&siblings.own_stores).push(Arc::downgrade(&own));
                Self::Unsure(Arc::new(Unsure { own, shared, siblings }))
            }
        }
    }

    pub fn current(&self) -> &LocalStore {
        match self {
            Self::Known(store) => store,
            Self::Unsure(unsure) => unsure.current(),
        }
    }

    pub fn into_store(self) -> Arc<dyn Store> {
        match self {
            Self::Known(store) => store,
            Self::Unsure(unsure) => unsure,
        }
    }
}

/// Whether this thread is a worker that is building its app. `None` if that cannot be told.
fn is_building_app() -> Option<bool> {
    thread_local! {
        /// The first task to build a backend on this thread, and whether it did so at once.
        static FIRST: OnceCell<(Option<task::Id>, bool)> = const { OnceCell::new() };
    }
    let thread = std::thread::current();
    match (thread.name().unwrap_or_default(), Handle::try_current()) {
        // Under a plain Tokio runtime, a worker builds its app outside any task.
        (name, _) if name.starts_with("actix-server worker") => Some(task::try_id().is_none()),
        // Under actix's, it does so in its first task, having waited for nothing but that task.
        (name, Ok(runtime)) if name.starts_with("actix-rt|system:") => {
            let now = || (task::try_id(), runtime.metrics().worker_park_count(0) <= 1);
            let (first, was_at_once) = FIRST.with(|first| *first.get_or_init(now));
            if first == task::try_id() { was_at_once.then_some(true) } else { Some(false) }
        }
        _ => Some(false),
    }
}

#[track_caller]
fn shared(settings: Settings) -> (Arc<LocalStore>, Arc<Siblings>) {
    type Built = (Origin, Weak<LocalStore>, Arc<Siblings>);
    static BUILT: Mutex<Vec<Built>> = Mutex::new(Vec::new());
    let system = System::try_current().map(|system| system.id());
    let origin = Origin { system, call_site: Location::caller(), settings };
    let mut built = lock(&BUILT);
    built.retain(|(_, store, _)| store.strong_count() > 0);
    let mut same = built.iter().filter(|(other, ..)| *other == origin);
    let known =
        same.find_map(|(_, store, siblings)| Some((store.upgrade()?, Arc::clone(siblings))));
    known.unwrap_or_else(|| {
        let (store, siblings) = (LocalStore::new(origin.settings.clone()), Arc::default());
        built.push((origin, Arc::downgrade(&store), Arc::clone(&siblings)));
        (store, siblings)
    })
}

impl Unsure {
    fn current(&self) -> &LocalStore {
        if self.siblings.are_in_app.load(Acquire) { &self.shared } else { &self.own }
    }
}

impl Store for Unsure {
    fn apply(&self, operations: &mut [Operation<'_>]) -> Option<Vec<Pending>> {
        let Siblings { are_in_app, own_stores } = &*self.siblings;
        // The lock keeps an operation from reaching its own store after that has been absorbed.
        let mut unsure = (!are_in_app.load(Acquire)).then(|| lock(own_stores));
        let is_request =
            operations.iter().filter_map(|it| it.action.spend()).any(|it| it.is_request);
        if let Some(own_stores) =
            unsure.as_mut().filter(|_| is_request && !are_in_app.load(Acquire))
        {
            own_stores
                .drain(..)
                .filter_map(|it| it.upgrade())
                .for_each(|it| self.shared.absorb(&it));
            are_in_app.store(true, Release);
        }
        self.current().apply(operations)
    }

    fn settings(&self) -> &Settings {
        self.own.settings()
    }

    /// A registry asks for these when it is built, before any request has shown whose it is.
    fn controls(&self) -> &Arc<Controls> {
        self.shared.controls()
    }
}
