//! Who has a lease in one namespace, who is to get one, and when it goes back.

use std::sync::{
    Arc, Mutex, MutexGuard,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use foldhash::HashMap;

use crate::{
    key::StoredKey,
    limit::{Quotas, Rate, Reply, Reservation, Strategy},
    store::{
        counter::{Limits, Plan},
        lease_cells::{Cell, Cells, LeaseReader},
        stripes::{Stripes, lock},
    },
};

/// In nanoseconds. A client that is quiet for this long gets no lease, and may lose the one it has.
const IDLE_AFTER: u64 = 100_000_000;
const RECENT_PER_STRIPE: usize = 32;

#[derive(Default)]
pub(in crate::store) struct Leases {
    pub(super) cells: Arc<Cells>,
    stripes: Stripes<Stripe>,
    /// Limiters with equal terms can spend each other's leases.
    terms: Mutex<Vec<(Vec<Rate>, Strategy, bool)>>,
    is_stopped: AtomicBool,
}

#[derive(Default)]
pub(super) struct Stripe {
    /// By cell.
    pub entries: HashMap<usize, Entry>,
    /// Who was last seen, and when, in a fixed space: a client that comes once costs no memory.
    recent: [(u64, u64); RECENT_PER_STRIPE],
}

pub(super) struct Entry {
    pub key: StoredKey,
    /// When it was last seen in use, and what was left then.
    pub active: (u64, u64),
    /// `None` while one is being asked for.
    pub lease: Option<Granted>,
}

pub(super) struct Granted {
    pub amount: u64,
    pub reservation: Reservation,
    pub terms: u32,
    pub limits: Limits,
    /// What the store reported, in which all of the lease is used, and when.
    pub quotas: Quotas,
    pub time: u64,
}

impl Leases {
    pub(super) fn reader(&self, plan: &Plan) -> LeaseReader {
        let (mut known, ours) =
            (lock(&self.terms), (plan.rates.clone(), plan.strategy, plan.block_for.is_some()));
        let index = known.iter().position(|terms| *terms == ours).unwrap_or_else(|| {
            known.push(ours);
            known.len() - 1
        });
        LeaseReader {
            cells: Arc::clone(&self.cells),
            terms: u32::try_from(index).unwrap_or(u32::MAX),
        }
    }

    #[inline]
    pub(super) fn lock(&self, key: &StoredKey) -> MutexGuard<'_, Stripe> {
        self.stripes.lock(key)
    }

    /// Ends the entry's lease. Returns its reservation, whose cost is what was spent.
    pub(super) fn end(&self, entry: &mut Entry) -> Option<Reservation> {
        let mut lease = entry.lease.take()?;
        lease.reservation.cost = lease.amount - self.cells.get(&entry.key)?.empty();
        Some(lease.reservation)
    }

    pub(super) fn is_idle(&self, entry: &mut Entry, now: u64) -> bool {
        let left = self.cells.get(&entry.key).map_or(0, Cell::left);
        if left != entry.active.1 {
            entry.active = (now, left);
        }
        now >= entry.active.0 + IDLE_AFTER
    }

    #[inline]
    pub(super) fn is_stopped(&self) -> bool {
        self.is_stopped.load(Relaxed)
    }

    #[cfg(feature = "redis")]
    pub fn return_idle(&self) {
        let now = crate::store::clock::now();
        for mut stripe in self.stripes.each() {
            for (_, mut idle) in stripe.entries.extract_if(|_, entry| self.is_idle(entry, now)) {
                self.end(&mut idle);
            }
        }
    }

    pub fn return_all(&self) -> Vec<Reply<()>> {
        let mut replies = Vec::new();
        for mut stripe in self.stripes.each() {
            for reservation in
                stripe.entries.drain().filter_map(|(_, mut entry)| self.end(&mut entry))
            {
                let spent = reservation.cost;
                replies.push(reservation.settle(spent));
            }
        }
        replies
    }

    /// Gives every lease back, and grants no more.
    pub fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
        self.return_all();
    }
}

impl Stripe {
    /// Notes the client, and tells whether it was here a moment ago.
    #[inline]
    pub fn saw(&mut self, key: &StoredKey, now: u64) -> bool {
        let spread = key.spread();
        let place = &mut self.recent[usize::from(spread.to_be_bytes()[1]) % RECENT_PER_STRIPE];
        let (who, when) = std::mem::replace(place, (spread, now));
        who == spread && now < when + IDLE_AFTER
    }
}
