//! The first view: backends, the most refused clients, limits and bans.

use std::collections::BTreeMap;

use maud::{Markup, html};

use super::{
    actions::client_query,
    form::{Field, Form, post, sentence},
    layout::{number, time_left},
};
use crate::{HealthError, LimitSource, LimitedClient, PolicyInfo, Registry};

/// More are found by searching.
const BANS_SHOWN: usize = 50;
const CLIENTS_SHOWN_AT_FIRST: usize = 10;

pub async fn render(registry: &Registry, form: &Form) -> Markup {
    let health = registry.health().await.err();
    let is_default_down =
        health.iter().flat_map(|it| &it.failures).any(|(name, _)| name == "default");
    // Asking a backend that is down would only hold the page up.
    let limited = if is_default_down {
        Err("the default backend is down".to_owned())
    } else {
        registry.limited().await.map_err(|error| error.to_string())
    };
    let mut evictions = Vec::new();
    if health.is_none() {
        // This also brings the published limits up to date.
        let _ = registry.bans().await;
        evictions = registry.evictions().await.unwrap_or_default();
    }
    let policies = registry.policies();
    let mut namespaces = BTreeMap::new();
    for policy in policies.iter() {
        namespaces.entry(policy.namespace).or_insert(policy);
    }
    let names: Vec<_> = namespaces.keys().map(ToString::to_string).collect();
    html! {
        header { h1 { "Rate limits" } a href="?" { "Refresh" } }
        (backends(registry, health.as_ref(), &evictions))
        (clients(limited.as_deref(), &names, form))
        (limits(registry, &namespaces, &names, form))
        (bans(registry, form))
    }
}

fn backends(
    registry: &Registry,
    health: Option<&HealthError>,
    evictions: &[(String, u64)],
) -> Markup {
    let failures = health.map_or(&[][..], |health| &health.failures);
    html! {
        section #backends aria-labelledby="backends-title" {
            h2 #backends-title { "Backends" }
            ul.plain {
                @for name in registry.backend_names() {
                    li {
                        code { (name) } " "
                        @match failures.iter().find(|(failed, _)| failed == name) {
                            Some((_, failure)) => { span.badge.bad { "Down" } " " (sentence(failure)) },
                            None => span.badge.good { "Healthy" },
                        }
                    }
                }
            }
            @for (name, keys) in evictions {
                p.notice.bad {
                    "The Redis of " code { (name) } " is full, and has evicted " (number(*keys))
                    " keys since this instance started. Their clients have lost their counts and blocks."
                }
            }
            @if !failures.is_empty() {
                p.hint {
                    "Its requests follow their failure policies. The limits and bans below are the last \
                     that this instance saw, and stay in force."
                }
            }
        }
    }
}

fn clients(limited: Result<&[LimitedClient], &String>, names: &[String], form: &Form) -> Markup {
    let field = |name, label| Field { action: "look-up", name, label };
    let shown = if form.get("clients") == "all" { usize::MAX } else { CLIENTS_SHOWN_AT_FIRST };
    html! {
        section #clients aria-labelledby="clients-title" {
            h2 #clients-title { "Most refused clients" }
            @match limited {
                Err(cause) => p.empty { "They cannot be listed, as " (cause) "." },
                Ok([]) => p.empty { "Clients that were refused in the last ten minutes appear here, from all instances." },
                Ok(all @ [first, ..]) => {
                    table {
                        thead { tr { th { "Client" } th { "Namespace" } th { "Refusals in ten minutes" } } }
                        tbody {
                            @for client in all.iter().take(shown) {
                                tr {
                                    td.main {
                                        a href={ "?" (client_query(&client.namespace, &client.client())) } {
                                            code { bdi { (client.key) } }
                                        }
                                    }
                                    td { (client.namespace) }
                                    td.count {
                                        meter aria-hidden="true" max=(first.refusals) value=(client.refusals) {}
                                        span { (number(client.refusals)) }
                                    }
                                }
                            }
                        }
                    }
                    @if all.len() > shown { p { a href="?clients=all" { "Show all " (all.len()) } } }
                },
            }
            (post("look-up", &[], &html! {
                (form.select(field("namespace", "Namespace"), names))
                (form.input(field("key", "Address or key"), "", "203.0.113.7"))
                button { "Look up" }
            }))
        }
    }
}

