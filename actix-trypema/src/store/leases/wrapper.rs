//! Who has a lease, who is to get one, and when it goes back.

use std::{
    hash::BuildHasher,
    sync::{Arc, MutexGuard},
};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::lease::{Granted, cost_from_lease};
use crate::{
    clock::{Clock, Nanos},
    key::{Namespace, StoredKey},
    store::{
        decision::{Standing, Verdict},
        operation::{Action, Operation, Pending, RulesId, Store},
    },
    sync::{Stripes, lock},
};

/// A client that is quiet for this long gets no lease, and loses the one it has.
const IDLE_AFTER: Nanos = 100_000_000;
/// For this long, a client that comes in bursts need not earn the size of its lease again.
const FORGOTTEN_AFTER: Nanos = 2_000_000_000;
/// How many clients can have a lease at once, unless `max_clients` is lower.
const MAX_LEASES: usize = 16_384;
const RECENT_SETS: usize = 16;

type Client = (Namespace, StoredKey);

/// A store with leases in front. Whatever it asks of the store, it first gives the client's lease
/// back, so one process by itself is exact.
pub(in crate::store) struct Leases {
    store: Arc<dyn Store>,
    clock: Clock,
    stripes: Stripes<Stripe>,
    max_a_stripe: usize,
}

#[derive(Default)]
struct Stripe {
    clients: HashMap<Client, Entry>,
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
    pub fn around(store: Arc<dyn Store>) -> Arc<Self> {
        let settings = store.settings();
        let max = settings.max_clients.map_or(MAX_LEASES, |max| max.min(MAX_LEASES));
        let stripes = 1 << max.min(Stripes::<Stripe>::MOST).ilog2();
        let clock = settings.clock.clone();
        Arc::new(Self { clock, stripes: Stripes::new(stripes), max_a_stripe: max / stripes, store })
    }

    /// As [`Store::apply`].
    #[inline]
    pub fn apply(self: &Arc<Self>, operations: &mut [Operation]) -> Vec<Pending> {
        let mut rest = SmallVec::<[Operation; 1]>::new();
        for operation in &mut *operations {
            let Some(lease) = self.serve(operation) else { continue };
            rest.push(operation.clone());
            if let Some(Action::Spend(spend)) = rest.last_mut().map(|it| &mut it.action) {
                spend.lease = lease;
            }
        }
        if rest.is_empty() {
            return Vec::new();
        }
        let calls = self.store.apply(&mut rest);
        for (operation, mut applied) in
            operations.iter_mut().filter(|it| it.decision.is_undecided()).zip(rest)
        {
            if calls.is_empty() || !applied.decision.is_undecided() {
                self.keep(&mut applied);
                operation.decision = applied.decision;
            }
        }
        let keep_later = |call: Pending| {
            let this = Arc::clone(self);
            Box::pin(async move {
                let mut operations = call.await;
                for operation in &mut operations {
                    this.keep(operation);
                    this.retry_if_leased(operation);
                }
                operations
            }) as Pending
        };
        calls.into_iter().map(keep_later).collect()
    }

    /// As [`Store::spend_leased`].
    #[inline]
    pub fn spend_leased(&self, client: &Client, rules: RulesId, cost: u64) -> Option<Standing> {
        let (now, mut stripe) = (self.clock.now(), self.lock(client));
        let entry = stripe.clients.get_mut(client)?;
        let State::Leased(lease) = &mut entry.state else { return None };
        let standing = lease.spend_briefly(rules, cost, now)?;
        entry.last_used = now;
        Some(standing)
    }

    /// Decides the operation from its client's lease, or else gives that lease back and returns how
    /// large a one to ask for. Leases double while they are used up.
    #[inline]
    fn serve(&self, operation: &mut Operation) -> Option<u64> {
        let (client, cost) =
            ((operation.terms.namespace, operation.key), cost_from_lease(operation));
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
                self.give_back(lease);
            }
            Some(Entry { state: State::Resting(size), .. }) => wanted = *size,
            // Another request is already asking for one.
            Some(Entry { state: State::Asking, .. }) if cost.is_some() => return Some(0),
            _ => {}
        }

        let cost = cost.filter(|_| operation.may_lease()).unwrap_or(0);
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

    /// Takes the lease out of a decision that was asked for one.
    fn keep(&self, operation: &mut Operation) {
        let Action::Spend(spend) = &mut operation.action else { return };
        if std::mem::take(&mut spend.lease) == 0 {
            return;
        }
        let (client, lease) =
            ((operation.terms.namespace, operation.key), operation.decision.lease.take());
        let (mut stripe, now) = (self.lock(&client), self.clock.now());
        let granted = lease.map(|lease| Box::new(Granted::new(operation, lease, now)));
        match (
            stripe.clients.get_mut(&client).filter(|it| matches!(it.state, State::Asking)),
            granted,
        ) {
            (Some(entry), Some(granted)) => {
                *entry = Entry { last_used: now, state: State::Leased(granted) }
            }
            (Some(_), None) => drop(stripe.clients.remove(&client)),
            // The client has been reset or flushed since it asked.
            (None, Some(granted)) => drop(self.give_back(&granted)),
            (None, None) => {}
        }
    }

    /// What a refused request lacked may have been leased to one just ahead of it.
    fn retry_if_leased(&self, operation: &mut Operation) {
        let client = (operation.terms.namespace, operation.key);
        let decision = &mut operation.decision;
        if decision.refusal().is_some()
            && decision.ticket.is_none()
            && self
                .lock(&client)
                .clients
                .get(&client)
                .is_some_and(|it| matches!(it.state, State::Leased(_)))
        {
            decision.verdict = Verdict::Undecided;
        }
    }

    pub fn return_idle(&self) {
        let now = self.clock.now();
        for mut stripe in self.stripes.each() {
            stripe.clients.retain(|_, Entry { last_used, state }| match state {
                _ if now < *last_used + IDLE_AFTER => true,
                State::Leased(lease) => {
                    self.give_back(lease);
                    let size = lease.size_for_next_burst();
                    *state = State::Resting(size);
                    size > 0
                }
                State::Resting(_) => now < *last_used + FORGOTTEN_AFTER,
                State::Asking => false,
            });
        }
    }

    pub fn return_all(&self) -> Vec<Pending> {
        let mut calls = Vec::new();
        for mut stripe in self.stripes.each() {
            for (_, entry) in stripe.clients.drain() {
                if let State::Leased(lease) = entry.state {
                    calls.extend(self.give_back(&lease));
                }
            }
        }
        calls
    }

    /// Callers hold the client's stripe, so that no request for it is sent ahead of this.
    fn give_back(&self, lease: &Granted) -> Vec<Pending> {
        lease.give_back().map(|operation| self.store.apply(&mut [operation])).unwrap_or_default()
    }

    #[inline]
    fn lock(&self, client: &Client) -> MutexGuard<'_, Stripe> {
        lock(self.stripes.of(client))
    }
}

impl Stripe {
    /// Notes the client, and tells whether it was here a moment ago.
    fn saw(&mut self, client: &Client, now: Nanos) -> bool {
        let hash = self.clients.hasher().hash_one(client);
        let set = &mut self.recent[(hash >> 32) as usize % RECENT_SETS];
        let own_or_oldest = set.iter_mut().min_by_key(|(who, when)| (*who != hash, *when));
        let before = own_or_oldest.map(|place| std::mem::replace(place, (hash, now)));
        before.is_some_and(|(who, when)| who == hash && now < when + IDLE_AFTER)
    }
}
