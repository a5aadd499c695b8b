//! Why a client is refused, and until when.

use std::time::Duration;

use maud::{Markup, html};

use super::text::{until, window_name};
use crate::{Client, Exemption, Registry, Usage, WindowUsage};

/// One for each thing that refuses the client's next request. In shadow mode only the bans do.
pub struct Reasons {
    pub bans: Vec<Markup>,
    pub limits: Vec<Markup>,
}

impl Reasons {
    pub fn of(registry: &Registry, namespace: &str, client: &Client, usage: &Usage) -> Self {
        if matches!(client.exemption(), Some(Exemption::Allowed | Exemption::Disabled)) {
            return Self { bans: Vec::new(), limits: Vec::new() };
        }
        let bans = registry.bans_on(&client.key()).unwrap_or_default().into_iter().take(10).map(|ban| {
            html! { "The range " a href={ "?find=" (ban.range) "#bans" } { (ban.range) } " is banned " (until(ban.ends_in)) "." }
        });
        let block = usage.blocked_for.map(|left| format!("It is blocked {}.", until(left)));
        let slots = registry
            .policies()
            .into_iter()
            .filter(|it| it.namespace == namespace)
            .flat_map(|it| it.limits);
        let slots = slots.filter(|it| it.window.is_zero()).filter_map(|it| it.limit).min();
        let no_slot = slots
            .filter(|&slots| usage.running >= Some(slots))
            .map(|slots| format!("It may run {slots} at once, and does, until one of them ends."));
        let limits: Vec<_> = if usage.windows.iter().any(|it| it.overridden && it.limit == Some(0))
        {
            vec!["Its own limit is 0, until that is removed.".into()]
        } else {
            usage.windows.iter().filter(|it| it.remaining == Some(0)).map(full).collect()
        };
        Self {
            bans: bans.collect(),
            limits: block
                .into_iter()
                .chain(limits)
                .chain(no_slot)
                .map(|it| html! { (it) })
                .collect(),
        }
    }

    pub fn refuse(&self, client: &Client) -> bool {
        !self.bans.is_empty() || (!self.limits.is_empty() && client.exemption().is_none())
    }
}

fn full(window: &WindowUsage) -> String {
    let (name, limit) = (window_name(window), window.limit.unwrap_or(0));
    let whose = if window.overridden { "its own" } else { "the" };
    let frees_in = window.frees_in.unwrap_or_default();
    let excess = window.used.saturating_sub(limit);
    let when = match window.refill {
        _ if limit == 0 => return format!("{name}: it has no credit, until some is granted."),
        Some(refill) => {
            let tokens = u32::try_from(excess).unwrap_or(u32::MAX);
            let each = window.window.as_nanos() / u128::from(refill.max(1));
            let each = Duration::from_nanos(each.try_into().unwrap_or(u64::MAX));
            until(frees_in.saturating_add(each.saturating_mul(tokens)))
        }
        None if excess > 0 && !window.calendar => format!("at least {}", until(frees_in)),
        None => until(frees_in),
    };
    format!("{name}: it has reached {whose} limit, {when}.")
}
