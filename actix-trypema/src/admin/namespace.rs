//! The view of one namespace: its refusals, and the limit that can be published for it.

use maud::{Markup, html};

use super::{
    form::{Field, Form, post},
    layout::alert,
    refusals::{chart, table},
    text::name,
};
use crate::{LimitSource, LimitedClient, PolicyInfo, Registry, WindowLimit};

pub async fn render(registry: &Registry, form: &Form) -> Markup {
    let namespace = form.get("namespace");
    // This brings the published limits up to date.
    let refusals = match registry.bans().await {
        Ok(_) => registry.refusals().await,
        Err(failure) => Err(failure),
    };
    let policies = registry.policies();
    let policies: Vec<_> = policies.iter().filter(|it| it.namespace == namespace).collect();
    let own = |clients| of_namespace(clients, namespace);
    html! {
        header { h1 { "Namespace " (name(namespace)) } a href="?" { "All limits" } }
        @if policies.is_empty() {
            (alert("this instance has no such namespace"))
        } @else {
            (limit(&policies, form))
            section #refusals aria-labelledby="refusals-title" {
                h2 #refusals-title { "The last ten minutes" }
                @match &refusals {
                    Ok(refusals) => {
                        p { (chart(refusals.namespaces.get(namespace))) }
                        (own(&refusals.clients).map(|it| table(&it)).unwrap_or_default())
                        @if let Some(clients) = own(&refusals.in_shadow) {
                            h3 { "Would have been refused" }
                            (table(&clients))
                        }
                    },
                    Err(failure) => p.empty { "Refusals cannot be read, as " (failure) "." },
                }
            }
        }
    }
}

fn of_namespace<'a>(
    clients: &'a [LimitedClient],
    namespace: &str,
) -> Option<Vec<&'a LimitedClient>> {
    let own: Vec<_> = clients.iter().filter(|client| client.namespace == namespace).collect();
    (!own.is_empty()).then_some(own)
}

/// There is at least one policy.
fn limit(policies: &[&PolicyInfo], form: &Form) -> Markup {
    let policy = policies[0];
    let field = Field { action: "publish", name: "limit", label: "Limit for every instance" };
    // What comes from `arg(..)` stays under any published limit.
    let constants =
        policy.limits.iter().map(WindowLimit::to_string).filter(|it| !it.starts_with("arg"));
    html! {
        section #limit aria-labelledby="limit-title" {
            h2 #limit-title { "Limit" }
            p { code { (limit_text(policy)) } " " (source(policy)) }
            @if policies.iter().all(|policy| policy.can_publish) {
                (post("publish", &[("namespace", policy.namespace)], &html! {
                    (form.input(field, &constants.collect::<Vec<_>>().join(", "), "100/minute, 5000/day"))
                    button { "Publish" }
                }))
            } @else {
                p.hint { "No limit can be published for it, as its requests or its middleware bring their own." }
            }
            @if policy.source == LimitSource::Published { (withdraw(policy.namespace)) }
        }
    }
}

pub fn withdraw(namespace: &str) -> Markup {
    let label = format!("Withdraw the limit of {namespace}");
    post(
        "withdraw",
        &[("namespace", namespace)],
        &html! { button.quiet aria-label=(label) { "Withdraw" } },
    )
}

pub fn limit_text(policy: &PolicyInfo) -> String {
    let plan = policy.has_plan.then(|| "each request's own".to_owned());
    let parts: Vec<_> =
        plan.into_iter().chain(policy.limits.iter().map(ToString::to_string)).collect();
    if parts.is_empty() { "unlimited".into() } else { parts.join(", ") }
}

pub fn source(policy: &PolicyInfo) -> Markup {
    let place = format!("{}:{}", policy.location.file, policy.location.line);
    html! {
        @match policy.source {
            LimitSource::Published => span.badge.accent { "Published" },
            LimitSource::Configured => span.hint { "Configured" },
            LimitSource::Written if policy.location.file.is_empty() => span.hint { "In a middleware" },
            LimitSource::Written => span.hint { "Written in " (place) },
        }
        @if policy.is_shadow { " " span.badge.accent { "Shadow mode" } }
    }
}
