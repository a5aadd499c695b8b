//! The record of what a store may lack, so that a bill can be put right.

use super::order::Order;
use crate::record::Action;

/// Each is logged, however many there are. Does nothing for an order that nobody is billed or refused by.
pub fn report(order: &Order, cause: &str) {
    let (kind, charged, cost) = match order.action {
        Action::Settle(settle) => ("settlement", settle.charged, settle.cost),
        Action::Spend(spend) if order.is_billed() => ("spend", 0, spend.cost + order.lease),
        Action::Grant(grant) => ("grant", 0, grant.amount),
        Action::CountSlots { freed: 1.., .. } => ("slot", 1, 0),
        _ => return,
    };
    let namespace = order.terms.namespace;
    #[cfg(feature = "metrics")]
    metrics::counter!(
        "ratelimit_lost_updates_total",
        "namespace" => namespace.name().clone(),
        "strategy" => order.terms.strategy.as_str(),
    )
    .increment(1);
    tracing::warn!(
        namespace = &**namespace.name(),
        key = namespace.key_text(&order.key).as_str(),
        kind,
        charged,
        cost,
        "an update of the client's count may be lost, as {cause}"
    );
}
