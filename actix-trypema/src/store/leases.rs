//! Serves busy clients from amounts that their store has already charged, so no limit is exceeded.

use std::{
    any::Any,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{
    counter::{Answer, Charge, Command, Counter, Limits, Plan},
    stripes::Stripes,
};
use crate::{
    key::StoredKey,
    limit::{Decision, Lease, Quotas, Rate, Reply, Strategy},
};

/// A client that is quiet for this long gets no lease, and loses the one it has.
const IDLE_AFTER: Duration = Duration::from_millis(100);
const RECENT_PER_STRIPE: usize = 32;

/// The leases of one namespace.
#[derive(Default)]
pub(super) struct Leases(Stripes<Stripe>);

#[derive(Default)]
struct Stripe {
    clients: HashMap<StoredKey, Entry>,
    /// Who was last seen, and when, in a fixed space: a client that comes once costs no memory.
    recent: [Option<(u64, Instant)>; RECENT_PER_STRIPE],
}

struct Entry {
    last_used: Instant,
    /// `None` while one is being asked for.
    held: Option<Held>,
}

struct Held {
    lease: Lease,
    /// What it was granted under.
    shape: Arc<Shape>,
    limits: Limits,
    /// The standing that the store reported, in which all of the lease is used.
    quotas: Quotas,
    granted: Instant,
}

/// Limiters that agree in this can spend each other's leases.
#[derive(PartialEq, Eq)]
struct Shape {
    rates: Vec<Rate>,
    strategy: Strategy,
}

impl Leases {
    pub fn return_idle(&self) {
        let now = Instant::now();
        for mut stripe in self.0.each() {
            stripe.clients.retain(|_, entry| now < entry.last_used + IDLE_AFTER);
            let kept = stripe.clients.len();
            stripe.clients.shrink_to(kept * 2);
        }
    }

    pub fn return_all(&self) -> Vec<Reply<()>> {
        let entries = self.0.each().flat_map(|mut stripe| std::mem::take(&mut stripe.clients));
        let reservations = entries.filter_map(|(_, entry)| Some(entry.held?.lease.reservation));
        reservations
            .map(|reservation| {
                let spent = reservation.cost;
                reservation.settle(spent)
            })
            .collect()
    }
}

/// A counter with leases in front. Whatever it asks of the store, it first gives the client's lease
/// back, so one process by itself is exact.
pub(super) struct LeasedCounter {
    this: Weak<Self>,
    inner: Arc<dyn Counter>,
    leases: Arc<Leases>,
    shape: Arc<Shape>,
    may_lease: bool,
    /// Gives all leases back when the backend's last user is gone.
    _backend: Arc<dyn Any + Send + Sync>,
}

impl LeasedCounter {
    pub fn new(
        inner: Arc<dyn Counter>,
        leases: Arc<Leases>,
        plan: &Plan,
        may_lease: bool,
        backend: Arc<dyn Any + Send + Sync>,
    ) -> Arc<Self> {
        let shape = Arc::new(Shape { rates: plan.rates.clone(), strategy: plan.strategy });
        // Blocks and slots must hold on every instance at once.
        let may_lease = may_lease && plan.block_for.is_none() && plan.concurrency().is_none();
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            inner,
            leases,
            shape,
            may_lease,
            _backend: backend,
        })
    }

    /// Spends from the client's lease, or else gives it back and says how large a one to ask for.
    #[inline]
    fn spend(&self, stripe: &mut Stripe, charge: &Charge) -> Result<Decision, u64> {
        let (now, may_lease) = (Instant::now(), self.may_lease && !charge.is_held);
        let Some(entry) = stripe.clients.get_mut(&charge.key) else {
            let is_busy = may_lease && stripe.saw(&charge.key, now);
            if is_busy {
                stripe.clients.insert(charge.key, Entry { last_used: now, held: None });
            }
            return Err(if is_busy { charge.cost } else { 0 });
        };
        let Some(held) = &mut entry.held else {
            // The request that was asking for one may have been dropped.
            if now >= entry.last_used + IDLE_AFTER {
                stripe.clients.remove(&charge.key);
            }
            return Err(0);
        };
        let (spent, left) =
            (held.lease.reservation.cost, held.lease.amount - held.lease.reservation.cost);
        let is_ours = may_lease && held.shape == self.shape && held.limits == charge.limits;
        if is_ours && charge.cost <= left && now < held.lease.expires {
            held.lease.reservation.cost += charge.cost;
            entry.last_used = now;
            let mut quotas = Quotas::from_slice(&held.quotas);
            for quota in &mut quotas {
                quota.used = quota.used.saturating_sub(left - charge.cost);
                quota.frees_in = quota.frees_in.map(|it| it.saturating_sub(now - held.granted));
            }
            return Ok(Decision::admitted(quotas));
        }
        if !is_ours {
            stripe.clients.remove(&charge.key);
            return Err(0);
        }
        *entry = Entry { last_used: now, held: None };
        Err(if charge.cost > left { 2 * spent } else { spent }.max(charge.cost))
    }

    /// Takes the lease out of the decision that was asked for one.
    fn keep(&self, stripe: &mut Stripe, charge: &Charge, decision: &mut Decision) {
        let Some(lease) = decision.lease.take() else {
            if stripe.clients.get(&charge.key).is_some_and(|entry| entry.held.is_none()) {
                stripe.clients.remove(&charge.key);
            }
            return;
        };
        let (shape, limits, quotas) =
            (Arc::clone(&self.shape), charge.limits.clone(), decision.quotas.clone());
        decision.quotas.iter_mut().for_each(|it| it.used = it.used.saturating_sub(lease.amount));
        // Without its entry, the client has been reset or flushed since it asked.
        if let Some(entry) = stripe.clients.get_mut(&charge.key) {
            let granted = Instant::now();
            let held = Some(Held { lease: *lease, shape, limits, quotas, granted });
            *entry = Entry { last_used: granted, held };
        }
    }
}

