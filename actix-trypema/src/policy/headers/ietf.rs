//! The lists in `ratelimit-policy` and `ratelimit`.

use std::{fmt::Write as _, time::Duration};

use crate::{
    clock::whole_seconds,
    policy::responder::{policy_name, rule_to_name},
    record::Quota,
};

pub(super) fn policies(name: &str, quotas: &[Quota]) -> String {
    list(name, quotas, |quota| {
        let size = quota.capacity();
        if !quota.rule.kind.is_window() {
            return Some(format!("q={size};qu=\"concurrent-requests\""));
        }
        // A bucket's window is the time in which it fills, so that the two numbers give its rate.
        let filling = quota.interval().map(|it| Duration::from_nanos(it.saturating_mul(size)));
        Some(format!("q={size};w={}", whole_seconds(filling.unwrap_or(quota.rule.kind.length()))))
    })
}

/// What remains of each policy, and how long until it has more.
pub(super) fn states(name: &str, quotas: &[Quota]) -> String {
    list(name, quotas, |quota| {
        let more_in = quota.frees_in().unwrap_or(quota.rule.kind.length());
        let time = quota.rule.kind.is_window().then(|| format!(";t={}", whole_seconds(more_in)));
        Some(format!("r={}{}", quota.remaining(), time.unwrap_or_default()))
    })
}

/// A Structured Field list.
pub(super) fn list(
    name: &str,
    quotas: &[Quota],
    parameters: impl Fn(&Quota) -> Option<String>,
) -> String {
    let mut items = String::new();
    for quota in quotas.iter().filter(|quota| quota.limit().is_some()) {
        let Some(parameters) = parameters(quota) else { continue };
        let comma = if items.is_empty() { "" } else { ", " };
        let name = policy_name(name, rule_to_name(quotas, quota));
        let _ = write!(items, "{comma}\"{name}\";{parameters}");
    }
    items
}
