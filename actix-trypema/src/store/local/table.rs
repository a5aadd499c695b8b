//! One namespace's clients, and who is forgotten when there are too many.

use std::sync::{
    Mutex,
    atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed},
};

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::{
    client::Client,
    record::{Record, Stake},
    series::Series,
    store::LocalStore,
};
use crate::{
    clock::{Clock, nanos},
    key::{Namespace, StoredKey},
    limit::Strategy,
    store::{
        operation::{Moment, Operation},
        settings::Settings,
    },
    sync::Stripes,
};

/// With up to three windows, this many clients take about 400 MB.
const DEFAULT_MAX_CLIENTS: usize = 1_000_000;
/// A window takes about 600 bytes in Trypema and 48 in a record. So past this many in a namespace,
/// new ones are counted in their records' ledgers, and a flood's memory does not grow by that much
/// with each window.
const MAX_SERIES: usize = 200_000;
/// How many clients that are cheap to forget are compared, to find the cheapest.
const CANDIDATES: usize = 8;
/// How many are looked at to find those. The cheapest of the others goes only if there is none.
const MAX_TRIES: usize = 64;
/// Each stripe of a full table has at least this many clients to choose from.
const CLIENTS_A_STRIPE: usize = 256;

pub(super) struct Table {
    namespace: Namespace,
    stripes: Stripes<Stripe>,
    len: AtomicUsize,
    /// How many keys of this namespace Trypema has, under the absolute strategy.
    series: AtomicUsize,
    /// In seconds.
    pub longest_window: AtomicU32,
    /// On the system's clock. Only the sweeper uses it.
    pub last_sweep: Mutex<u64>,
    #[cfg(feature = "metrics")]
    gauge: metrics::Key,
}

#[derive(Default)]
pub(super) struct Stripe {
    records: IndexMap<StoredKey, Record, RandomState>,
    /// It moves on with each new record and each reset.
    tick: u32,
}

/// Where and when a client's record is being used.
pub(super) struct Place<'a> {
    store: &'a LocalStore,
    table: &'a Table,
    key: StoredKey,
    pub now: Moment,
}

impl Stripe {
    /// Notes that the client was seen.
    #[inline]
    pub fn known(&mut self, key: &StoredKey) -> Option<&mut Record> {
        let record = self.records.get_mut(key)?;
        record.seen = self.tick;
        Some(record)
    }
}

impl Table {
    pub fn new(namespace: Namespace, settings: &Settings) -> Self {
        let stripes = settings.max_clients.unwrap_or(DEFAULT_MAX_CLIENTS) / CLIENTS_A_STRIPE;
        let (len, series, longest_window) = Default::default();
        let (stripes, last_sweep) = (Stripes::new(stripes), Clock::system().now().into());
        Self {
            namespace,
            stripes,
            len,
            series,
            longest_window,
            last_sweep,
            #[cfg(feature = "metrics")]
            gauge: {
                let name = "ratelimit_tracked_clients";
                metrics::describe_gauge!(name, "Clients that are counted in this process.");
                metrics::Key::from_parts(name, &[("namespace", namespace.name().clone())])
            },
        }
    }

    #[inline]
    pub fn stripe(&self, key: &StoredKey) -> &Mutex<Stripe> {
        self.stripes.of(key)
    }

