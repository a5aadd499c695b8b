//! The spends that are followed until they are settled: holds, which lapse unless they are renewed, and
//! calls that timed out, which the store may have charged all the same.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures_util::{FutureExt, future::BoxFuture};

use super::{
    job::Receipt,
    order::{Order, Reply},
};
use crate::{
    clock::Nanos,
    record::{Action, Entry, HOLD_LIFETIME, Settle, Ticket},
};

/// A hold outlives a renewal that fails.
const RENEW_AFTER: Duration = Duration::from_nanos(HOLD_LIFETIME / 3);

#[derive(Default)]
pub(super) struct Followed {
    next_id: u64,
    spends: HashMap<u64, Spend>,
}

struct Spend {
    order: Order,
    charge: Answer,
    renew_at: Instant,
}

/// What the store has charged for a spend. It is `None` in the end if that cannot be known.
pub(super) enum Answer {
    Known(Option<Charged>),
    Awaited(BoxFuture<'static, Option<Charged>>),
}

#[derive(Clone, Default)]
pub(super) struct Charged {
    /// `None` if nothing was charged.
    time: Option<Nanos>,
    /// When its hold was made or last renewed.
    held_at: Nanos,
    lease: u64,
    drawn: Vec<Entry>,
}

impl Followed {
    pub fn follow(&mut self, order: Order, charge: Answer) -> Ticket {
        self.next_id += 1;
        let renew_at = Instant::now() + RENEW_AFTER;
        self.spends.insert(self.next_id, Spend { order, charge, renew_at });
        Ticket::Followed(self.next_id)
    }

    /// The spend, and what it was charged.
    pub fn end(&mut self, id: u64) -> Option<(Order, Answer)> {
        let mut spend = self.spends.remove(&id)?;
        spend.charge.update();
        Some((spend.order, spend.charge))
    }

    /// The ids of the holds that are to be renewed now.
    pub fn due(&mut self) -> Vec<u64> {
        self.spends.shrink_to(4 * self.spends.len());
        let now = Instant::now();
        let due = self.spends.iter().filter(|(_, it)| it.order.is_held() && it.renew_at <= now);
        due.map(|(&id, _)| id).collect()
    }

    /// Sends a hold's renewal, unless an earlier call for it is still on its way.
    pub fn renew(&mut self, id: u64, queue: impl FnOnce(Order) -> Option<Receipt>) {
        let Some(spend) = self.spends.get_mut(&id) else { return };
        spend.charge.update();
        let Answer::Known(Some(charge @ Charged { time: Some(_), .. })) = &spend.charge else {
            return;
        };
        let charge = charge.clone();
        let renewal = Action::Renew(charge.settle(&spend.order, spend.order.cost()));
        let Some(receipt) = queue(spend.order.followed_by(renewal)) else { return };
        spend.renew_at = Instant::now() + RENEW_AFTER;
        spend.charge = Answer::Awaited(Box::pin(async move {
            let replies = receipt.replies().await.unwrap_or_default();
            let saved = replies.first().filter(|reply| reply.write_error.is_none());
            Some(Charged { held_at: saved.map_or(charge.held_at, |reply| reply.time), ..charge })
        }));
    }
}

impl Answer {
    fn update(&mut self) {
        if let Self::Awaited(answer) = self
            && let Some(charge) = tokio::task::unconstrained(answer).now_or_never()
        {
            *self = Self::Known(charge);
        }
    }
}

impl Charged {
    /// Without a reply, the spend was never sent.
    pub fn of(reply: Option<&Reply>) -> Self {
        let charged =
            reply.filter(|reply| reply.outcome.is_admitted() && reply.write_error.is_none());
        charged.map_or_else(Self::default, |reply| Self {
            time: Some(reply.time),
            held_at: reply.time,
            lease: reply.lease.map_or(0, |lease| lease.amount),
            drawn: reply.outcome.drawn().to_vec(),
        })
    }

    pub fn exists(&self) -> bool {
        self.time.is_some()
    }

    /// `order` as what makes the charge for `spend` come to `cost`. `None` if it does already.
    pub fn settlement(self, spend: &Order, cost: u64, order: Order) -> Option<Order> {
        let settle = self.settle(spend, cost);
        let action = Action::Settle(settle);
        (settle.charged > 0 || settle.cost > 0).then_some(Order {
            action,
            drawn: self.drawn,
            lease: 0,
            ..order
        })
    }

    fn settle(&self, spend: &Order, cost: u64) -> Settle {
        let Some(time) = self.time else {
            return Settle { ticket: Ticket::Uncharged, charged: 0, held_at: None, cost };
        };
        let ticket = Ticket::Charged(time);
        if spend.is_held() {
            return Settle { ticket, charged: spend.cost(), held_at: Some(self.held_at), cost };
        }
        let charged = self.lease + spend.cost().saturating_sub(cost);
        Settle { ticket, charged, held_at: None, cost: 0 }
    }
}
