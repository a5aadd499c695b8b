//! Keeps this process's [`Controls`] equal to those in a storage, which docs/stored-format.md lays out.
//!
//! The fields are spread over pages, so that a change rewrites one page. The head has a tag for each page,
//! which every change renews, so that an instance polls one value.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Instant,
};

use sha2::{Digest, Sha256};
use tokio::sync::oneshot;

use super::{
    keyspace::{Keyspace, Values, text},
    update::Write,
};
use crate::{
    error::BackendFailure,
    store::{
        controls::{Change, Controls},
        remote::COMMAND_TIMEOUT,
    },
    sync::lock,
};

const PAGES: usize = 256;
const TAG_SIZE: usize = 4;
const PAGES_AT_ONCE: usize = 64;

/// Values by field.
type Page = BTreeMap<String, String>;
type Waiting = Vec<(Change, oneshot::Sender<Result<bool, BackendFailure>>)>;

pub(super) struct StoredControls {
    pub controls: Arc<Controls>,
    keyspace: Arc<Keyspace>,
    /// By page: the changes that the next update of that page makes.
    waiting: Mutex<BTreeMap<usize, Waiting>>,
    known: tokio::sync::Mutex<Known>,
}

/// What this process has taken in.
struct Known {
    head: Vec<u8>,
    pages: Vec<Page>,
    /// It has every change that was made before this.
    as_of: Option<Instant>,
}

impl StoredControls {
    pub fn new(keyspace: Arc<Keyspace>, controls: Arc<Controls>) -> Self {
        let known = Known { head: head(None), pages: vec![Page::new(); PAGES], as_of: None };
        Self { controls, keyspace, waiting: Mutex::default(), known: known.into() }
    }

    /// The change is in force in this process when this returns. Tells whether it replaced or removed something.
    pub async fn change(&self, change: Change) -> Result<bool, BackendFailure> {
        let page = usize::from(Sha256::digest(change.field(0).0)[0]);
        let (sender, answer) = oneshot::channel();
        lock(&self.waiting).entry(page).or_default().push((change, sender));
        let mut known = self.known.lock().await;
        let waiting = lock(&self.waiting).remove(&page);
        if let Some(waiting) = waiting {
            let (changes, senders): (Vec<_>, Vec<_>) = waiting.into_iter().unzip();
            let result = self.write(&mut known, page, changes).await;
            for (index, sender) in senders.into_iter().enumerate() {
                let _ = sender
                    .send(result.as_ref().map(|replaced| replaced[index]).map_err(Clone::clone));
            }
        }
        drop(known);
        answer.await.unwrap_or_else(|_| Err(BackendFailure::lost()))
    }

