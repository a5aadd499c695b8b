//! The one thread that deletes idle clients, for every `Local` of the process.

use std::{
    sync::{Mutex, Once, Weak, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use super::table::Table;
use crate::{
    clock::{Clock, nanos},
    sync::lock,
};

const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_DEFAULT_INTERVAL: Duration = Duration::from_secs(30);

static STORES: Mutex<Vec<Weak<dyn Sweep>>> = Mutex::new(Vec::new());

pub(super) trait Sweep: Send + Sync {
    /// Returns the `cleanup_interval`, if one was set.
    fn sweep_due_tables(&self) -> Option<Duration>;
}

pub(super) fn register(store: Weak<dyn Sweep>) {
    static STARTED: Once = Once::new();
    lock(&STORES).push(store);
    STARTED.call_once(|| {
        if let Err(error) = thread::Builder::new().name("actix-trypema-sweep".into()).spawn(run) {
            tracing::warn!("idle clients stay in memory until they are evicted, as no thread could be started: {error}");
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
        let intervals = stores.iter().filter_map(|store| store.upgrade()?.sweep_due_tables());
        thread::sleep(intervals.fold(LONGEST_PAUSE, Duration::min));
    }
}

/// If the table is due, this notes that it is swept now.
pub(super) fn is_due(table: &Table, interval: Option<Duration>) -> bool {
    let window = Duration::from_secs(table.longest_window.load(Relaxed).into());
    let interval = interval.unwrap_or(window.min(LONGEST_DEFAULT_INTERVAL));
    let now = Clock::system().now();
    let is_due = now >= table.last_sweep.load(Relaxed) + nanos(interval);
    if is_due {
        table.last_sweep.store(now, Relaxed);
    }
    is_due
}
