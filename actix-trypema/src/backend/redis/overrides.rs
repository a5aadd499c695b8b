//! Overrides in Redis: one hash, of which every instance keeps a copy.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    sync::atomic::{
        AtomicBool,
        Ordering::{Acquire, Release},
    },
};

use redis::AsyncCommands;
use tokio::sync::Mutex;
use trypema::TrypemaError;

use super::{connection::Connection, link::Link};
use crate::backend::{Overrides, overrides::Table};

/// The field that every write changes. It is random, so that it also differs after a flush.
const REVISION: &str = "revision";

pub(super) struct StoredOverrides {
    pub copy: Overrides,
    connection: Arc<Connection>,
    key: String,
    loaded: AtomicBool,
    /// Held across a refresh, so that an older read never replaces a newer one.
    revision: Mutex<Option<u64>>,
}

impl StoredOverrides {
    pub fn new(link: &Link) -> Self {
        Self {
            copy: Overrides::default(),
            connection: Arc::clone(&link.connection),
            key: format!("{}:overrides", link.root()),
            loaded: AtomicBool::new(false),
            revision: Mutex::default(),
        }
    }

    pub fn is_loaded(&self) -> bool {
        self.loaded.load(Acquire)
    }

    pub async fn refresh(&self) -> Result<(), TrypemaError> {
        let mut connection = self.connection.get();
        let mut revision = self.revision.lock().await;
        let stored: Option<u64> = connection.hget(&self.key, REVISION).await?;
        if stored != *revision {
            let fields: HashMap<String, u64> = connection.hgetall(&self.key).await?;
            let mut table = Table::new();
            for (field, &limit) in &fields {
                if let Some((client, window)) = field.split_once(':')
                    && let Ok(window) = window.parse()
                {
                    table.entry(client.to_owned()).or_default().insert(window, limit);
                }
            }
            self.copy.edit(|copy| std::mem::swap(copy, &mut table));
            *revision = fields.get(REVISION).copied();
        }
        self.loaded.store(true, Release);
        Ok(())
    }

    pub async fn set(
        &self,
        client: &str,
        window: u64,
        limit: Option<u64>,
    ) -> Result<(), TrypemaError> {
        let field = format!("{client}:{window}");
        let mut pipe = redis::pipe();
        match limit {
            Some(limit) => pipe.hset(&self.key, &field, limit),
            None => pipe.hdel(&self.key, &field),
        };
        pipe.hset(&self.key, REVISION, RandomState::new().hash_one(&field));
        pipe.atomic().exec_async(&mut self.connection.get()).await?;
        self.refresh().await
    }
}
