//! The first view: backends, the most refused clients, limits and bans.

use std::collections::BTreeMap;

use maud::{Markup, html};

use super::{
    bans,
    done::Done,
    form::{Field, Form, post, sentence},
    layout::notice,
    namespace::{limit_text, source, withdraw},
    refusals::{chart, table},
    text::number,
};
use crate::{HealthError, LimitSource, LimitedClient, PolicyInfo, Refusals, Registry};

const CLIENTS_SHOWN_AT_FIRST: usize = 10;

pub async fn render(registry: &Registry, form: &Form) -> Markup {
    let health = registry.health().await.err();
    let is_default_down =
        health.iter().flat_map(|it| &it.failures).any(|(name, _)| name == "default");
    // Asking a backend that is down would only hold the page up.
    let refusals = if is_default_down {
        Err("the default backend is down".to_owned())
    } else {
        registry.refusals().await.map_err(|error| error.to_string())
    };
    let mut evictions = Vec::new();
    if !is_default_down {
        // This also brings the published limits up to date.
        let _ = registry.bans().await;
    }
    if health.is_none() {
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
        (report(&namespaces, &form.done).or_else(|| bans::report(registry, form)).unwrap_or_default())
        (backends(registry, health.as_ref(), &evictions))
        (clients(refusals.as_ref(), &names, form))
        (limits(registry, &namespaces, refusals.as_ref().ok()))
        (bans::section(registry, form))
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

fn clients(refusals: Result<&Refusals, &String>, names: &[String], form: &Form) -> Markup {
    let field = |name, label| Field { action: "look-up", name, label };
    let shown = if form.get("clients") == "all" { usize::MAX } else { CLIENTS_SHOWN_AT_FIRST };
    let list = |clients: &[LimitedClient]| {
        html! {
            (table(&clients.iter().take(shown).collect::<Vec<_>>()))
            @if clients.len() > shown { p { a href="?clients=all" { "Show all " (clients.len()) } } }
        }
    };
    html! {
        section #clients aria-labelledby="clients-title" {
            h2 #clients-title { "Most refused clients" }
            (post("look-up", &[], &html! {
                (form.select(field("namespace", "Namespace"), names))
                (form.input(field("key", "Address or key"), "", "203.0.113.7"))
                button { "Look up" }
            }))
            @match refusals {
                Err(cause) => p.empty { "They cannot be listed, as " (cause) "." },
                Ok(refusals) if refusals.clients.is_empty() => p.empty { "Clients that were refused in the last ten minutes appear here, from all instances." },
                Ok(refusals) => (list(&refusals.clients)),
            }
        }
        @if let Some(refusals) = refusals.ok().filter(|it| !it.in_shadow.is_empty()) {
            section #shadow aria-labelledby="shadow-title" {
                h2 #shadow-title { "Would have been refused, but for shadow mode" }
                (list(&refusals.in_shadow))
            }
        }
    }
}

fn limits(
    registry: &Registry,
    namespaces: &BTreeMap<&str, &PolicyInfo>,
    refusals: Option<&Refusals>,
) -> Markup {
    html! {
        section #limits aria-labelledby="limits-title" {
            h2 #limits-title { "Limits" }
            @if namespaces.is_empty() {
                p.empty { "The namespaces of attributes and configured limits appear here." }
            } @else {
                table {
                    thead { tr { th { "Namespace" } th { "Limit in force" } th { "From" } th { "Last ten minutes" } } }
                    tbody {
                        @for (name, policy) in namespaces {
                            tr {
                                td.main { a href={ "?namespace=" (name) } { strong { (name) } } }
                                td { code { (limit_text(policy)) } }
                                td { (source(policy)) }
                                td { @if let Some(refusals) = refusals { (chart(refusals.namespaces.get(*name))) } }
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
        }
    }
}

/// What is so of the namespace whose limit was last published or withdrawn.
fn report(namespaces: &BTreeMap<&str, &PolicyInfo>, done: &Done) -> Option<Markup> {
    let was_published = ["withdraw", "publish"].iter().position(|it| *it == done.action)? == 1;
    let Some(policy) = namespaces.get(&*done.subject) else {
        return Some(notice(!was_published, "This instance has no such namespace."));
    };
    let is_published = policy.source == LimitSource::Published;
    let whose = if is_published { "the published limit" } else { "its own limit," };
    let text = format!("The namespace {} has {whose} {}.", policy.namespace, limit_text(policy));
    Some(notice(is_published == was_published, text))
}