    async fn write(
        &self,
        known: &mut Known,
        index: usize,
        changes: Vec<Change>,
    ) -> Result<Vec<bool>, BackendFailure> {
        let step = move |keys: &[String], now, values: Values<'_>| {
            let (now, mut page) = (now / 1_000_000, parse(text(values[1].as_ref())));
            let end = |value: &str| value.parse::<u64>().unwrap_or(u64::MAX);
            page.retain(|field, value| field.starts_with("limit ") || end(value) > now);
            let replace = |change: &Change| match change.field(now) {
                (field, value) if value.is_empty() => page.remove(&field).is_some(),
                (field, value)
                    if matches!(change, Change::Blocks(..))
                        && page.get(&field).is_some_and(|it| end(it) > end(&value)) =>
                {
                    true
                }
                (field, value) => page.insert(field, value).is_some(),
            };
            let replaced: Vec<_> = changes.iter().map(replace).collect();
            let (mut head, tag) =
                (head(values[0].as_ref()), rand::random_range(1..=u32::MAX).to_le_bytes());
            head[tag_range(index)].copy_from_slice(&tag);
            let lines = page
                .iter()
                .flat_map(|(field, value)| [field, "\t", value, "\n"])
                .collect::<String>();
            let writes = keys.iter().zip([head, lines.into()]);
            let writes =
                writes.map(|(key, value)| Write { key: key.clone(), value, expires: None });
            (writes.collect(), (replaced, now, tag, page))
        };
        let (replaced, now, tag, page) =
            self.keyspace.run(self.keys(&[index]), COMMAND_TIMEOUT, step).await?;
        self.take_in(known, index, &tag, page, now);
        self.controls.notify_of_news().await;
        Ok(replaced)
    }

    pub async fn refresh(&self) -> Result<(), BackendFailure> {
        let asked = Instant::now();
        let mut known = self.known.lock().await;
        if known.as_of > Some(asked) {
            return Ok(());
        }
        let started = Instant::now();
        let (_, values) = self.read(&[]).await?;
        self.follow(&mut known, values[0].as_ref()).await?;
        known.as_of = Some(started);
        Ok(())
    }

    /// As [`refresh`](Self::refresh), for a caller that has just read the head.
    pub async fn refresh_to(&self, head: Option<&Vec<u8>>) -> Result<(), BackendFailure> {
        self.follow(&mut *self.known.lock().await, head).await
    }

    /// Reads the pages whose tags have changed.
    async fn follow(
        &self,
        known: &mut Known,
        latest: Option<&Vec<u8>>,
    ) -> Result<(), BackendFailure> {
        let latest = head(latest);
        let has_changed = |&index: &usize| latest[tag_range(index)] != known.head[tag_range(index)];
        let changed: Vec<_> = (0..PAGES).filter(has_changed).collect();
        for indexes in changed.chunks(PAGES_AT_ONCE) {
            let (now, values) = self.read(indexes).await?;
            let head = head(values[0].as_ref());
            for (&index, page) in indexes.iter().zip(&values[1..]) {
                self.take_in(
                    known,
                    index,
                    &head[tag_range(index)],
                    parse(text(page.as_ref())),
                    now,
                );
                // Decisions are sent from this thread too.
                tokio::task::yield_now().await;
            }
        }
        self.controls.notify_of_news().await;
        Ok(())
    }

    /// The time in Unix milliseconds, the head, and those pages.
    async fn read(&self, pages: &[usize]) -> Result<(u64, Vec<Option<Vec<u8>>>), BackendFailure> {
        let step = |_: &[String], now, values: Values<'_>| {
            (Vec::new(), (now / 1_000_000, values.to_vec()))
        };
        Ok(self.keyspace.run(self.keys(pages), COMMAND_TIMEOUT, step).await?)
    }

    fn take_in(&self, known: &mut Known, index: usize, tag: &[u8], page: Page, now: u64) {
        let before = &known.pages[index];
        let removed =
            before.keys().filter(|field| !page.contains_key(*field)).map(|field| (field, ""));
        let new = page.iter().filter(|(field, value)| before.get(*field) != Some(value));
        for (field, value) in new.map(|(field, value)| (field, value.as_str())).chain(removed) {
            if let Some(change) = Change::parse(field, value, now) {
                self.controls.apply(change);
            }
        }
        known.pages[index] = page;
        known.head[tag_range(index)].copy_from_slice(tag);
    }

    /// The head's, and those pages'.
    pub fn keys(&self, pages: &[usize]) -> Vec<String> {
        let head = format!("{}controls", self.keyspace.root);
        let pages = pages.iter().map(|index| format!("{head}.{index:02x}"));
        std::iter::once(head.clone()).chain(pages).collect()
    }
}

fn head(value: Option<&Vec<u8>>) -> Vec<u8> {
    let mut head = value.cloned().unwrap_or_default();
    head.resize(PAGES * TAG_SIZE, 0);
    head
}

fn tag_range(page: usize) -> std::ops::Range<usize> {
    page * TAG_SIZE..(page + 1) * TAG_SIZE
}

fn parse(page: &str) -> Page {
    let fields = page.lines().filter_map(|line| line.split_once('\t'));
    fields.map(|(field, value)| (field.to_owned(), value.to_owned())).collect()
}
