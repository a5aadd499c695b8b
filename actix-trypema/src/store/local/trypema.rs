//! Trypema, as the archive of one client's record. No other file calls it.
//!
//! Trypema stamps a time bucket when it is made, so each is started there at once, with an amount of 1.
//! Its true amount adds up in the record, and goes to Trypema when it closes. So a busy client costs
//! almost no calls. Trypema checks and adds in separate steps, so callers hold the record's lock.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use trypema::{
    HistoryPreservation::{PreserveNewest, PreserveOldest},
    RateLimit, RateLimitComparator, RateLimitDecision, RateLimiterBuilder, WindowSize,
    local::LocalRateLimiterProvider,
};

use super::memory::Memory;
use crate::{
    clock::{Nanos, nanos},
    key::{KeyText, Namespace, StoredKey},
    limit::MAX_COUNT,
    record::{Archive, Entry, Kind, Ledger, Older, Record, Series, Summary},
    store::settings::Settings,
};

pub(super) struct Trypema {
    settings: Settings,
    providers: Providers,
    /// Whether a provider has been handed out, and so must be told of each cost at once.
    pub is_watched: AtomicBool,
}

/// A provider for each window in use, as a list that grows without a lock.
#[derive(Default)]
struct Providers(OnceLock<Box<(u32, Arc<LocalRateLimiterProvider>, Self)>>);

pub(super) struct ClientArchive<'a> {
    pub trypema: &'a Trypema,
    pub memory: &'a Memory,
    pub namespace: Namespace,
    pub key: &'a StoredKey,
}

/// One client's buckets in one of Trypema's windows.
struct Buckets<'a> {
    provider: &'a LocalRateLimiterProvider,
    key: KeyText,
    seconds: u32,
}

impl Trypema {
    pub fn new(settings: Settings) -> Self {
        Self { settings, providers: Providers::default(), is_watched: AtomicBool::new(false) }
    }

    pub fn provider(&self, seconds: u32) -> &Arc<LocalRateLimiterProvider> {
        // The table's sweep deletes idle clients, so no provider needs a thread for that.
        let build = || {
            let builder = self.settings.provider(WindowSize::seconds_or_panic(seconds.into()));
            let provider = builder.cleanup_enabled(false).build();
            Box::new((seconds, provider.expect("the settings were checked"), Providers::default()))
        };
        let mut list = &self.providers;
        loop {
            let (window, provider, rest) = &**list.0.get_or_init(build);
            if *window == seconds {
                return provider;
            }
            list = rest;
        }
    }
}

impl ClientArchive<'_> {
    fn buckets(&self, seconds: u32) -> Buckets<'_> {
        let provider = self.trypema.provider(seconds);
        Buckets { provider, key: self.namespace.key_text(self.key), seconds }
    }

    /// Gives Trypema the true amounts of the record's open buckets.
    #[cold]
    pub fn update(&self, record: &mut Record) {
        for window in record.iter_mut().filter(|it| it.is_archived && it.newest.expires > 0) {
            let buckets = self.buckets(window.window);
            let limit = buckets.replace_limit(RateLimit::max()).unwrap_or(RateLimit::max());
            buckets.fill_open(window, limit);
            buckets.replace_limit(limit);
        }
    }
}

impl Archive for ClientArchive<'_> {
    fn start_bucket(&self, window: &mut Series, expires: Nanos, limit: u64) -> bool {
        let is_empty = window.total() == 0;
        let has_room =
            || self.memory.has_room_in_trypema() || self.trypema.is_watched.load(Relaxed);
        if !(window.is_archived || is_empty && has_room()) {
            return false;
        }
        let buckets = self.buckets(window.window);
        let limit = buckets.rate(limit);
        if is_empty {
            if window.older.take().is_some() {
                self.forget(window);
            }
            buckets.provider.absolute().set_if(
                buckets.key(),
                &limit,
                RateLimitComparator::Always,
                1,
            );
        } else {
            buckets.fill_open(window, limit);
            buckets.add(limit, 1);
            let closed = window.newest;
            let summary = summary(window);
            summary.in_open_bucket = 1;
            summary.total += closed.amount;
            summary.oldest = summary.oldest.or(Some(closed).filter(|it| it.amount > 0));
            summary.len += 1;
            summary.longest = summary.longest.max(summary.len);
        }
        window.is_archived = true;
        window.newest = Entry { expires, amount: 0 };
        true
    }

    fn drop_expired(&self, window: &mut Series, now: Nanos) {
        if window.newest.expires > now {
            self.buckets(window.window).pop_oldest(window, now);
            return;
        }
        // A key that has grown is not kept for the next bucket, as its memory would stay.
        if window.older.is_some() {
            self.forget(window);
            window.is_archived = false;
        }
        window.set(Entry::default());
    }

    fn recall(&self, window: &mut Series, now: Nanos) {
        let buckets = self.buckets(window.window);
        let mut ledger = Ledger { exact_from: window.newest.expires, ..Ledger::default() };
        while let Some(oldest) = summary(window).oldest {
            if buckets.pop_oldest(window, now) {
                ledger.push(oldest);
            }
        }
        self.forget(window);
        window.is_archived = false;
        window.older = (ledger.total > 0).then(|| Older::Ledger(ledger).into());
    }

    fn forget(&self, series: &Series) {
        if series.is_archived {
            let buckets = self.buckets(series.window);
            buckets.provider.absolute().delete(buckets.key());
        } else if series.kind == Kind::OFFERED {
            let buckets = self.buckets(series.window);
            buckets.provider.suppressed().delete(buckets.key());
        }
    }

    fn add_load(&self, window: u32, cost: u64) {
        let buckets = self.buckets(window);
        // Under this limit nothing is shed. Going back to the true one clears Trypema's cached share.
        let (limiter, limit) = (buckets.provider.suppressed(), buckets.rate(2 * MAX_COUNT));
        limiter.set_rate_limit(buckets.key(), &limit);
        limiter.inc(buckets.key(), &limit, cost);
    }

    fn offer(&self, window: u32, limit: u64, used: u64, cost: u64) -> (bool, Option<f64>) {
        let buckets = self.buckets(window);
        let (limiter, key) = (buckets.provider.suppressed(), buckets.key());
        let load = limiter.get(key);
        // Shed requests are counted too, so enough huge ones would wrap the total.
        if load.total > u64::MAX / 4 {
            return (false, Some(1.0));
        }
        // Trypema still counts what was given back, so its limit is higher by that much.
        let admitted = load.total.saturating_sub(load.total_declined);
        let rate = buckets.rate((limit + admitted).saturating_sub(used).max(1));
        limiter.set_rate_limit(key, &rate);
        let decision = limiter.inc(key, &rate, cost);
        // This cost crossed the limit, so the share of 0 that Trypema has cached holds for no other.
        if used < limit {
            limiter.set_rate_limit(key, &RateLimit::max());
        }
        match decision {
            RateLimitDecision::Suppressed { suppression_factor, is_allowed, .. } => {
                (is_allowed, Some(suppression_factor))
            }
            _ => (true, None),
        }
    }
}

