//! Applies a request's operations in this process, all or nothing.

use std::sync::{
    Arc, Mutex, MutexGuard,
    atomic::{
        AtomicUsize,
        Ordering::{Relaxed, SeqCst},
    },
};

use smallvec::SmallVec;
use trypema::local::LocalRateLimiterProvider;

use super::{
    memory::{Memory, weigh},
    stripe::{Row, Stripe},
    sweeper::{self, Sweep},
    table::Table,
    trypema::{ClientArchive, Trypema},
};
use crate::{
    clock::{Clock, Nanos, SECOND, nanos},
    key::StoredKey,
    limit::RuleKind,
    record::{Action, Archive, Config, Moment, OpenRecord, Operation, Records, Terms, decide},
    store::{
        controls::Controls,
        settings::Settings,
        store::{Pending, Store},
    },
    sync::{OnceArray, lock},
};

/// The most clients that one operation has forgotten. More than one brings a table back to its bound.
const MAX_EVICTIONS: usize = 16;

pub(in crate::store) struct LocalStore {
    settings: Settings,
    config: Config,
    controls: Arc<Controls>,
    /// By the namespace's index.
    tables: OnceArray<Table>,
    trypema: Trypema,
    memory: Memory,
    /// The index of the table that was last found to take the most memory.
    largest: AtomicUsize,
}

impl LocalStore {
    pub fn new(settings: Settings) -> Arc<Self> {
        let store = Arc::new(Self {
            config: settings.config(None),
            controls: Controls::new(&settings.clock),
            tables: OnceArray::default(),
            trypema: Trypema::new(settings.clone()),
            memory: Memory::default(),
            largest: AtomicUsize::new(0),
            settings,
        });
        if store.settings.cleanup {
            sweeper::register(Arc::<Self>::downgrade(&store));
        }
        store
    }

    /// The provider of the backend's own window, which is up to date from now on.
    pub(super) fn watch(&self) -> &Arc<LocalRateLimiterProvider> {
        if !self.trypema.is_watched.swap(true, SeqCst) {
            self.each_row(|table, row| _ = self.after_change(table, row));
        }
        self.trypema.provider(RuleKind::sliding(self.config.window).seconds())
    }

    /// Adds all that another store has counted.
    pub(super) fn absorb(&self, other: &Self) {
        let now = self.moment(true);
        other.each_row(|theirs, from| {
            let table = self.table(&theirs.terms);
            let hash = table.stripes.hash(&from.key);
            let mut stripe = lock(table.stripes.at(hash));
            let place = stripe.place(&from.key, hash, table.stripes.hasher());
            let row = &mut stripe.rows[place];
            other.open(theirs, from, now, |from| {
                self.open(table, row, now, |open| open.merge(from));
            });
            self.after_change(table, row);
        });
    }

    fn each_row(&self, mut visit: impl FnMut(&Table, &mut Row)) {
        for table in self.tables.values() {
            for mut stripe in table.stripes.each() {
                stripe.rows.iter_mut().for_each(|row| visit(table, row));
            }
        }
    }

    /// Reading the time of day takes as long as a decision, so it is done only where it is needed.
    #[inline(always)]
    fn moment(&self, with_calendar: bool) -> Moment {
        let clock = &self.settings.clock;
        Moment { steady: clock.now(), unix: if with_calendar { clock.unix_time() } else { 0 } }
    }

    #[inline(always)]
    fn table(&self, terms: &Terms) -> &Table {
        let index = terms.namespace.index();
        self.tables.get(index).unwrap_or_else(|| self.new_table(terms))
    }

    #[cold]
    fn new_table(&self, terms: &Terms) -> &Table {
        let new = || Table::new(*terms, self.settings.max_clients);
        self.tables.cell(terms.namespace.index()).get_or_init(new)
    }

    fn archive<'a>(&'a self, table: &Table, key: &'a StoredKey) -> ClientArchive<'a> {
        ClientArchive {
            trypema: &self.trypema,
            memory: &self.memory,
            namespace: table.namespace(),
            key,
        }
    }

