//! Keeps this process's [`Controls`] equal to the hash in Redis that all instances share.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use redis::{Cmd, FromRedisValue, cmd};
use tokio::sync::{Mutex, Semaphore};

use super::transport::Router;
use crate::{
    clock::Clock,
    error::BackendFailure,
    store::controls::{Change, Controls},
};

const SCRIPT: &str = include_str!("controls.lua");
/// Changes share a connection with decisions, which must not wait behind thousands of them.
const CHANGES_AT_ONCE: usize = 32;

pub(super) struct SharedControls {
    pub controls: Arc<Controls>,
    router: Arc<Router>,
    key: String,
    copy: Mutex<Position>,
    changing: Semaphore,
    has_warned: AtomicBool,
}

/// How far this process's copy has come.
#[derive(Default)]
struct Position {
    /// The id of the latest change that it has, which is empty if there is none. `None` until Redis is read.
    head: Option<String>,
    /// It has every change that was made before this.
    as_of: Option<Instant>,
}

impl SharedControls {
    pub fn new(router: Arc<Router>, clock: &Clock) -> Self {
        let (controls, key) = (Controls::new(clock), format!("{}controls", router.root()));
        let changing = Semaphore::new(CHANGES_AT_ONCE);
        Self {
            controls,
            router,
            key,
            copy: Mutex::default(),
            changing,

            has_warned: AtomicBool::new(false),
        }
    }

    /// As [`refresh`](Self::refresh). It logs what waiting will not mend.
    pub async fn poll(&self) -> Result<(), BackendFailure> {
        let result = self.refresh().await;
        match result.as_ref().map_err(BackendFailure::code) {
            Ok(()) => self.has_warned.store(false, Relaxed),
            Err(Some(code @ ("NOPERM" | "WRONGTYPE"))) if !self.has_warned.swap(true, Relaxed) => {
                tracing::warn!(
                    code,
                    "bans and published limits cannot be read from the hash {:?}, so new ones will not \
                     reach this instance; the Redis user needs HGET and HSCAN",
                    self.key
                );
            }
            Err(_) => {}
        }
        result
    }

    /// The change is in force in this process when this returns, unless Redis has failed since it was made.
    pub async fn change(&self, change: Change) -> Result<bool, BackendFailure> {
        let (mut call, (field, value)) = (self.script(change.kind()), change.field(0));
        call.arg(field).arg(value).arg(rand::random::<u32>());
        let _turn = self.changing.acquire().await;
        let has_replaced = self.query(&call).await?;
        let _ = self.refresh().await;
        Ok(has_replaced)
    }

    pub async fn refresh(&self) -> Result<(), BackendFailure> {
        let asked = Instant::now();
        let mut copy = self.copy.lock().await;
        if copy.as_of > Some(asked) {
            return Ok(());
        }
        let started = Instant::now();
        let head: Option<String> = self.query(cmd("HGET").arg(&self.key).arg("head")).await?;
        if copy.head != Some(head.unwrap_or_default()) {
            copy.head = Some(self.read_after(copy.head.as_deref().unwrap_or_default()).await?);
            self.controls.notify_of_news().await;
        }
        copy.as_of = Some(started);
        Ok(())
    }

    /// Takes in what has changed after the change `known`, and returns the id of the latest.
    async fn read_after(&self, known: &str) -> Result<String, BackendFailure> {
        let (now, head, changes, is_lost): (u64, String, Option<Vec<String>>, bool) =
            self.query(self.script("read").arg(known)).await?;
        self.controls.refused.note_stores_time(now);
        if let Some(changes) = changes {
            for change in &changes {
                let mut lines = change.splitn(3, '\n').skip(1);
                if let Some(change) =
                    lines.next().and_then(|it| Change::parse(it, lines.next()?, now))
                {
                    self.controls.apply(change);
                }
            }
            return Ok(head);
        }

        let (mut all, mut cursor) = (Vec::new(), head.is_empty().then_some(0));
        while cursor != Some(0) {
            let mut scan = cmd("HSCAN");
            scan.arg(&self.key).arg(cursor.unwrap_or(0)).arg("COUNT").arg(1000);
            let (next, fields): (u64, Vec<(String, String)>) = self.query(&scan).await?;
            all.extend(fields.iter().filter_map(|(field, value)| Change::parse(field, value, now)));
            cursor = Some(next);
        }
        if is_lost {
            tracing::warn!(
                "Redis has lost changes to bans and published limits, as after a restart without \
                 persistence; this instance now enforces those that Redis still has"
            );
        }
        self.controls.replace(all);
        Ok(head)
    }

    fn script(&self, action: &str) -> Cmd {
        let mut call = cmd("EVAL");
        call.arg(SCRIPT).arg(1).arg(&self.key).arg(action);
        call
    }

    async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, BackendFailure> {
        self.router.query(&self.key, command).await
    }
}
