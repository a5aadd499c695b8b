//! A storage of one's own, and the check of one.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use actix_trypema::{
    BackendErrorPolicy, Custom, Limit, Registry,
    storage::{self, Storage, StorageError, Update},
};
use actix_trypema_suite::{Memory, TestApp, address, from, sleep_ms, used, within};
use futures_util::future::try_join_all;

const HOUR: Duration = Duration::from_hours(1);

fn registry(storage: impl Storage) -> Registry {
    let registry = Registry::builder().backend("default", Custom::new(storage));
    let registry = registry.on_backend_error(BackendErrorPolicy::FailClosed);
    registry.limit("site", Limit::per_hour(3)).build().unwrap()
}

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    /// It unlocks between reading and writing.
    Unlocked,
    /// The same, and it waits in between.
    UnlockedAndSlow,
    /// As `SELECT .. FOR UPDATE` does.
    LocksOnlyWhatExists,
    SkipsMissingValues,
    NeverReplaces,
    HasNoTime,
}

struct Flawed(Flaw, Mutex<HashMap<String, Vec<u8>>>);

impl Storage for Flawed {
    async fn update(&self, update: &mut Update) -> Result<(), StorageError> {
        let Self(flaw, stored) = self;
        let writes = {
            let locked = stored.lock().unwrap();
            let mut values: Vec<_> =
                update.keys().iter().map(|key| locked.get(key).cloned()).collect();
            let is_unlocked = match flaw {
                Flaw::Unlocked | Flaw::UnlockedAndSlow => true,
                Flaw::LocksOnlyWhatExists => values.contains(&None),
                _ => false,
            };
            let mut locked = Some(locked).filter(|_| !is_unlocked);
            values.retain(|value| *flaw != Flaw::SkipsMissingValues || value.is_some());
            let now =
                if *flaw == Flaw::HasNoTime { SystemTime::UNIX_EPOCH } else { SystemTime::now() };
            let mut writes = update.apply(now, &values);
            if let Some(locked) = &mut locked {
                writes.retain(|write| {
                    *flaw != Flaw::NeverReplaces || !locked.contains_key(&write.key)
                });
                locked.extend(writes.drain(..).map(|write| (write.key, write.value)));
            }
            writes
        };
        if *flaw == Flaw::UnlockedAndSlow {
            sleep_ms(1).await;
        }
        stored.lock().unwrap().extend(writes.into_iter().map(|write| (write.key, write.value)));
        Ok(())
    }
}

#[actix_web::test]
async fn the_check_passes_a_sound_storage_and_names_each_flaw() {
    storage::check(&Memory::default()).await.unwrap();
    for (flaw, cause) in [
        (Flaw::Unlocked, "not atomic"),
        (Flaw::UnlockedAndSlow, "not atomic"),
        (Flaw::LocksOnlyWhatExists, "does not exist yet"),
        (Flaw::SkipsMissingValues, "one value for each key"),
        (Flaw::NeverReplaces, "does not replace"),
        (Flaw::HasNoTime, "time"),
    ] {
        let message =
            storage::check(&Flawed(flaw, Mutex::default())).await.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

/// It does to the next update of a client what its number says.
#[derive(Clone, Default)]
struct Unreliable(Memory, Arc<AtomicU8>);

impl Storage for Unreliable {
    async fn update(&self, update: &mut Update) -> Result<(), StorageError> {
        let is_of_a_client = update.keys()[0].contains("site_");
        match if is_of_a_client { self.1.swap(0, Relaxed) } else { 0 } {
            0 => self.0.update(update).await,
            1 => {
                // A conflict: this call counts for nothing.
                update.apply(SystemTime::now(), &[None]);
                Err(StorageError::not_stored("a conflict"))
            }
            2 => self.0.update(update).await.and(Err(StorageError::unknown("no answer"))),
            3 => panic!("a fault in the app's own code"),
            4 => Ok(()),
            _ => std::future::pending().await,
        }
    }
}

#[actix_web::test]
async fn only_an_update_that_is_known_not_to_be_stored_is_tried_again() {
    let storage = Unreliable::default();
    let registry = registry(storage.clone());
    let app = TestApp::behind(&registry.middleware("site").unwrap()).await;
    for (fault, status, charged) in
        [(1, 200, 1), (2, 503, 1), (3, 503, 0), (4, 503, 0), (5, 503, 0)]
    {
        let peer = address(fault.into());
        storage.1.store(fault, Relaxed);
        assert_eq!(app.send(from(&peer, "/")).await.status, status, "fault {fault}");
        within(5, "it recovers", async || registry.health().await.is_ok()).await;
        assert_eq!(used(&registry.client("site", &peer).unwrap()).await, charged, "fault {fault}");
        assert_eq!(app.send(from(&peer, "/")).await.status, 200);
    }
}

#[actix_web::test]
async fn a_damaged_value_is_replaced() {
    let storage = Memory::default();
    storage.values.lock().unwrap().insert("actix-trypema.v2:site_203.0.113.7".into(), vec![7; 15]);
    let app = TestApp::behind(&registry(storage).middleware("site").unwrap()).await;
    assert_eq!(app.admitted("/", 4).await, 3);
}

#[actix_web::test]
async fn no_update_rewrites_all_of_a_hundred_thousand_bans() {
    let storage = Memory::default();
    let (first, ranges) = (registry(storage.clone()), Vec::from_iter((0..100_000).map(address)));
    for ranges in ranges.chunks(25_000) {
        try_join_all(ranges.iter().map(|range| first.ban(range, HOUR))).await.unwrap();
    }
    let second = registry(storage.clone());
    assert_eq!(second.bans().await.unwrap().len(), 100_000);
    assert!(second.unban(&ranges[7]).await.unwrap());
    let app = TestApp::behind(&first.middleware("site").unwrap()).await;
    within(3, "it is lifted", async || app.send(from(&ranges[7], "/")).await.status == 200).await;
    assert_eq!(app.send(from(&ranges[8], "/")).await.status, 403);
    assert!(storage.largest_update.load(Relaxed) < 32_000);
}