    #[inline(always)]
    fn open<T>(
        &self,
        table: &Table,
        row: &mut Row,
        now: Moment,
        step: impl FnOnce(&mut OpenRecord<'_>) -> T,
    ) -> T {
        let archive = self.archive(table, &row.key);
        // Trypema has a clock of its own, which a test cannot move.
        let has_own_clock = matches!(self.settings.clock, Clock::Test(_));
        let archive = (!has_own_clock).then_some(&archive as &dyn Archive);
        step(&mut OpenRecord { record: &mut row.record, now, config: &self.config, archive })
    }

    /// Returns whether the client has grown or shrunk.
    #[inline(always)]
    fn after_change(&self, table: &Table, row: &mut Row) -> bool {
        if self.trypema.is_watched.load(Relaxed) {
            self.archive(table, &row.key).update(&mut row.record);
        }
        let is_resized = weigh(&row.record) != row.weight;
        if is_resized {
            table.reweigh(row, &self.memory);
        }
        is_resized
    }

    /// As [`after_change`](Self::after_change). A newcomer that has left nothing gets no row.
    #[inline(always)]
    fn after_operation(
        &self,
        table: &Table,
        stripe: &mut Stripe,
        place: usize,
        operation: &Operation<'_>,
    ) -> bool {
        let is_last = place + 1 == stripe.rows.len();
        let Some(row) = stripe.rows.get_mut(place) else { return false };
        row.note(operation);
        let is_resized = self.after_change(table, row);
        if is_resized && is_last && row.record.is_empty() {
            stripe.remove(place, table.stripes.hasher());
        }
        is_resized
    }

    #[inline(always)]
    fn apply_one(&self, operation: &mut Operation<'_>) {
        let (table, key) = (self.table(operation.terms), operation.key);
        let hash = table.stripes.hash(key);
        let mut stripe = lock(table.stripes.at(hash));
        let now = self.moment(has_calendar(operation));
        let place = stripe.place(key, hash, table.stripes.hasher());
        self.open(table, &mut stripe.rows[place], now, |open| {
            decide(open, std::slice::from_mut(operation));
        });
        let is_resized = self.after_operation(table, &mut stripe, place, operation);
        drop(stripe);
        if is_resized {
            self.make_room(table, key);
        }
    }

    #[inline(never)]
    fn apply_together(&self, operations: &mut [Operation<'_>]) {
        let mut locked = Locked::new(self, operations);
        decide(&mut locked, operations);
        let mut is_resized = false;
        for (client, operation) in locked.clients.iter().zip(&*operations).rev() {
            let stripe = &mut locked.stripes[client.stripe].1;
            is_resized |= self.after_operation(client.table, stripe, client.place, operation);
        }
        drop(locked);
        for operation in operations.iter().filter(|_| is_resized) {
            self.make_room(self.table(operation.terms), operation.key);
        }
    }

    /// Forgets other clients while the table has too many, or the backend takes too much memory.
    #[cold]
    fn make_room(&self, grown: &Table, spared: &StoredKey) {
        let is_too_large =
            || self.settings.max_clients.is_none() && self.memory.is_over_default_bound();
        for _ in 0..MAX_EVICTIONS {
            let table = match () {
                () if grown.is_overfull() => grown,
                () if is_too_large() => self.largest_table(grown),
                () => return,
            };
            let is_own = std::ptr::eq(table, grown);
            let mut stripe =
                lock(if is_own { table.stripes.of(spared) } else { table.random_stripe() });
            let Some((place, had_stake)) = stripe.cheapest(spared, self.moment(true)) else {
                return;
            };
            let mut row = stripe.remove(place, table.stripes.hasher());
            self.tidy(table, &mut row, Moment { steady: Nanos::MAX, unix: Nanos::MAX }, 0);
            drop(stripe);
            if had_stake {
                table.report_eviction();
            }
        }
    }

    /// Looking through thousands of namespaces for each newcomer would slow a flood down, so the answer
    /// is kept for some of them.
    fn largest_table<'a>(&'a self, grown: &'a Table) -> &'a Table {
        let known =
            self.tables.get(self.largest.load(Relaxed)).filter(|_| rand::random_ratio(63, 64));
        let bytes = |table: &&Table| table.memory.bytes();
        let largest = known.or_else(|| self.tables.values().max_by_key(bytes));
        let largest = largest.filter(|it| bytes(it) > bytes(&grown)).unwrap_or(grown);
        self.largest.store(largest.namespace().index(), Relaxed);
        largest
    }

    /// Drops the series that have expired, and have been idle for `stale_after` too.
    fn tidy(&self, table: &Table, row: &mut Row, now: Moment, stale_after: Nanos) {
        let archive = self.archive(table, &row.key);
        row.record.retain(|series| {
            let grace = stale_after.saturating_sub(u64::from(series.window) * SECOND);
            let is_live = series.newest.expires + grace > now.of(series.kind);
            if !is_live {
                archive.forget(series);
            }
            is_live
        });
        if row.record.is_empty() || weigh(&row.record) != row.weight {
            table.reweigh(row, &self.memory);
        }
    }
}

impl Store for LocalStore {
    fn apply(&self, operations: &mut [Operation<'_>]) -> Option<Vec<Pending>> {
        match operations {
            [operation] => self.apply_one(operation),
            _ => self.apply_together(operations),
        }
        None
    }

    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn controls(&self) -> &Arc<Controls> {
        &self.controls
    }
}

impl Sweep for LocalStore {
    fn sweep_due_tables(&self) -> Option<std::time::Duration> {
        let stale_after = nanos(self.settings.stale_after);
        let interval = self.settings.cleanup_interval;
        for table in self.tables.values().filter(|table| sweeper::is_due(table, interval)) {
            for mut stripe in table.stripes.each() {
                let now = self.moment(true);
                stripe.retain(table.stripes.hasher(), |row| {
                    self.tidy(table, row, now, stale_after);
                    !row.record.is_empty()
                });
            }
        }
        interval
    }
}

/// All of a request's clients, with their stripes locked.
struct Locked<'a> {
    store: &'a LocalStore,
    stripes: SmallVec<[(&'a Mutex<Stripe>, MutexGuard<'a, Stripe>); 4]>,
    /// One for each operation.
    clients: SmallVec<[LockedClient<'a>; 4]>,
    now: Moment,
}

struct LockedClient<'a> {
    table: &'a Table,
    hash: u64,
    /// Its index among the locked stripes, and its place in that one.
    stripe: usize,
    place: usize,
}

impl<'a> Locked<'a> {
    fn new(store: &'a LocalStore, operations: &[Operation<'_>]) -> Self {
        let (stripes, clients) = (SmallVec::new(), SmallVec::new());
        let mut locked = Self { store, stripes, clients, now: Moment { steady: 0, unix: 0 } };
        let mut order = SmallVec::<[(&Mutex<Stripe>, usize); 4]>::new();
        for (index, operation) in operations.iter().enumerate() {
            let table = store.table(operation.terms);
            let hash = table.stripes.hash(operation.key);
            locked.clients.push(LockedClient { table, hash, stripe: 0, place: 0 });
            order.push((table.stripes.at(hash), index));
        }
        // All threads lock in one order, so no two wait for each other.
        order.sort_unstable_by_key(|&(stripe, index)| (std::ptr::from_ref(stripe), index));
        for &(stripe, index) in &order {
            if locked.stripes.last().is_none_or(|&(last, _)| !std::ptr::eq(last, stripe)) {
                locked.stripes.push((stripe, lock(stripe)));
            }
            let client = &mut locked.clients[index];
            client.stripe = locked.stripes.len() - 1;
            let (stripe, hasher) =
                (&mut locked.stripes[client.stripe].1, client.table.stripes.hasher());
            client.place = stripe.place(operations[index].key, client.hash, hasher);
        }
        locked.now = store.moment(operations.iter().any(has_calendar));
        locked
    }
}

impl Records for Locked<'_> {
    fn with<T>(&mut self, index: usize, step: impl FnOnce(&mut OpenRecord<'_>) -> T) -> T {
        let client = &self.clients[index];
        let row = &mut self.stripes[client.stripe].1.rows[client.place];
        self.store.open(client.table, row, self.now, step)
    }
}

/// A reset reaches calendar windows that are no longer among the rules.
fn has_calendar(operation: &Operation<'_>) -> bool {
    operation.action.shows_credit(operation.rules) || matches!(operation.action, Action::Reset)
}
