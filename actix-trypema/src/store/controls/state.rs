//! This process's copy of the bans and the published limits. On `Local` it is the only copy.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{bans::Bans, change::Change, refused::RefusalCounts};
use crate::{
    clock::{Clock, Nanos, nanos},
    sync::lock,
};

pub struct Controls {
    pub bans: Bans,
    pub refused: RefusalCounts,
    clock: Clock,
    /// By namespace. They are text, because another instance may know kinds of limit that this one lacks.
    limits: Mutex<BTreeMap<String, String>>,
    /// Whether the limits may have changed since the watchers were last told.
    has_news: AtomicBool,
    /// By namespace: until when some of its clients may be blocked.
    blocks: Mutex<BTreeMap<String, Nanos>>,
    has_blocks: AtomicBool,
    watchers: Mutex<Vec<Weak<dyn Watcher>>>,
}

/// Enforces published limits.
pub trait Watcher: Send + Sync {
    fn limits_changed(self: Arc<Self>);
}

impl Controls {
    pub fn new(clock: &Clock) -> Arc<Self> {
        Arc::new(Self {
            bans: Bans::new(clock.clone()),
            refused: RefusalCounts::new(clock.clone()),
            clock: clock.clone(),
            limits: Mutex::default(),
            has_news: AtomicBool::new(false),
            blocks: Mutex::default(),
            has_blocks: AtomicBool::new(false),
            watchers: Mutex::default(),
        })
    }

    /// Returns whether it replaced or removed something. After a change of limits, call
    /// [`notify`](Self::notify).
    pub fn apply(&self, change: Change) -> bool {
        match change {
            Change::Ban(range, length) => self.bans.set(range, length),
            Change::Limit(namespace, text) => {
                let mut limits = lock(&self.limits);
                self.has_news.store(true, Relaxed);
                match text {
                    Some(text) => limits.insert(namespace, text).is_some(),
                    None => limits.remove(&namespace).is_some(),
                }
            }
            Change::Blocks(namespace, length) => {
                let (mut blocks, ends) = (lock(&self.blocks), self.clock.now() + nanos(length));
                blocks.entry(namespace).and_modify(|it| *it = ends.max(*it)).or_insert(ends);
                self.has_blocks.store(true, Relaxed);
                false
            }
        }
    }

    /// Keeps nothing but these. One that stays is in force throughout.
    #[cfg(feature = "redis")]
    pub fn replace(&self, all: Vec<Change>) {
        let (mut bans, mut limits, mut blocks) = (Vec::new(), BTreeMap::new(), BTreeMap::new());
        for change in all {
            match change {
                Change::Ban(range, length) => bans.push((range, length)),
                Change::Limit(namespace, text) => limits.extend(text.map(|it| (namespace, it))),
                Change::Blocks(namespace, length) => {
                    blocks.insert(namespace, self.clock.now() + nanos(length));
                }
            }
        }
        self.bans.replace(bans);
        self.has_blocks.store(!blocks.is_empty(), Relaxed);
        *lock(&self.blocks) = blocks;
        *lock(&self.limits) = limits;
        self.has_news.store(true, Relaxed);
    }

    /// As [`notify`](Self::notify), for the background thread, and only if the limits may have changed.
    pub async fn notify_of_news(self: &Arc<Self>) {
        if self.has_news.swap(false, Relaxed) {
            // Watchers run the app's code, and may drop a backend, which blocks.
            let controls = Arc::clone(self);
            let _ = tokio::task::spawn_blocking(move || controls.notify()).await;
        }
    }

    pub fn limits(&self) -> BTreeMap<String, String> {
        lock(&self.limits).clone()
    }

    /// Whether a [`Change::Blocks`] for the namespace outlasts `length`.
    pub fn has_blocks(&self, namespace: &str, length: Duration) -> bool {
        let outlasts = |ends: &Nanos| *ends > self.clock.now() + nanos(length);
        self.has_blocks.load(Relaxed) && lock(&self.blocks).get(namespace).is_some_and(outlasts)
    }

    pub fn watch(&self, watcher: Weak<dyn Watcher>) {
        let mut watchers = lock(&self.watchers);
        watchers.retain(|watcher| watcher.strong_count() > 0);
        watchers.push(watcher);
    }

    pub fn notify(&self) {
        let watchers = lock(&self.watchers).clone();
        watchers.iter().filter_map(Weak::upgrade).for_each(Watcher::limits_changed);
    }
}
