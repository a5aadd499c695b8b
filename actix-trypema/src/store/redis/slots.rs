//! The slots that this instance's running requests hold.
//!
//! Redis has one count for each client and instance. It expires unless it is renewed, so the slots of
//! a killed instance come free. Each renewal also mends what a lost call has left wrong.

use std::{
    collections::{VecDeque, hash_map::Entry},
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::script::Errand;
use crate::{
    key::{Namespace, StoredKey},
    store::{
        decision::Refusal,
        operation::{Action, Operation, Terms},
    },
};

/// A quarter of a count's lifetime, so that one outlives a few renewals that fail.
pub(super) const RENEW_AFTER: Duration = Duration::from_secs(5);

type Client = (Namespace, StoredKey);

/// Its errands must be queued before its lock is released, or they could overtake each other.
#[derive(Default)]
pub(super) struct Slots {
    clients: HashMap<Client, Count>,
    /// When each of those clients is next renewed, the earliest first.
    renewals: VecDeque<(Instant, Client)>,
}

struct Count {
    terms: Terms,
    running: u64,
    /// Requests that have asked Redis for a slot, and have no answer yet.
    asking: u64,
    /// Requests whose slots Redis no longer has, while their responses are on their way out.
    withdrawn: u64,
    /// Whether Redis may have a count. If not, the first renewal stores it.
    is_stored: bool,
}

impl Slots {
    /// Notes that the operation is about to ask for a slot.
    pub fn ask(&mut self, operation: &Operation) {
        let client = (operation.terms.namespace, operation.key);
        let count = self.clients.entry(client).or_insert_with(|| {
            self.renewals.push_back((Instant::now() + RENEW_AFTER, client));
            Count { terms: operation.terms, running: 0, asking: 0, withdrawn: 0, is_stored: false }
        });
        count.asking += 1;
    }

    pub fn withdrawn(&self, operation: &Operation) -> u64 {
        self.clients.get(&(operation.terms.namespace, operation.key)).map_or(0, |it| it.withdrawn)
    }

    /// Notes how that ended. A request whose backend failed runs until its slot is freed.
    ///
    /// A slot that was withdrawn while the operation was queued counted neither in Redis nor in the
    /// operation. If that let it pass, it is refused here, and its caller gives back what it was charged.
    pub fn answer(&mut self, operation: &mut Operation, was_sent: bool) {
        let client = (operation.terms.namespace, operation.key);
        let (Some(count), decision) = (self.clients.get_mut(&client), &mut operation.decision)
        else {
            return;
        };
        count.asking = count.asking.saturating_sub(1);
        count.running += u64::from(decision.ticket.is_some());
        count.is_stored |= was_sent;
        let quota = decision.quotas.len() - 1;
        let is_over = count.running + count.withdrawn > decision.quotas[quota].capacity();
        if is_over && count.withdrawn > 0 && decision.is_admitted() {
            decision.refuse(Refusal::provisional(quota));
        }
    }

    /// Returns what Redis must be told, if anything.
    pub fn free(&mut self, operation: &Operation) -> Option<Errand> {
        let count = self.clients.get_mut(&(operation.terms.namespace, operation.key))?;
        if matches!(operation.action, Action::EndSlot) {
            count.withdrawn = count.withdrawn.saturating_sub(1);
            return None;
        }
        count.withdrawn += u64::from(matches!(operation.action, Action::WithdrawSlot));
        count.running = count.running.saturating_sub(1);
        count.is_stored.then(|| count.errand(1))
    }

    /// The next renewal that is due. Clients that have nothing running are forgotten on the way.
    pub fn next_renewal(&mut self) -> Option<(Operation, Errand)> {
        let now = Instant::now();
        while let Some((_, client)) = self.renewals.pop_front_if(|(due, _)| *due <= now) {
            let Entry::Occupied(mut entry) = self.clients.entry(client) else { continue };
            let count = entry.get_mut();
            if count.running + count.asking + count.withdrawn == 0 {
                entry.remove();
                continue;
            }
            count.is_stored = true;
            self.renewals.push_back((now + RENEW_AFTER, client));
            return Some((Operation::on_slots(count.terms, client.1), count.errand(0)));
        }
        self.clients.shrink_to(4 * self.clients.len());
        self.renewals.shrink_to(4 * self.renewals.len());
        None
    }
}

impl Count {
    fn errand(&self, freed: u64) -> Errand {
        Errand::CountSlots { freed, least: self.running, most: self.running + self.asking }
    }
}
