//! Serves busy clients from amounts that their store has already charged, so no limit is exceeded.
//!
//! Whatever is asked of the store, the client's lease goes back first, so one process by itself is exact.
//! Each `give_back` is called under the client's lock, so that no request for it is sent ahead of that.

use std::{hash::BuildHasher, sync::MutexGuard, time::Instant};

use foldhash::HashMap;

use super::{
    lease::{Granted, cost_from_lease, pays_alone},
    order::{ClientId, Lease, Order},
};
use crate::{
    clock::{Clock, Nanos, nanos},
    record::{Operation, Outcome},
    store::settings::Settings,
    sync::{Stripes, lock},
};

/// A client that is quiet for this long gets no lease, and loses the one it has.
const IDLE_AFTER: Nanos = 100_000_000;
/// For this long, a client that comes in bursts need not earn the size of its lease again.
const FORGOTTEN_AFTER: Nanos = 2_000_000_000;
/// How many clients can have a lease at once, unless `max_clients` is lower.
const MAX_LEASES: usize = 16_384;
const RECENT_SETS: usize = 16;

pub(super) struct Leases {
    clock: Clock,
    stripes: Stripes<Stripe>,
    max_a_stripe: usize,
}

#[derive(Default)]
struct Stripe {
    clients: HashMap<ClientId, Entry>,
    /// The hashes of the clients that were last seen, and when. One that comes once costs no memory.
    /// Each has a set of places, so that two clients which take turns do not push each other out.
    recent: [[(u64, Nanos); 4]; RECENT_SETS],
}

struct Entry {
    last_used: Nanos,
    state: State,
}

enum State {
    Asking,
    Leased(Box<Granted>),
    /// Its lease has gone back. If it comes again soon, it asks for this much at once.
    Resting(u64),
}

impl Leases {
    pub fn new(settings: &Settings) -> Self {
        let max = settings.max_clients.map_or(MAX_LEASES, |max| max.min(MAX_LEASES));
        let stripes = 1 << max.min(Stripes::<Stripe>::MOST).ilog2();
        let clock = settings.clock.clone();
        Self { clock, stripes: Stripes::new(stripes), max_a_stripe: max / stripes }
    }

    /// Decides the operation from its client's lease, or else gives that lease back and returns how
    /// large a one to ask for. Leases double while they are used up.
    pub fn serve(
        &self,
        operation: &mut Operation<'_>,
        give_back: impl FnOnce(Order),
    ) -> Option<u64> {
        let (client, cost) =
            ((operation.terms.namespace, *operation.key), cost_from_lease(operation));
        let (stripe, now) = (&mut *self.lock(&client), self.clock.now());
        let entry = stripe.clients.get_mut(&client);
        let (is_known, mut wanted) = (entry.is_some(), 0);
        match entry {
            Some(Entry { last_used, state: State::Leased(lease) }) => {
                if cost.is_some_and(|cost| lease.spend(operation, cost, now))
                    || lease.refund(operation)
                {
                    *last_used = now;
                    return None;
                }
                wanted = if cost > Some(lease.left()) { 2 * lease.spent } else { lease.spent };
                lease.give_back(give_back);
            }
            Some(Entry { state: State::Resting(size), .. }) => wanted = *size,
            // Another request is already asking for one.
            Some(Entry { state: State::Asking, .. }) if cost.is_some() => return Some(0),
            _ => {}
        }

        let cost = cost.filter(|_| pays_alone(operation)).unwrap_or(0);
        if cost > 0
            && stripe.saw(&client, now)
            && !is_known
            && stripe.clients.len() < self.max_a_stripe
        {
            wanted = cost;
        }
        if wanted == 0 || cost == 0 {
            stripe.clients.remove(&client);
            return Some(0);
        }
        stripe.clients.insert(client, Entry { last_used: now, state: State::Asking });
        Some(wanted.max(cost))
    }

    /// Keeps the lease that an order asked for at that time, if it got one.
    pub fn keep(
        &self,
        order: &Order,
        outcome: &Outcome,
        lease: Option<Lease>,
        asked: Instant,
        give_back: impl FnOnce(Order),
    ) {
        if order.lease == 0 {
            return;
        }
        let (mut stripe, now) = (self.lock(&order.client()), self.clock.now());
        let granted = lease.map(|Lease { amount, lifetime }| {
            let expires = (now + lifetime).saturating_sub(nanos(asked.elapsed()));
            Box::new(Granted::new(order, outcome, amount, now, expires))
        });
        let asking =
            stripe.clients.get_mut(&order.client()).filter(|it| matches!(it.state, State::Asking));
        match (asking, granted) {
            (Some(entry), Some(granted)) => {
                *entry = Entry { last_used: now, state: State::Leased(granted) }
            }
            (Some(_), None) => drop(stripe.clients.remove(&order.client())),
            // The client has been reset or flushed since it asked.
            (None, Some(granted)) => granted.give_back(give_back),
            (None, None) => {}
        }
    }

    pub fn has_lease(&self, order: &Order) -> bool {
        let stripe = self.lock(&order.client());
        stripe.clients.get(&order.client()).is_some_and(|it| matches!(it.state, State::Leased(_)))
    }

    pub fn return_idle(&self, mut give_back: impl FnMut(Order)) {
        let now = self.clock.now();
        for mut stripe in self.stripes.each() {
            stripe.clients.retain(|_, Entry { last_used, state }| match state {
                _ if now < *last_used + IDLE_AFTER => true,
                State::Leased(lease) => {
                    lease.give_back(&mut give_back);
                    let size = lease.size_for_next_burst();
                    *state = State::Resting(size);
                    size > 0
                }
                State::Resting(_) => now < *last_used + FORGOTTEN_AFTER,
                State::Asking => false,
            });
        }
    }

    pub fn return_all(&self, mut give_back: impl FnMut(Order)) {
        for mut stripe in self.stripes.each() {
            for (_, entry) in stripe.clients.drain() {
                if let State::Leased(lease) = entry.state {
                    lease.give_back(&mut give_back);
                }
            }
        }
    }

    fn lock(&self, client: &ClientId) -> MutexGuard<'_, Stripe> {
        lock(self.stripes.of(client))
    }
}

impl Stripe {
    /// Notes the client, and tells whether it was here a moment ago.
    fn saw(&mut self, client: &ClientId, now: Nanos) -> bool {
        let hash = self.clients.hasher().hash_one(client);
        let set = &mut self.recent[(hash >> 32) as usize % RECENT_SETS];
        let own_or_oldest = set.iter_mut().min_by_key(|(who, when)| (*who != hash, *when));
        let before = own_or_oldest.map(|place| std::mem::replace(place, (hash, now)));
        before.is_some_and(|(who, when)| who == hash && now < when + IDLE_AFTER)
    }
}
