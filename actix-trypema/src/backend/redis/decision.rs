//! One request's decision in Redis. It runs on the background thread.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::{try_join, try_join_all};
use trypema::{TrypemaError, redis::RedisKey};

use super::{
    blocks,
    ledger::Ledger,
    refusals::Remembered,
    remote::Remote,
    shares::Shares,
    turn::Turn,
    window::{self, Finding},
};
use crate::{
    BackendFailure, Strategy,
    backend::{Charge, Plan, Refusal, Verdict, block::Block},
};

const REMEMBER_FOR: Duration = Duration::from_secs(1);
/// Another instance may give a reservation back at any moment, and we would not hear of it.
const REMEMBER_RESERVED_FOR: Duration = Duration::from_millis(100);

pub(super) struct Decider {
    pub id: u64,
    pub plan: Plan,
    pub remote: Arc<Remote>,
    pub ledgers: Vec<Arc<Ledger>>,
    pub shares: Option<Arc<Shares>>,
}

impl Decider {
    /// The verdict, if it can be given without Redis.
    pub fn in_process(&self, charge: &mut Charge) -> Option<Verdict> {
        if let Some(shares) = &self.shares
            && shares.spend(&self.ledgers, charge, self.plan.timeout)
        {
            return Some(Verdict::Admitted { factor: None });
        }
        self.remote.refusals.recall(self.id, charge).map(Verdict::Refused)
    }

    pub async fn decide(
        &self,
        mut charge: Charge,
        deadline: Instant,
    ) -> Result<(Charge, Verdict), BackendFailure> {
        let overrides = &self.remote.overrides;
        if !overrides.is_loaded() {
            Box::pin(overrides.refresh()).await?;
            overrides.copy.apply(&mut charge);
        }
        let verdict = match &self.shares {
            // While a client is being shed, each of its requests needs Redis; taking turns would
            // only queue them.
            Some(shares)
                if self.plan.strategy == Strategy::Absolute
                    || !shares.is_used_up(&self.ledgers, &charge) =>
            {
                Box::pin(self.in_turn(shares, &mut charge, deadline)).await?
            }
            _ => self.in_redis(&mut charge).await?,
        };
        Ok((charge, verdict))
    }

    async fn in_turn(
        &self,
        shares: &Shares,
        charge: &mut Charge,
        deadline: Instant,
    ) -> Result<Verdict, BackendFailure> {
        let turn = Turn::take(shares, charge.key).await;
        if Instant::now() >= deadline {
            return Err(BackendFailure::Timeout(self.plan.timeout));
        }
        // The turn before this one may have brought a share or a refusal.
        if let Some(verdict) = self.in_process(charge) {
            return Ok(verdict);
        }
        turn.hold();
        turn.send().await?;
        turn.doubt();
        let asked = Instant::now();
        charge.wants_usage = true;
        let verdict = self.in_redis(charge).await?;
        if let Verdict::Admitted { .. } = verdict {
            turn.learn(&self.ledgers, charge, asked);
        }
        Ok(verdict)
    }

    async fn in_redis(&self, charge: &mut Charge) -> Result<Verdict, TrypemaError> {
        let asked = Instant::now();
        let (finding, blocked) = match self.plan.block_for {
            Some(length) => Box::pin(self.spend_unless_blocked(charge, length)).await?,
            None => (self.spend(charge).await?, false),
        };
        if let (Verdict::Refused(refusal), Some((room, sure_for))) =
            (finding.verdict, finding.certain)
        {
            let may_change = self.plan.gives_back && !blocked;
            let longest = if may_change { REMEMBER_RESERVED_FOR } else { REMEMBER_FOR };
            let remembered = Remembered {
                counter: self.id,
                refusal,
                cost: charge.amount(),
                limit: (!blocked).then_some(charge.quotas()[refusal.quota].limit),
                room,
                answered: Instant::now(),
                expires: asked + sure_for.min(longest),
            };
            self.remote.refusals.remember(&charge.key, remembered);
        }
        Ok(finding.verdict)
    }

    /// Looks for a block in the same round trip as the charge, and so has to undo the charge in the
    /// rare case that it finds one. Also tells whether the client is now blocked.
    async fn spend_unless_blocked(
        &self,
        charge: &mut Charge,
        length: Duration,
    ) -> Result<(Finding, bool), TrypemaError> {
        let (link, key) = (&self.remote.link, charge.key);
        let (block, finding) =
            try_join(blocks::get(link, key.as_str()), self.spend(charge)).await?;
        let (block, refusal) = match (block, finding.verdict) {
            (None, Verdict::Refused(refusal)) => {
                let block = Block::after(&refusal, charge, length);
                (blocks::start(link, key.as_str(), block).await?, refusal)
            }
            (Some(block), Verdict::Refused(refusal)) => (block, refusal),
            (Some(block), Verdict::Admitted { .. }) if block.left().is_some() => {
                give_back(&self.ledgers, charge, Duration::ZERO).await?;
                (block, Refusal::default())
            }
            (_, Verdict::Admitted { .. }) => return Ok((finding, false)),
        };
        let Some(left) = block.left() else { return Ok((finding, false)) };
        let verdict = Verdict::Refused(block.extend(refusal));
        Ok((Finding { verdict, certain: Some((0, left)) }, true))
    }

    async fn spend(&self, charge: &mut Charge) -> Result<Finding, TrypemaError> {
        let client = RedisKey::try_from(charge.key.as_str())?;
        let (cost, wants_usage) = (charge.amount(), charge.wants_usage);
        let mut highest = None;
        for (index, ledger) in self.ledgers.iter().enumerate() {
            let quota = &mut charge.quotas_mut()[index];
            let mut finding = window::spend(ledger, &client, quota, cost, wants_usage).await?;
            match &mut finding.verdict {
                Verdict::Admitted { factor } if *factor > highest => highest = *factor,
                Verdict::Admitted { .. } => {}
                Verdict::Refused(refusal) => {
                    refusal.quota = index;
                    if self.plan.strategy == Strategy::Absolute {
                        give_back(&self.ledgers[..index], charge, Duration::ZERO).await?;
                    }
                    return Ok(finding);
                }
            }
        }
        Ok(Finding { verdict: Verdict::Admitted { factor: highest }, certain: None })
    }
}

pub(super) async fn give_back(
    ledgers: &[Arc<Ledger>],
    charge: &Charge,
    age: Duration,
) -> Result<(), TrypemaError> {
    let (key, refund) = (charge.key.as_str(), -i128::from(charge.amount()));
    try_join_all(ledgers.iter().map(|ledger| ledger.adjust(key, refund, age))).await.map(drop)
}
