use std::{future::ready, sync::Arc, time::Duration};

use super::{State, blocks::Blocks, lane::Lane};
use crate::Strategy;
use crate::backend::{
    Answer, Charge, Counter, Overrides, Quota, Refusal, Reply, Verdict, block::Block,
    stripes::one_in,
};

/// Trypema checks and adds in two steps, between which threads would overshoot. Every change to a
/// key is made under its stripe's lock.
#[derive(Default)]
pub(super) struct Stripe {
    decisions: u32,
    blocks: Blocks,
}

pub(super) struct LocalCounter {
    pub state: Arc<State>,
    pub lanes: Vec<Lane>,
    pub block_for: Option<Duration>,
}

impl LocalCounter {
    #[inline]
    fn spend(
        &self,
        key: &str,
        quotas: &mut [Quota],
        cost: u64,
        wants_usage: bool,
        tidy: bool,
    ) -> Verdict {
        let mut highest = None;
        for (index, lane) in self.lanes.iter().enumerate() {
            match lane.spend(key, &quotas[index], cost) {
                Verdict::Admitted { factor } if factor > highest => highest = factor,
                Verdict::Admitted { .. } => {}
                Verdict::Refused(refusal) => {
                    self.undo(key, &quotas[..index], cost, Duration::ZERO);
                    return Verdict::Refused(Refusal { quota: index, ..refusal });
                }
            }
            // The suppressed limiter drops expired buckets by itself.
            if wants_usage || (tidy && lane.strategy == Strategy::Absolute) {
                quotas[index].used = lane.used_after(key, &quotas[index]);
            }
        }
        Verdict::Admitted { factor: highest }
    }

    fn undo(&self, key: &str, quotas: &[Quota], cost: u64, age: Duration) {
        for (lane, quota) in self.lanes.iter().zip(quotas) {
            lane.give_back(key, quota, cost, age);
        }
    }
}

impl Counter for LocalCounter {
    fn overrides(&self) -> &Overrides {
        &self.state.overrides
    }

    fn decide(&self, charge: &mut Charge) -> Answer {
        let (cost, wants_usage) = (charge.amount(), charge.wants_usage);
        let (key, quotas) = charge.parts();
        let (mut stripe, key) = (self.state.stripes.lock(key), key.as_str());

        // Below its limit, a key's expired buckets are dropped only by a read.
        stripe.decisions = stripe.decisions.wrapping_add(1);
        let tidy = one_in(32, stripe.decisions);
        if tidy {
            stripe.blocks.sweep();
        }

        let block = self.block_for.and_then(|_| stripe.blocks.get(key));
        if let Some(block) = block.filter(|block| block.left().is_some()) {
            return Answer::Now(Verdict::Refused(block.extend(Refusal::default())));
        }
        let verdict = self.spend(key, quotas, cost, wants_usage, tidy);
        if let (Verdict::Refused(refusal), Some(length), None) = (verdict, self.block_for, block) {
            let block = Block::after(&refusal, charge, length);
            stripe.blocks.start(charge.key.as_str(), block);
            return Answer::Now(Verdict::Refused(block.extend(refusal)));
        }
        Answer::Now(verdict)
    }

    fn give_back(&self, charge: &Charge, age: Duration) -> Reply<()> {
        let _stripe = self.state.stripes.lock(&charge.key);
        self.undo(charge.key.as_str(), charge.quotas(), charge.amount(), age);
        Box::pin(ready(Ok(())))
    }

    fn inspect(&self, mut charge: Charge) -> Reply<(Charge, Option<Duration>)> {
        let (key, quotas) = charge.parts();
        let stripe = self.state.stripes.lock(key);
        for (lane, quota) in self.lanes.iter().zip(quotas) {
            quota.used = lane.used(key.as_str());
        }
        let blocked = stripe.blocks.get(key.as_str()).and_then(Block::left);
        Box::pin(ready(Ok((charge, blocked))))
    }

    fn reset(&self, charge: Charge) -> Reply<()> {
        let key = charge.key.as_str();
        let mut stripe = self.state.stripes.lock(&charge.key);
        stripe.blocks.remove(key);
        self.lanes.iter().for_each(|lane| lane.forget(key));
        Box::pin(ready(Ok(())))
    }

    fn set_override(&self, key: &str, window: u64, limit: Option<u64>) -> Reply<()> {
        self.state.overrides.edit(|table| {
            let limits = table.entry(key.to_owned()).or_default();
            match limit {
                Some(limit) => limits.insert(window, limit),
                None => limits.remove(&window),
            };
            if limits.is_empty() {
                table.remove(key);
            }
        });
        Box::pin(ready(Ok(())))
    }
}
