//! The SQL. An update is two round trips: lock and read, then write and commit. No statement is prepared by
//! name and no setting outlasts its transaction, so a pooler may change the connection in between.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use futures_util::future::{join, try_join3};
use tokio::time::timeout;
use tokio_postgres::{Client, error::SqlState, types::Type};

use super::pool::{Connection, DIAL_TIMEOUT, Error, Pool};
use crate::{
    store::storage::{
        sweep::{STEP, Sweep},
        update::{Storage, StorageError, Update, Write},
    },
    sync::lock,
};

/// The room on each page lets a row be changed in place.
pub(super) const CREATE: &str = "CREATE TABLE IF NOT EXISTS actix_trypema \
    (key text COLLATE \"C\" PRIMARY KEY, value bytea NOT NULL, expires timestamptz) WITH (fillfactor = 70)";
/// A row that does not exist yet cannot be locked, so these locks are advisory. The statements are kept
/// plain, as each is planned anew.
const LOCK: &str = "SELECT count(pg_advisory_xact_lock(hashtextextended(key, 0))), clock_timestamp() \
    FROM unnest($1) AS key";
/// It is a statement of its own, so that it sees what the locks' last holders wrote.
const READ: &str = "SELECT key, value FROM actix_trypema WHERE key = ANY($1)";
const WRITE: &str = "INSERT INTO actix_trypema (key, value, expires) SELECT unnest($1), unnest($2), unnest($3) \
    ON CONFLICT (key) DO UPDATE SET value = excluded.value, expires = excluded.expires";
const SWEEP: &str = "WITH step AS (SELECT max(key) AS last, count(*) FROM \
        (SELECT key FROM actix_trypema WHERE key > $1 ORDER BY key LIMIT $2) AS keys), \
    deleted AS (DELETE FROM actix_trypema WHERE key = ANY(ARRAY(SELECT key FROM actix_trypema \
        WHERE key > $1 AND key <= (SELECT last FROM step) AND expires < now() FOR UPDATE SKIP LOCKED))) \
    SELECT * FROM step";
/// A transaction gets at least this long between its two round trips.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(super) struct Table {
    pool: Arc<Pool>,
    sweep: Arc<Mutex<Sweep>>,
    /// One step of the sweep runs at a time.
    sweeping: Arc<tokio::sync::Mutex<()>>,
}

impl Table {
    pub fn new(pool: Arc<Pool>) -> Self {
        Self { pool, sweep: Arc::default(), sweeping: Arc::default() }
    }

    /// Makes the table if there is none, and uses every right that is needed. Returns whether it had an answer.
    pub async fn check(&self) -> Result<bool, Error> {
        let check = async {
            let connection = self.pool.take().await?;
            let missing = "SELECT to_regclass('actix_trypema') IS NULL";
            if connection.client.query_typed_one(missing, &[]).await?.try_get(0)? {
                create(&connection.client).await?;
            }
            write(&connection.client, &[]).await?;
            self.sweep_step(connection).await
        };
        timeout(DIAL_TIMEOUT / 2, check).await.map_or(Ok(false), |result| result.map(|()| true))
    }

    async fn sweep_step(&self, connection: Connection) -> Result<(), Error> {
        let cursor = lock(&self.sweep).cursor.clone();
        let row = connection
            .client
            .query_typed_one(SWEEP, &[(&cursor, Type::TEXT), (&STEP, Type::INT4)])
            .await?;
        lock(&self.sweep).advance(row.try_get(0)?, row.try_get(1)?);
        self.pool.put_back(connection);
        Ok(())
    }

    /// It has a connection of its own, so that no decision waits for it.
    fn start_sweep_step(&self) {
        let table = self.clone();
        tokio::spawn(timeout(DIAL_TIMEOUT, async move {
            let _turn = table.sweeping.lock().await;
            table.sweep_step(table.pool.take().await?).await
        }));
    }
}

impl Storage for Table {
    async fn update(&self, update: &mut Update) -> Result<(), StorageError> {
        let connection = self.pool.take().await.map_err(StorageError::not_stored)?;
        let (client, not_stored) =
            (&connection.client, |error| StorageError::not_stored(Error::from(error)));
        let (now, values) = match read(client, update).await {
            Ok(found) => found,
            Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => {
                client.batch_execute("ROLLBACK").await.map_err(not_stored)?;
                create(client).await.map_err(not_stored)?;
                read(client, update).await.map_err(not_stored)?
            }
            Err(error) => return Err(not_stored(error)),
        };
        let writes = update.apply(now, &values);
        if client.is_closed() {
            return Err(StorageError::not_stored("the connection closed before the commit"));
        }
        let writing =
            async { if writes.is_empty() { Ok(()) } else { write(client, &writes).await } };
        match join(writing, client.batch_execute("COMMIT")).await {
            (Ok(()), Ok(())) => {}
            (Err(error), _) if error.as_db_error().is_some() => return Err(not_stored(error)),
            (_, Err(error)) if writes.is_empty() => return Err(not_stored(error)),
            (Err(error), _) | (_, Err(error)) => {
                return Err(StorageError::unknown(Error::from(error)));
            }
        }
        self.pool.put_back(connection);
        if lock(&self.sweep).is_due(&values) {
            self.start_sweep_step();
        }
        Ok(())
    }
}

/// Begins a transaction, which Postgres ends if this process freezes or is cut off.
async fn read(
    client: &Client,
    update: &Update,
) -> Result<(SystemTime, Vec<Option<Vec<u8>>>), tokio_postgres::Error> {
    let begin = format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = {}",
        update.timeout.max(SHORTEST_TIMEOUT).as_millis().min(i32::MAX as u128)
    );
    let keys = update.keys();
    let parameters = [(&keys as _, Type::TEXT_ARRAY)];
    let ((), locked, rows) = try_join3(
        client.batch_execute(&begin),
        client.query_typed_one(LOCK, &parameters),
        client.query_typed(READ, &parameters),
    )
    .await?;
    let mut values = vec![None; keys.len()];
    for row in rows {
        let key: &str = row.try_get(0)?;
        if let Ok(index) = keys.binary_search_by(|wanted| wanted.as_str().cmp(key)) {
            values[index] = row.try_get(1)?;
        }
    }
    Ok((locked.try_get(1)?, values))
}

async fn write(client: &Client, writes: &[Write]) -> Result<(), tokio_postgres::Error> {
    let keys: Vec<_> = writes.iter().map(|write| &write.key).collect();
    let values: Vec<_> = writes.iter().map(|write| &write.value).collect();
    let expiries: Vec<_> = writes.iter().map(|write| write.expires).collect();
    let columns = [
        (&keys as _, Type::TEXT_ARRAY),
        (&values as _, Type::BYTEA_ARRAY),
        (&expiries as _, Type::TIMESTAMPTZ_ARRAY),
    ];
    client.query_typed(WRITE, &columns).await.map(drop)
}

/// The two statements are one transaction. Without the lock, instances that start together would collide.
async fn create(client: &Client) -> Result<(), tokio_postgres::Error> {
    client
        .batch_execute(&format!(
            "SELECT pg_advisory_xact_lock(hashtextextended('actix_trypema', 0)); {CREATE}"
        ))
        .await
}
