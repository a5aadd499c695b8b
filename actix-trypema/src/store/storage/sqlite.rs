//! A file of SQLite's, as a storage.

use std::{
    path::Path,
    sync::{Arc, Mutex, mpsc},
    time::{Duration, Instant, SystemTime},
};

use rusqlite::{Connection, ErrorCode, OptionalExtension, TransactionBehavior::Immediate, params};
use trypema::WindowSize;

use super::{
    backend::{backend, checked, start},
    sweep::{STEP, Sweep},
    update::{Storage, StorageError, Update},
};
use crate::{
    background,
    error::ConfigError,
    store::{builder::BackendBuilder, remote::RemoteHandle, settings::Settings, store::Store},
    sync::lock,
};

/// It marks a file as ours: `ATry` in ASCII.
const APPLICATION_ID: i32 = 0x4154_7279;
const CREATE: &str = "CREATE TABLE actix_trypema (key TEXT PRIMARY KEY, value BLOB NOT NULL, expires INTEGER) WITHOUT ROWID";
/// For how long another process's transaction is waited for.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
const WAIT_STEP: Duration = Duration::from_micros(200);

/// Counts in a file, so that one machine's counts, blocks and bans outlast a restart. It needs no server, and
/// several processes may share the file.
///
/// Needs the feature `sqlite`.
///
/// ```no_run
/// use actix_trypema::{Registry, Sqlite};
///
/// let registry = Registry::builder().backend("default", Sqlite::open("limits.db")?).build()?;
/// # Ok::<_, actix_trypema::ConfigError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Sqlite(Arc<RemoteHandle>);

backend!(Sqlite);

impl Sqlite {
    /// A backend whose own window is one minute. It makes the file if there is none.
    ///
    /// # Errors
    ///
    /// If the file cannot be written to, or holds anything else. It is then left as it is.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        Self::open_with(path, Settings::default_window(), |builder| builder)
    }

    /// As [`open`](Self::open), with a window and settings such as a prefix.
    ///
    /// # Errors
    ///
    /// As [`open`](Self::open), or if a setting is out of range.
    pub fn open_with(
        path: impl AsRef<Path>,
        window: WindowSize,
        configure: impl FnOnce(BackendBuilder<Self>) -> BackendBuilder<Self>,
    ) -> Result<Self, ConfigError> {
        let (path, settings) =
            (path.as_ref(), checked(BackendBuilder::configure(window, configure).settings)?);
        let unusable = |cause: Box<dyn std::error::Error>| ConfigError::SqliteUnusable {
            path: path.into(),
            cause: cause.to_string(),
        };
        let file = File { connection: connect(path).map_err(unusable)?, sweep: Sweep::default() };
        let handle = start(SharedFile(Arc::new(file.into())), settings, 1);
        // So that bans and published limits hold from the first request, however many there are.
        let (refresh, (done, wait)) = (handle.refresh(), mpsc::channel());
        background::runtime().spawn(async move { done.send(refresh.await) });
        let _ = wait.recv();
        Ok(Self(handle))
    }
}

fn connect(path: &Path) -> Result<Connection, Box<dyn std::error::Error>> {
    if path.as_os_str().is_empty() {
        return Err("the path is empty".into());
    }
    let mut connection = Connection::open(path)?;
    // SQLite's own handler sleeps for so long that a busy process would starve another.
    connection.busy_handler(Some(|tries: i32| {
        std::thread::sleep(WAIT_STEP);
        WAIT_STEP * tries.unsigned_abs() < LONGEST_WAIT
    }))?;
    let start = Instant::now();
    loop {
        match prepare(&mut connection) {
            Ok(true) => return Ok(connection),
            Ok(false) => {
                return Err(
                    "it is another program's database; give the limits a file of their own".into(),
                );
            }
            // Another process is opening the new file too.
            Err(error)
                if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
                    && start.elapsed() < 5 * LONGEST_WAIT =>
            {
                std::thread::sleep(WAIT_STEP);
            }
            Err(error) => return Err(error.into()),
        }
    }
}

/// Makes an empty file ours. Returns whether it is ours.
fn prepare(connection: &mut Connection) -> rusqlite::Result<bool> {
    let transaction = connection.transaction()?;
    let number = |query| transaction.query_row(query, [], |row| row.get::<_, i32>(0));
    match (number("PRAGMA application_id")?, number("SELECT count(*) FROM sqlite_schema")?) {
        (APPLICATION_ID, _) => {}
        (0, 0) => transaction.execute_batch(CREATE)?,
        _ => return Ok(false),
    }
    // This also shows that the file can be written to.
    transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
    transaction.commit()?;
    connection.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -32000",
    )?;
    Ok(true)
}

struct SharedFile(Arc<Mutex<File>>);

struct File {
    connection: Connection,
    sweep: Sweep,
}

impl Storage for SharedFile {
    async fn update(&self, update: &mut Update) -> Result<(), StorageError> {
        let file = Arc::clone(&self.0);
        let mut own =
            std::mem::replace(update, Update::new(Vec::new(), Duration::ZERO, |_, _| Vec::new()));
        let call = tokio::task::spawn_blocking(move || (lock(&file).update(&mut own), own));
        let (result, own) = call.await.map_err(StorageError::unknown)?;
        *update = own;
        result
    }
}

impl File {
    fn update(&mut self, update: &mut Update) -> Result<(), StorageError> {
        let transaction = self
            .connection
            .transaction_with_behavior(Immediate)
            .map_err(StorageError::not_stored)?;
        write(&transaction, update, &mut self.sweep).map_err(StorageError::not_stored)?;
        transaction.commit().map_err(|error| match error.sqlite_error_code() {
            // The log may have the commit, though the disk would not confirm it.
            Some(ErrorCode::SystemIoFailure) if !is_a_failed_write(&error) => {
                StorageError::unknown(error)
            }
            _ => StorageError::not_stored(error),
        })
    }
}

#[allow(clippy::useless_conversion, reason = "the code's type depends on rusqlite's version")]
fn is_a_failed_write(error: &rusqlite::Error) -> bool {
    error
        .sqlite_error()
        .is_some_and(|it| i32::from(it.extended_code) == rusqlite::ffi::SQLITE_IOERR_WRITE)
}

fn write(connection: &Connection, update: &mut Update, sweep: &mut Sweep) -> rusqlite::Result<()> {
    let mut select = connection.prepare_cached("SELECT value FROM actix_trypema WHERE key = ?1")?;
    let values =
        update.keys().iter().map(|key| select.query_row([key], |row| row.get(0)).optional());
    let (values, now) = (values.collect::<rusqlite::Result<Vec<_>>>()?, SystemTime::now());
    let mut upsert = connection.prepare_cached(
        "INSERT INTO actix_trypema VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET value = ?2, expires = ?3",
    )?;
    let writes = update.apply(now, &values);
    for write in &writes {
        upsert.execute(params![write.key, write.value, write.expires.map(seconds)])?;
    }
    if sweep.is_due(&values) {
        let last = "SELECT max(key), count(*) FROM (SELECT key FROM actix_trypema WHERE key > ?1 ORDER BY key LIMIT ?2)";
        let (last, rows): (Option<String>, _) =
            connection.query_row(last, params![sweep.cursor, STEP], |row| row.try_into())?;
        let delete = "DELETE FROM actix_trypema WHERE key > ?1 AND key <= ?2 AND expires < ?3";
        connection.execute(delete, params![sweep.cursor, last, seconds(now)])?;
        sweep.advance(last, rows);
    }
    Ok(())
}

/// Since 1970, rounded down.
fn seconds(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs().cast_signed()
}