impl Buckets<'_> {
    fn key(&self) -> &str {
        self.key.as_str()
    }

    /// Trypema multiplies the rate by the window and cuts the product down, so `123.0 / 60.0` would
    /// admit 122. The margin outweighs the rounding, and stays below one request.
    #[expect(clippy::cast_precision_loss, reason = "the limit is below 2^53")]
    fn rate(&self, limit: u64) -> RateLimit {
        let margin = (limit as f64 * 2.0 * f64::EPSILON).max(0.001);
        let per_second = (limit as f64 + margin) / f64::from(self.seconds);
        RateLimit::per_second(per_second).unwrap_or(RateLimit::max())
    }

    /// Returns the one before, which is the only way to read it.
    fn replace_limit(&self, limit: RateLimit) -> Option<RateLimit> {
        self.provider.absolute().set_rate_limit(self.key(), &limit)
    }

    /// Starts a bucket, whatever the limit.
    fn add(&self, limit: RateLimit, amount: u64) {
        let limiter = self.provider.absolute();
        if limiter.inc(self.key(), &limit, amount) != RateLimitDecision::Allowed {
            self.replace_limit(RateLimit::max());
            limiter.inc(self.key(), &limit, amount);
            self.replace_limit(limit);
        }
    }

    /// Makes Trypema's newest bucket hold what the window's open one does. An empty one is removed.
    fn fill_open(&self, window: &mut Series, limit: RateLimit) {
        let amount = window.newest.amount;
        let summary = summary(window);
        let before = std::mem::replace(&mut summary.in_open_bucket, amount);
        if before == 0 && amount > 0 {
            self.add(limit, amount);
            return;
        }
        // Trypema adds at the end that is preserved, and takes from the other.
        let preserved = if amount > before { PreserveNewest } else { PreserveOldest };
        let mut total = summary.total + before;
        // The total is another if a bucket has just expired.
        while amount != before && total >= before {
            let (unchanged, new) = (RateLimitComparator::Eq(total), total - before + amount);
            let limiter = self.provider.absolute();
            let outcome =
                limiter.set_if_preserve_history(self.key(), &limit, unchanged, new, preserved);
            if outcome.matched {
                break;
            }
            total = outcome.previous_total;
        }
    }

    /// Removes the oldest bucket, and reads the next. Returns `false` if Trypema had dropped it already.
    fn pop_oldest(&self, window: &mut Series, now: Nanos) -> bool {
        let (limiter, open_until) = (self.provider.absolute(), window.newest.expires);
        let summary = summary(window);
        let total = summary.total + summary.in_open_bucket;
        let rest = total - summary.oldest.take().map_or(0, |oldest| oldest.amount);
        // Trypema tells of its oldest bucket only in a refusal, so bring one about.
        let refusing = self.rate(0);
        let limit = self.replace_limit(refusing);
        let unchanged = RateLimitComparator::Eq(total);
        let outcome =
            limiter.set_if_preserve_history(self.key(), &refusing, unchanged, rest, PreserveNewest);
        let closed = outcome.current_total.saturating_sub(summary.in_open_bucket);
        // This also drops the buckets that have expired.
        if let RateLimitDecision::Rejected {
            retry_after, remaining_after_waiting: amount, ..
        } = limiter.is_allowed(self.key())
        {
            let expires = (now + nanos(retry_after)).min(open_until - 1).max(now + 1);
            summary.oldest =
                Some(Entry { expires, amount: amount.min(closed) }).filter(|it| it.amount > 0);
        }
        limit.inspect(|&limit| _ = self.replace_limit(limit));
        summary.total = summary.oldest.map_or(0, |_| closed);
        summary.len = summary.len.saturating_sub(1).min(closed.try_into().unwrap_or(u32::MAX));
        outcome.matched
    }
}

/// For a window that is archived.
fn summary(window: &mut Series) -> &mut Summary {
    let first = || Older::Archived(Summary { in_open_bucket: 1, ..Summary::default() }).into();
    match &mut **window.older.get_or_insert_with(first) {
        Older::Archived(summary) => summary,
        Older::Ledger(_) => unreachable!("a window's buckets are in one place"),
    }
}
