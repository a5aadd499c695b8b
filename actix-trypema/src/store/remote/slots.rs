//! The slots that this instance's running requests hold.
//!
//! The store has one count for each client and instance. It expires unless it is renewed, so the slots of
//! a killed instance come free. Each renewal also mends what a lost call has left wrong.

use std::{
    collections::{VecDeque, hash_map::Entry},
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::order::{ClientId, Order};
use crate::record::{Action, Outcome, Quota, Refusal, Terms};

/// A quarter of a count's lifetime, so that one outlives a few renewals that fail.
const RENEW_AFTER: Duration = Duration::from_secs(5);

/// The counts that it returns must be queued before its lock is released, or they could overtake each other.
#[derive(Default)]
pub(super) struct Slots {
    clients: HashMap<ClientId, ClientSlots>,
    /// When each of those clients is next renewed, the earliest first.
    renewals: VecDeque<(Instant, ClientId)>,
}

struct ClientSlots {
    terms: Terms,
    running: u64,
    /// Requests that have asked the store for a slot, and have no answer yet.
    asking: u64,
    /// Requests whose slots the store no longer has, while their responses are on their way out.
    withdrawn: u64,
    /// Whether the store may have a count. If not, the first renewal stores it.
    is_stored: bool,
}

impl Slots {
    /// Notes that the order is about to ask for a slot.
    pub fn ask(&mut self, order: &Order) {
        let count = self.clients.entry(order.client()).or_insert_with(|| {
            self.renewals.push_back((Instant::now() + RENEW_AFTER, order.client()));
            ClientSlots {
                terms: order.terms,
                running: 0,
                asking: 0,
                withdrawn: 0,
                is_stored: false,
            }
        });
        count.asking += 1;
    }

    pub fn withdrawn(&self, client: ClientId) -> u64 {
        self.clients.get(&client).map_or(0, |count| count.withdrawn)
    }

    /// Notes how that ended. A request whose backend failed runs until its slot is freed.
    ///
    /// A slot that was withdrawn while the order was queued counted neither in the store nor in the
    /// order. If that let it pass, it is refused here, and its caller gives back what it was charged.
    pub fn answer(&mut self, order: &Order, outcome: &mut Outcome, was_sent: bool) {
        let Some(count) = self.clients.get_mut(&order.client()) else { return };
        count.asking = count.asking.saturating_sub(1);
        count.running += u64::from(outcome.ticket.is_some());
        count.is_stored |= was_sent;
        let is_over = |slots: &_| count.running + count.withdrawn > Quota::capacity(slots);
        if count.withdrawn > 0
            && outcome.is_admitted()
            && outcome.quotas().last().is_some_and(is_over)
        {
            outcome.refuse(Refusal::provisional(order.rules.len() - 1));
        }
    }

    /// Carries out one of the three actions that free a slot. Returns what the store must be told.
    pub fn free(&mut self, client: ClientId, action: Action) -> Option<Order> {
        let count = self.clients.get_mut(&client)?;
        if action == Action::EndSlot {
            count.withdrawn = count.withdrawn.saturating_sub(1);
            return None;
        }
        count.withdrawn += u64::from(action == Action::WithdrawSlot);
        count.running = count.running.saturating_sub(1);
        count.is_stored.then(|| count.order(client, 1))
    }

    /// The next renewal that is due. Clients that have nothing running are forgotten on the way.
    pub fn next_renewal(&mut self) -> Option<Order> {
        let now = Instant::now();
        while let Some(&(_, client)) = self.renewals.front().filter(|(due, _)| *due <= now) {
            self.renewals.pop_front();
            let Entry::Occupied(mut entry) = self.clients.entry(client) else { continue };
            let count = entry.get_mut();
            if count.running + count.asking + count.withdrawn == 0 {
                entry.remove();
                continue;
            }
            count.is_stored = true;
            self.renewals.push_back((now + RENEW_AFTER, client));
            return Some(count.order(client, 0));
        }
        self.clients.shrink_to(4 * self.clients.len());
        self.renewals.shrink_to(4 * self.renewals.len());
        None
    }
}

impl ClientSlots {
    fn order(&self, (_, key): ClientId, freed: u64) -> Order {
        let (least, most) = (self.running, self.running + self.asking);
        Order::on_slots(self.terms, key, Action::CountSlots { freed, least, most })
    }
}