    /// Runs `action` on the operation's client. A new client gets a record only if it leaves
    /// something in it.
    #[inline]
    pub fn visit(
        &self,
        store: &LocalStore,
        stripe: &mut Stripe,
        now: Moment,
        operation: &mut Operation,
        action: impl FnOnce(&mut Client<'_>, &mut Operation),
    ) {
        let place = Place { store, table: self, key: operation.key, now };
        let (mut new, tick) = (None, &mut stripe.tick);
        let record = stripe.records.get_mut(&operation.key);
        let record = record.unwrap_or_else(|| new.insert(Record::new(tick.wrapping_add(1))));
        record.seen = *tick;
        record.end_lease();
        action(&mut Client { record, place: &place, tick }, operation);
        if let Some(record) = new.filter(|record| !record.is_empty()) {
            self.insert(store, stripe, record, operation);
        }
    }

    fn insert(
        &self,
        store: &LocalStore,
        stripe: &mut Stripe,
        mut record: Record,
        operation: &mut Operation,
    ) {
        let max_clients = store.settings.max_clients.unwrap_or_else(|| default_ceiling(operation));
        self.len.fetch_add(1, Relaxed);
        // Forgetting two brings a table that had to grow past its ceiling back down.
        for _ in 0..2 {
            let is_full = self.len.load(Relaxed) > max_clients;
            let Some(lost) = is_full.then(|| self.evict(store, stripe)).flatten() else { break };
            operation.decision.has_evicted |= lost != Stake::default();
        }
        let longest = record.counters.iter().map(|counter| counter.seconds).max().unwrap_or(0);
        if longest > self.longest_window.load(Relaxed) {
            self.longest_window.fetch_max(longest, Relaxed);
        }
        stripe.tick = stripe.tick.wrapping_add(1);
        record.seen = stripe.tick;
        stripe.records.insert(operation.key, record);
        #[cfg(feature = "metrics")]
        self.show_len();
    }

    #[cfg(feature = "metrics")]
    fn show_len(&self) {
        static METADATA: metrics::Metadata<'_> =
            metrics::Metadata::new("actix_trypema", metrics::Level::INFO, None);
        let gauge = metrics::with_recorder(|it| it.register_gauge(&self.gauge, &METADATA));
        gauge.set(u32::try_from(self.len.load(Relaxed)).unwrap_or(u32::MAX));
    }

    /// Forgets whoever has least to lose among a random few, and returns what that was.
    #[cold]
    fn evict(&self, store: &LocalStore, stripe: &mut Stripe) -> Option<Stake> {
        let (now, len) = (store.moment(true), stripe.records.len());
        // In a table full of blocked clients, each newcomer would otherwise push out the one before,
        // and an account under attack would never collect enough failures to be blocked.
        let is_recent =
            |record: &Record| (stripe.tick.wrapping_sub(record.seen) as usize) < len / 8;
        let pick = |tried| if len <= MAX_TRIES { tried } else { fastrand::usize(..len) };
        let ranks = (0..len.min(MAX_TRIES)).map(pick).filter_map(|index| {
            let record = &stripe.records[index];
            let stake = record.stake(now)?;
            Some((stake != Stake::default() && is_recent(record), stake, index))
        });
        let mut cheap = 0;
        let compared = ranks.take_while(|(is_recent, stake, _)| {
            cheap += usize::from(!is_recent && !stake.is_blocked_or_exhausted);
            cheap <= CANDIDATES
        });
        let (_, stake, index) = compared.min()?;
        let (key, mut record) = stripe.records.swap_remove_index(index)?;
        record.delete_counters(&Place { store, table: self, key, now });
        self.len.fetch_sub(1, Relaxed);
        Some(stake)
    }

    /// Deletes the clients that have nothing left.
    pub fn sweep(&self, store: &LocalStore) {
        let stale_after = nanos(store.settings.stale_after);
        for mut stripe in self.stripes.each() {
            let (now, records) = (store.moment(true), &mut stripe.records);
            let before = records.len();
            records.retain(|&key, record| {
                record.tidy(&Place { store, table: self, key, now }, stale_after);
                !record.is_empty()
            });
            self.len.fetch_sub(before - records.len(), Relaxed);
            records.shrink_to(2 * records.len());
        }
        #[cfg(feature = "metrics")]
        self.show_len();
    }

    /// Hands Trypema all that its newest buckets lack.
    pub fn flush(&self, store: &LocalStore) {
        for mut stripe in self.stripes.each() {
            let now = store.moment(false);
            for (&key, record) in &mut stripe.records {
                let place = Place { store, table: self, key, now };
                record.end_lease();
                record.counters.iter_mut().for_each(|counter| counter.flush(&place));
            }
        }
    }
}

/// As many clients with the operation's rules as fit in about 400 MB.
fn default_ceiling(operation: &Operation) -> usize {
    let windows = operation.decision.quotas.iter().filter(|it| it.rule.kind.is_window()).count();
    let weight = match operation.terms.strategy {
        Strategy::Absolute => windows.div_ceil(3),
        // Only Trypema can shed, so every one of these windows is there.
        Strategy::Suppressed => 2 * windows,
    };
    DEFAULT_MAX_CLIENTS / weight.max(1)
}

impl Place<'_> {
    #[inline]
    pub fn settings(&self) -> &Settings {
        &self.store.settings
    }

    #[inline]
    pub fn is_watched(&self) -> bool {
        self.store.is_watched.load(Relaxed)
    }

    /// The client's buckets in Trypema's window of that length.
    #[inline]
    pub fn series(&self, seconds: u32) -> Series<'_> {
        let provider = self.store.providers.get(self.settings(), seconds);
        Series { provider, key: self.table.namespace.key_text(&self.key), seconds }
    }

    /// Whether Trypema is to count one more window of the absolute strategy.
    pub fn try_add_series(&self) -> bool {
        let (series, has_own_clock) =
            (&self.table.series, matches!(self.settings().clock, Clock::Test(_)));
        let is_added = !has_own_clock && (series.load(Relaxed) < MAX_SERIES || self.is_watched());
        if is_added {
            series.fetch_add(1, Relaxed);
        }
        is_added
    }

    pub fn remove_series(&self) {
        self.table.series.fetch_sub(1, Relaxed);
    }
}
