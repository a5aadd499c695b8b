//! All that this process knows of one client of one namespace.

use smallvec::SmallVec;

use super::{
    counter::{Counter, Method},
    table::Place,
};
use crate::{
    clock::{Nanos, SECOND},
    store::{
        decision::Standing,
        operation::{Moment, RulesId},
    },
};

#[derive(Default)]
// Keeps all that a busy client needs next to its key.
#[repr(C)]
pub(super) struct Record {
    pub lease: Lease,
    /// What has been spent from the lease, and is not yet in the counters.
    spent: u32,
    /// Its stripe's tick when the client was last seen.
    pub seen: u32,
    /// One for each window that the client has used, under any rules.
    pub counters: SmallVec<[Counter; 1]>,
    pub extras: Option<Box<Extras>>,
    /// Its stripe's tick when it was made or last reset. A ticket from before that refunds nothing.
    pub generation: u32,
}

/// The room that the client's latest decision left. Nothing else changes the record without ending the
/// lease first, so the room is there until a bucket closes or expires.
#[derive(Default)]
pub(super) struct Lease {
    pub rules: RulesId,
    pub expires: Nanos,
    pub standing: Standing,
}

impl Lease {
    /// In place of `expires`, for a record whose one counter is a token bucket. Its room only grows.
    pub const OF_A_BUCKET: Nanos = Nanos::MAX;
}

/// What few clients have.
#[derive(Default)]
pub(super) struct Extras {
    /// The client's own limits, by the window's length in seconds.
    pub overrides: Vec<(u32, u64)>,
    /// The block of `block_for`, which holds only for limiters that have that option.
    pub block: Block,
    /// When the block of `Client::block` ends.
    pub manual_block_ends: Nanos,
    /// How many of its requests are running under a limit on that.
    pub slots: u64,
}

/// The window may stay full after a block ends. The client is told the later of the two times, and
/// until then no refusal starts another block, so retries never move that time.
#[derive(Clone, Copy, Default)]
pub(super) struct Block {
    pub ends: Nanos,
    pub wait_ends: Nanos,
}

/// What a client loses, or gets away with, if it is forgotten. Less is cheaper.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stake {
    pub is_blocked_or_exhausted: bool,
    pub used: u64,
}

impl Record {
    pub fn new(generation: u32) -> Self {
        Self { generation, ..Self::default() }
    }

    /// The last of a limit is left to a decision, which notes that the client is exhausted.
    #[inline]
    pub fn spend_leased(&mut self, rules: RulesId, cost: u64, now: Nanos) -> Option<Standing> {
        let lease = &mut self.lease;
        if lease.rules != rules || now >= lease.expires {
            return None;
        }
        if lease.expires == Lease::OF_A_BUCKET {
            let Standing { limit, .. } = lease.standing;
            let remaining = self.counters.first_mut()?.take_spare_tokens(now, cost, limit)?;
            return Some(Standing { limit, remaining });
        }
        if cost >= lease.standing.remaining {
            return None;
        }
        self.spent = self.spent.checked_add(cost.try_into().ok()?)?;
        lease.standing.remaining -= cost;
        Some(lease.standing)
    }

    /// Puts what was spent from the lease in the counters.
    #[inline]
    pub fn end_lease(&mut self) {
        if std::mem::take(&mut self.lease.expires) > 0 {
            let spent = std::mem::take(&mut self.spent).into();
            for counter in &mut self.counters {
                if std::mem::take(&mut counter.is_leased) {
                    counter.add_to_open_bucket(spent);
                }
            }
        }
    }

    #[inline]
    pub fn counter(&mut self, seconds: u32, method: Method) -> Option<&mut Counter> {
        self.counters.iter_mut().find(|it| it.seconds == seconds && it.method == method)
    }

    #[inline]
    pub fn counter_or_new(&mut self, seconds: u32, method: Method) -> &mut Counter {
        let found =
            self.counters.iter().position(|it| it.seconds == seconds && it.method == method);
        let index = found.unwrap_or_else(|| {
            self.counters.reserve_exact(1);
            self.counters.push(Counter::new(seconds, method));
            self.counters.len() - 1
        });
        &mut self.counters[index]
    }

    /// The block, until the wait that the client was told has ended.
    #[inline]
    pub fn block(&self, now: Moment) -> Option<Block> {
        self.extras.as_ref().map(|extras| extras.block).filter(|block| now.steady < block.wait_ends)
    }

    pub fn manual_block(&self, now: Moment) -> Option<Block> {
        let ends = self.extras.as_ref()?.manual_block_ends;
        (now.steady < ends).then_some(Block { ends, wait_ends: ends })
    }

    pub fn is_empty(&self) -> bool {
        self.counters.is_empty() && self.extras.is_none()
    }

    /// `None` for a client that must be kept: one with an override or a running request.
    pub fn stake(&self, now: Moment) -> Option<Stake> {
        let extras = self.extras.as_deref();
        if extras.is_some_and(|extras| extras.slots > 0 || !extras.overrides.is_empty())
            || self.counters.iter().any(|counter| counter.is_holding(now))
        {
            return None;
        }
        if self.manual_block(now).is_some() {
            return Some(Stake { is_blocked_or_exhausted: true, used: u64::MAX });
        }
        let live = || self.counters.iter().filter(|it| it.expires() > it.time(now));
        Some(Stake {
            is_blocked_or_exhausted: self.block(now).is_some() || live().any(|it| it.is_exhausted),
            used: live().map(|it| it.used() + u64::from(self.spent)).max().unwrap_or(0),
        })
    }

    /// Drops what has expired. A counter stays until it has been idle for `stale_after` too.
    pub fn tidy(&mut self, place: &Place<'_>, stale_after: Nanos) {
        self.counters.retain(|counter| {
            let now = counter.time(place.now);
            let grace = stale_after.saturating_sub(u64::from(counter.seconds) * SECOND);
            let is_live = counter.expires() + grace > now || counter.is_holding(place.now);
            if !is_live {
                counter.delete(place);
            }
            is_live
        });
        let is_blocked = self.block(place.now).or(self.manual_block(place.now)).is_some();
        self.extras.take_if(|it| it.slots == 0 && it.overrides.is_empty() && !is_blocked);
    }

    /// Forgets all usage, in Trypema too.
    pub fn delete_counters(&mut self, place: &Place<'_>) {
        self.counters.drain(..).for_each(|counter| counter.delete(place));
    }
}
