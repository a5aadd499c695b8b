//! The one thread that deletes idle clients, for every `Local` of the process.

use std::{
    sync::{Arc, Mutex, Once, Weak, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use super::store::LocalStore;
use crate::{
    clock::{Clock, nanos},
    sync::lock,
};

const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_DEFAULT_INTERVAL: Duration = Duration::from_secs(30);

static STORES: Mutex<Vec<Weak<LocalStore>>> = Mutex::new(Vec::new());

pub(super) fn register(store: &Arc<LocalStore>) {
    static STARTED: Once = Once::new();
    lock(&STORES).push(Arc::downgrade(store));
    STARTED.call_once(|| {
        if let Err(error) = thread::Builder::new().name("actix-trypema-sweep".into()).spawn(run) {
            tracing::warn!("idle clients stay in memory up to `max_clients`, as no thread could be started: {error}");
        }
    });
}

fn run() {
    loop {
        let stores = {
            let mut stores = lock(&STORES);
            stores.retain(|store| store.strong_count() > 0);
            stores.clone()
        };
        let mut pause = LONGEST_PAUSE;
        for store in stores.iter().filter_map(Weak::upgrade) {
            pause = pause.min(store.settings.cleanup_interval.unwrap_or(pause));
            sweep_due_tables(&store);
        }
        thread::sleep(pause);
    }
}

fn sweep_due_tables(store: &LocalStore) {
    let now = Clock::system().now();
    for table in store.tables.values() {
        let window = Duration::from_secs(table.longest_window.load(Relaxed).into());
        let interval =
            store.settings.cleanup_interval.unwrap_or(window.min(LONGEST_DEFAULT_INTERVAL));
        let mut last_sweep = lock(&table.last_sweep);
        if now >= *last_sweep + nanos(interval) {
            *last_sweep = now;
            table.sweep(store);
        }
    }
}