impl Counter for LeasedCounter {
    fn decide(&self, charge: &Charge) -> Answer {
        let mut stripe = self.leases.0.lock(&charge.key);
        let charge = match self.spend(&mut stripe, charge) {
            Ok(decision) => return Answer::Ready(decision),
            Err(lease) => Charge { lease, ..charge.clone() },
        };
        let pending = match self.inner.decide(&charge) {
            Answer::Pending(pending) => pending,
            Answer::Ready(mut decision) => {
                if charge.lease > 0 {
                    self.keep(&mut stripe, &charge, &mut decision);
                }
                return Answer::Ready(decision);
            }
        };
        let Some(this) = self.this.upgrade().filter(|_| self.may_lease) else {
            return Answer::Pending(pending);
        };
        Answer::Pending(Box::pin(async move {
            let mut decision = pending.await;
            if charge.lease > 0 {
                this.keep(&mut this.leases.0.lock(&charge.key), &charge, &mut decision);
            }
            // What it lacked may have been leased to a request just ahead of it.
            if decision.refusal().is_none()
                || !this.leases.0.lock(&charge.key).has_lease(&charge.key)
            {
                return decision;
            }
            this.decide(&charge).decision().await
        }))
    }

    fn manage(&self, key: StoredKey, command: Command) -> Reply<Decision> {
        let mut stripe = self.leases.0.lock(&key);
        stripe.clients.remove(&key);
        self.inner.manage(key, command)
    }

    fn breaker_is_open(&self) -> Option<bool> {
        self.inner.breaker_is_open()
    }
}

impl Stripe {
    fn has_lease(&self, key: &StoredKey) -> bool {
        self.clients.get(key).is_some_and(|entry| entry.held.is_some())
    }

    /// Notes the client, and tells whether it was here a moment ago.
    fn saw(&mut self, key: &StoredKey, now: Instant) -> bool {
        let spread = key.spread();
        let before = self.recent[usize::from(spread.to_be_bytes()[1]) % RECENT_PER_STRIPE]
            .replace((spread, now));
        before.is_some_and(|(who, when)| who == spread && now < when + IDLE_AFTER)
    }
}
