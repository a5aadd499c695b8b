//! The fixtures of backends that are built on a `Storage`.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::SystemTime,
};

use actix_trypema::{
    BackendBuilder, Custom,
    storage::{Storage, StorageError, Update},
    trypema::WindowSize,
};

use crate::backends::{Fixture, OnDrop};

/// Clones share their values.
#[derive(Clone, Default)]
pub struct Memory {
    pub values: Arc<Mutex<HashMap<String, Vec<u8>>>>,
    /// The most bytes that one update has written.
    pub largest_update: Arc<AtomicUsize>,
    is_full: Arc<AtomicBool>,
}

impl Storage for Memory {
    async fn update(&self, update: &mut Update) -> Result<(), StorageError> {
        let mut stored = self.values.lock().unwrap();
        let values: Vec<_> = update.keys().iter().map(|key| stored.get(key).cloned()).collect();
        let writes = update.apply(SystemTime::now(), &values);
        if self.is_full.load(Relaxed) && !writes.is_empty() {
            return Err(StorageError::not_stored("it is full"));
        }
        self.largest_update.fetch_max(writes.iter().map(|write| write.value.len()).sum(), Relaxed);
        stored.extend(writes.into_iter().map(|write| (write.key, write.value)));
        Ok(())
    }
}

#[derive(Default)]
pub struct OnCustom(pub Memory);

impl Fixture for OnCustom {
    type Backend = Custom;

    async fn configured(
        &self,
        seconds: u64,
        configure: impl FnOnce(BackendBuilder<Custom>) -> BackendBuilder<Custom>,
    ) -> Custom {
        Custom::configured(self.0.clone(), WindowSize::seconds_or_panic(seconds), configure)
            .unwrap()
    }

    fn refuse_writes(&self) -> impl Sized {
        self.0.is_full.store(true, Relaxed);
        OnDrop(|| self.0.is_full.store(false, Relaxed))
    }
}

#[cfg(feature = "postgres")]
pub use self::postgres::{OnOwnPostgres, OnPostgres};
#[cfg(feature = "sqlite")]
pub use self::sqlite::OnSqlite;

#[cfg(feature = "postgres")]
mod postgres {
    use actix_trypema::{BackendBuilder, Postgres, trypema::WindowSize};

    use crate::{
        PostgresServer,
        backends::{Fixture, OnDrop, Stoppable},
    };

    /// A database of its own, on a server that tests share.
    pub struct OnPostgres(pub String);

    impl Default for OnPostgres {
        fn default() -> Self {
            Self(PostgresServer::shared().new_database())
        }
    }

    impl OnPostgres {
        pub fn url(&self) -> String {
            PostgresServer::shared().url(&self.0)
        }

        pub fn run(&self, sql: &str) -> String {
            PostgresServer::shared().run(&self.0, sql)
        }
    }

    impl Fixture for OnPostgres {
        type Backend = Postgres;

        async fn configured(
            &self,
            seconds: u64,
            configure: impl FnOnce(BackendBuilder<Postgres>) -> BackendBuilder<Postgres>,
        ) -> Postgres {
            let window = WindowSize::seconds_or_panic(seconds);
            Postgres::connect_with(self.url(), window, configure).await.unwrap()
        }

        fn refuse_writes(&self) -> impl Sized {
            self.run("ALTER TABLE actix_trypema ADD CONSTRAINT is_full CHECK (false) NOT VALID");
            OnDrop(|| drop(self.run("ALTER TABLE actix_trypema DROP CONSTRAINT is_full")))
        }
    }

    impl Drop for OnPostgres {
        fn drop(&mut self) {
            PostgresServer::shared().run("postgres", &format!("DROP DATABASE {} (FORCE)", self.0));
        }
    }

    #[derive(Default)]
    pub struct OnOwnPostgres(pub PostgresServer);

    impl Fixture for OnOwnPostgres {
        type Backend = Postgres;

        async fn configured(
            &self,
            seconds: u64,
            configure: impl FnOnce(BackendBuilder<Postgres>) -> BackendBuilder<Postgres>,
        ) -> Postgres {
            let window = WindowSize::seconds_or_panic(seconds);
            Postgres::connect_with(self.0.url("postgres"), window, configure).await.unwrap()
        }
    }

    impl Stoppable for OnOwnPostgres {
        fn pause(&self) {
            self.0.pause();
        }

        fn resume(&self) {
            self.0.resume();
        }

        fn kill(&self) {
            self.0.kill();
        }

        fn start(&self) {
            self.0.start();
            self.0.run("postgres", "DROP TABLE IF EXISTS actix_trypema");
        }
    }
}

#[cfg(feature = "sqlite")]
mod sqlite {
    use std::path::PathBuf;

    use actix_trypema::{BackendBuilder, Sqlite, trypema::WindowSize};

    use crate::backends::{Fixture, OnDrop};

    pub struct OnSqlite(tempfile::TempDir);

    impl Default for OnSqlite {
        fn default() -> Self {
            // Most tests would spend their time waiting for a disk.
            Self(tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap())
        }
    }

    impl OnSqlite {
        pub fn path(&self) -> PathBuf {
            self.0.path().join("limits.db")
        }

        pub fn connection(&self) -> rusqlite::Connection {
            rusqlite::Connection::open(self.path()).unwrap()
        }
    }

    impl Fixture for OnSqlite {
        type Backend = Sqlite;

        async fn configured(
            &self,
            seconds: u64,
            configure: impl FnOnce(BackendBuilder<Sqlite>) -> BackendBuilder<Sqlite>,
        ) -> Sqlite {
            Sqlite::open_with(self.path(), WindowSize::seconds_or_panic(seconds), configure)
                .unwrap()
        }

        fn refuse_writes(&self) -> impl Sized {
            let trigger = "CREATE TRIGGER is_full BEFORE INSERT ON actix_trypema BEGIN SELECT RAISE(ABORT, 'full'); END";
            self.connection().execute_batch(trigger).unwrap();
            OnDrop(|| self.connection().execute_batch("DROP TRIGGER is_full").unwrap())
        }
    }
}
