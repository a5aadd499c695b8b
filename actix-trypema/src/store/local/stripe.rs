//! The clients that share a lock, in the order they came, and which of them is forgotten for room.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use crate::{
    key::StoredKey,
    limit::interval,
    record::{Action, Kind, Moment, Operation, Record},
};

/// How many clients that are cheap to forget are compared, to find the cheapest.
const CANDIDATES: usize = 8;
/// How many are looked at to find those. The cheapest of the others goes only if there is none.
const MAX_TRIES: usize = 64;

#[derive(Default)]
pub(super) struct Stripe {
    /// The earliest first. Eviction changes the order only among the latest.
    pub rows: Vec<Row>,
    /// The rows' places, by their keys' hashes.
    index: HashTable<u32>,
    /// How many clients have come, wrapping around.
    arrivals: u16,
}

/// One cache line.
#[repr(C, align(64))]
pub(super) struct Row {
    pub key: StoredKey,
    /// Whether the client's latest request found or left no room.
    pub is_exhausted: bool,
    /// The stripe's `arrivals` when the client was last seen.
    seen: u16,
    /// The bytes that it is counted with. It is 0 until it is counted.
    pub weight: u32,
    pub record: Record,
}

/// What a client loses, or gets away with, if it is forgotten. Less is cheaper.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Stake {
    is_blocked_or_exhausted: bool,
    used: u64,
}

impl Stripe {
    /// The place of the client's row, which is added empty if it has none.
    #[inline(always)]
    pub fn place(&mut self, key: &StoredKey, hash: u64, hasher: &RandomState) -> usize {
        let found = self.index.find(hash, |&place| self.rows[place as usize].key == *key);
        let place = match found {
            Some(&place) => place as usize,
            None => self.push(key, hash, hasher),
        };
        self.rows[place].seen = self.arrivals;
        place
    }

    #[inline(never)]
    #[expect(clippy::cast_possible_truncation, reason = "that many rows would take 270 GB")]
    fn push(&mut self, key: &StoredKey, hash: u64, hasher: &RandomState) -> usize {
        let (place, rows) = (self.rows.len(), &mut self.rows);
        if place == rows.capacity() {
            rows.reserve_exact(place / 8 + 1);
        }
        self.arrivals = self.arrivals.wrapping_add(1);
        rows.push(Row {
            key: *key,
            is_exhausted: false,
            seen: self.arrivals,
            weight: 0,
            record: Record::default(),
        });
        self.index.insert_unique(hash, place as u32, |&it| hasher.hash_one(rows[it as usize].key));
        place
    }

    /// The latest row takes its place.
    #[expect(clippy::cast_possible_truncation, reason = "as in `push`")]
    pub fn remove(&mut self, place: usize, hasher: &RandomState) -> Row {
        let last = self.rows.len() - 1;
        let hash_at = |place: usize| hasher.hash_one(self.rows[place].key);
        if let Ok(entry) = self.index.find_entry(hash_at(place), |&it| it as usize == place) {
            entry.remove();
        }
        if let Some(moved) = self.index.find_mut(hash_at(last), |&it| it as usize == last) {
            *moved = place as u32;
        }
        let row = self.rows.swap_remove(place);
        self.shrink(hasher);
        row
    }

    /// Keeps their order.
    pub fn retain(&mut self, hasher: &RandomState, keep: impl FnMut(&mut Row) -> bool) {
        let before = self.rows.len();
        self.rows.retain_mut(keep);
        if self.rows.len() < before {
            let hash_at = |place: &u32| hasher.hash_one(self.rows[*place as usize].key);
            self.index.clear();
            for (place, _) in (0..).zip(&self.rows) {
                self.index.insert_unique(hash_at(&place), place, hash_at);
            }
            self.shrink(hasher);
        }
    }

    fn shrink(&mut self, hasher: &RandomState) {
        let (len, rows) = (self.rows.len(), &mut self.rows);
        if rows.capacity() > len + len / 4 + 8 {
            rows.shrink_to(len + len / 8);
            self.index.shrink_to(len + len / 8, |&it| hasher.hash_one(rows[it as usize].key));
        }
    }

    /// The place of the client to forget, and whether it has anything to lose.
    ///
    /// It is among the latest quarter, so that a flood cannot choose its victims: whatever it spends,
    /// those who came before it are the last to go. Earlier ones go only if no later one may.
    pub fn cheapest(&self, spared: &StoredKey, now: Moment) -> Option<(usize, bool)> {
        let len = self.rows.len();
        [len.div_ceil(4), len.div_ceil(2), len].into_iter().find_map(|latest| {
            let pick =
                |tried| if latest <= MAX_TRIES { tried } else { rand::random_range(..latest) };
            let places = (0..latest.min(MAX_TRIES)).map(|tried| len - latest + pick(tried));
            self.cheapest_of(places.filter(|&place| self.rows[place].key != *spared), now)
        })
    }

    fn cheapest_of(
        &self,
        places: impl Iterator<Item = usize>,
        now: Moment,
    ) -> Option<(usize, bool)> {
        let ranks = places.filter_map(|place| {
            let row = &self.rows[place];
            let stake = Stake::of(row, now)?;
            // In a table full of blocked clients, each newcomer would otherwise push out the one before,
            // and an account under attack would never collect enough failures to be blocked.
            let is_recent = usize::from(self.arrivals.wrapping_sub(row.seen)) < self.rows.len() / 8;
            Some((is_recent && stake != Stake::default(), stake, place))
        });
        let mut cheap = 0;
        let compared = ranks.take_while(|(is_recent, stake, _)| {
            cheap += usize::from(!is_recent && !stake.is_blocked_or_exhausted);
            cheap <= CANDIDATES
        });
        compared.min().map(|(_, stake, place)| (place, stake != Stake::default()))
    }
}

impl Row {
    #[inline(always)]
    pub fn note(&mut self, operation: &Operation<'_>) {
        let outcome = &operation.outcome;
        match operation.action {
            Action::Spend(_) => {
                self.is_exhausted =
                    outcome.is_refused() || outcome.standing.is_some_and(|it| it.remaining() == 0);
            }
            Action::Settle(settle) if settle.cost < settle.charged => self.is_exhausted = false,
            _ => {}
        }
    }
}

impl Stake {
    /// `None` for a client that must be kept: one with an override, credit, a recent grant or a running request.
    fn of(row: &Row, now: Moment) -> Option<Self> {
        let mut stake = Self::default();
        for series in row.record.iter().filter(|it| it.newest.expires > now.of(it.kind)) {
            let used = match series.kind {
                Kind::OVERRIDE
                | Kind::CREDIT
                | Kind::GRANTS
                | Kind::INSTANCE_SLOTS
                | Kind::HELD
                | Kind::HELD_TOKENS => {
                    return None;
                }
                Kind::ABSOLUTE
                | Kind::SUPPRESSED
                | Kind::CALENDAR
                | Kind::MONTH_TOTAL
                | Kind::EARLIER_TOTAL => series.total(),
                Kind::BUCKET => {
                    let interval = interval(series.window, series.newest.amount);
                    (series.newest.expires - now.steady).div_ceil(interval)
                }
                Kind::MANUAL_BLOCK => u64::MAX,
                _ => 0,
            };
            stake.is_blocked_or_exhausted |=
                matches!(series.kind, Kind::BLOCK | Kind::MANUAL_BLOCK | Kind::BLOCKS_IN_A_ROW);
            stake.is_blocked_or_exhausted |= row.is_exhausted && used > 0;
            stake.used = stake.used.max(used);
        }
        Some(stake)
    }
}
