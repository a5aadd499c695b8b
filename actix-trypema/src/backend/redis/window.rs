//! One window's verdict in Redis.

use std::time::Duration;

use trypema::{RateLimitDecision, TrypemaError, redis::RedisKey};

use super::ledger::{Ledger, Standing};
use crate::backend::{Quota, Refusal, Verdict};

/// A verdict and, for a refusal, how sure it is to be repeated.
pub(super) struct Finding {
    pub verdict: Verdict,
    /// Any cost above the first is refused for at least as long as the second.
    pub certain: Option<(u64, Duration)>,
}

pub(super) async fn spend(
    ledger: &Ledger,
    client: &RedisKey,
    quota: &mut Quota,
    cost: u64,
    wants_usage: bool,
) -> Result<Finding, TrypemaError> {
    let target = quota.capacity().saturating_sub(cost);
    let mut may_retry = true;
    loop {
        let uncertain = |verdict| Ok(Finding { verdict, certain: None });
        let factor = match ledger.spend(client, quota, cost, wants_usage).await? {
            RateLimitDecision::Allowed => return uncertain(Verdict::Admitted { factor: None }),
            RateLimitDecision::Rejected { .. } => None,
            RateLimitDecision::Suppressed { suppression_factor, is_allowed, .. } => {
                let factor = Some(suppression_factor);
                if is_allowed {
                    return uncertain(Verdict::Admitted { factor });
                } else if suppression_factor < 1.0 {
                    return uncertain(Verdict::Refused(Refusal { factor, ..Refusal::default() }));
                }
                factor
            }
        };

        // Trypema's wait covers only its oldest bucket, and its totals may be wrong after an
        // eviction. No wait means that the recount made room, or that a millisecond will.
        let standing = Box::pin(ledger.audit(client.as_str(), target)).await?;
        if !(standing.wait.is_zero() && std::mem::take(&mut may_retry)) {
            return Ok(refuse(ledger, quota, &standing, factor));
        }
        if standing.used > target {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "Trypema cuts the hard limit down in the same way"
)]
fn refuse(ledger: &Ledger, quota: &Quota, standing: &Standing, factor: Option<f64>) -> Finding {
    let mut refusal = Refusal { factor, ..Refusal::default() };
    if factor.is_none() {
        refusal.wait = Some(standing.wait);
        refusal.remaining_after_waiting = quota.limit.checked_sub(standing.used_after_waiting);
    }
    // Suppression admits past the limit only while the offered load is below the hard limit.
    let hard_limit = ledger.stored_limit(quota) as u64;
    let ceiling = if standing.offered < hard_limit { hard_limit } else { quota.capacity() };
    let room = ceiling.saturating_sub(standing.used);
    Finding { verdict: Verdict::Refused(refusal), certain: Some((room, standing.steady_for)) }
}