fn limits(
    registry: &Registry,
    namespaces: &BTreeMap<&str, &PolicyInfo>,
    names: &[String],
    form: &Form,
) -> Markup {
    let field = |name, label| Field { action: "publish", name, label };
    let withdraw = |namespace: &str| {
        let label = format!("Withdraw the limit of {namespace}");
        post(
            "withdraw",
            &[("namespace", namespace)],
            &html! { button.quiet aria-label=(label) { "Withdraw" } },
        )
    };
    html! {
        section #limits aria-labelledby="limits-title" {
            h2 #limits-title { "Limits" }
            @if namespaces.is_empty() {
                p.empty { "The namespaces of attributes and configured limits appear here." }
            } @else {
                table {
                    thead { tr { th { "Namespace" } th { "Limit in force" } th { "From" } td {} } }
                    tbody {
                        @for policy in namespaces.values() {
                            tr {
                                td.main { strong { (policy.namespace) } }
                                td { code { (limit_text(policy)) } }
                                td { (source(policy)) }
                                td.action { @if policy.source == LimitSource::Published { (withdraw(policy.namespace)) } }
                            }
                        }
                    }
                }
            }
            @for published in registry.published_limits() {
                @if let Some(fault) = published.fault {
                    div.notice.bad {
                        p {
                            code { (published.limit) } " is published for " strong { (published.namespace) }
                            ", but this instance cannot enforce it: " (fault) "."
                        }
                        (withdraw(&published.namespace))
                    }
                }
            }
            (post("publish", &[], &html! {
                (form.select(field("namespace", "Namespace"), names))
                (form.input(field("limit", "Limit for every instance"), "", "100/minute, 5000/day"))
                button { "Publish" }
            }))
        }
    }
}

fn limit_text(policy: &PolicyInfo) -> String {
    let plan = policy.has_plan.then(|| "each request's own".to_owned());
    let parts: Vec<_> =
        plan.into_iter().chain(policy.limits.iter().map(ToString::to_string)).collect();
    if parts.is_empty() { "unlimited".into() } else { parts.join(", ") }
}

fn source(policy: &PolicyInfo) -> Markup {
    let place = format!("{}:{}", policy.location.file, policy.location.line);
    html! {
        @match policy.source {
            LimitSource::Published => span.badge.accent { "Published" },
            LimitSource::Configured => span.hint { "Configured" },
            LimitSource::Written => span.hint { "Written in " (place) },
        }
    }
}

fn bans(registry: &Registry, form: &Form) -> Markup {
    let field = |name, label| Field { action: "ban", name, label };
    let (all, wanted) = (registry.known_bans(), form.get("find").trim());
    let mut found: Vec<_> = all.iter().filter(|ban| ban.range.contains(wanted)).collect();
    // A ban that was just made is in sight, however many there are.
    found.sort_by_key(|ban| ban.range != form.get("subject"));
    html! {
        section #bans aria-labelledby="bans-title" {
            h2 #bans-title { "Bans" }
            @if all.len() > BANS_SHOWN || !wanted.is_empty() {
                form role="search" {
                    div.field {
                        label for="find" { "Search " (number(all.len() as u64)) " bans" }
                        input #find type="search" name="find" value=(wanted) placeholder="198.51." autofocus[!wanted.is_empty()];
                    }
                    button.quiet { "Search" }
                }
            }
            @if all.is_empty() {
                p.empty { "Banned addresses and ranges appear here. Every limiter answers them with 403." }
            } @else if found.is_empty() {
                p.empty { "No ban has that text in its range." }
            } @else {
                table {
                    thead { tr { th { "Range" } th { "Time left" } td {} } }
                    tbody {
                        @for ban in found.iter().take(BANS_SHOWN) {
                            tr {
                                td.main { code { (ban.range) } }
                                td { (time_left(ban.ends_in)) }
                                td.action {
                                    (post("unban", &[("range", &ban.range)], &html! {
                                        button.quiet aria-label={ "Unban " (ban.range) } { "Unban" }
                                    }))
                                }
                            }
                        }
                    }
                }
                @if found.len() > BANS_SHOWN {
                    p.hint { "These are the first " (BANS_SHOWN) " of " (number(found.len() as u64)) "." }
                }
            }
            (post("ban", &[], &html! {
                (form.input(field("range", "Address or range"), "", "198.51.100.0/24"))
                (form.input(field("length", "For how long"), "1h", "15m, 2h or 7d"))
                button.danger { "Ban" }
            }))
        }
    }
}
