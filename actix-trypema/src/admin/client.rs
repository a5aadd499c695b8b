//! The view of one client: why it is refused, and its usage.

use maud::{Markup, html};

use super::{
    client_forms,
    form::{Form, sentence},
    layout::{alert, notice},
    reasons::Reasons,
    text::{length, number, time_left, until, window_name},
};
use crate::{Client, Exemption, Registry, Usage, WindowUsage};

pub async fn render(registry: &Registry, form: &Form) -> Markup {
    let namespace = form.get("namespace");
    let content = match registry.listed_client(namespace, form.get("client")) {
        Ok(client) => details(registry, namespace, &client, form).await,
        Err(error) => alert(error),
    };
    html! {
        header { h1 { "Client" } a href="?" { "All limits" } }
        (content)
    }
}

async fn details(registry: &Registry, namespace: &str, client: &Client, form: &Form) -> Markup {
    let usage = match client.usage().await {
        Ok(usage) => usage,
        Err(error) => return alert(format_args!("its usage cannot be read, as {error}")),
    };
    let (key, refusals) = (client.key(), registry.refusals().await.unwrap_or_default());
    let mut listed = refusals.clients.iter().chain(&refusals.in_shadow);
    let listed = listed.find(|it| it.namespace == namespace && it.client().key() == key);
    let reasons = Reasons::of(registry, namespace, client, &usage);
    html! {
        @if form.done.subject == key { (report(&form.done.action, &usage, reasons.refuse(client)).unwrap_or_default()) }
        section #usage aria-labelledby="usage-title" {
            h2 #usage-title { code { bdi { (listed.map_or(&key, |it| &it.key)) } } " in " (namespace) }
            @if let Some(listed) = listed {
                p.hint { "Refusals in the last ten minutes: " (number(listed.refusals)) }
            }
            div #why { (verdict(client, &usage, &reasons)) }
            @if is_empty(&usage) { p.empty { "Nothing is stored for this key. If it should be, check the key and the namespace." } }
            @for window in &usage.windows { (bar(window)) }
            @if usage.credit > 0 { p { strong { "Credit" } span.amount { (number(usage.credit)) " left" } } }
            @if let Some(running) = usage.running.filter(|running| *running > 0) {
                p { "Requests running now: " (number(running)) }
            }
        }
        (client_forms::all(client, &usage, form))
    }
}

fn is_empty(usage: &Usage) -> bool {
    let is_unused =
        |it: &WindowUsage| it.used == 0 && !it.overridden && it.previous.unwrap_or(0) == 0;
    usage.windows.iter().all(is_unused)
        && usage.blocked_for.is_none()
        && usage.credit == 0
        && usage.running.unwrap_or(0) == 0
}

fn verdict(client: &Client, usage: &Usage, reasons: &Reasons) -> Markup {
    let is_shadow = client.exemption() == Some(Exemption::Shadow);
    let lacks_limit = usage.windows.iter().any(|window| window.limit.is_none());
    html! {
        @if reasons.refuse(client) {
            p { span.badge.bad { "Refused" } }
        } @else if !reasons.limits.is_empty() {
            p { span.badge.accent { "Would be refused" } }
        } @else if lacks_limit && client.exemption().is_none() {
            p.hint { "No ban, block or override refuses it. Where a window shows no limit, its requests may bring one." }
        } @else if !is_empty(usage) {
            p { span.badge.good { "Has room" } }
        }
        ul {
            @for reason in &reasons.bans { li { (reason) } }
            @for reason in reasons.limits.iter().filter(|_| !is_shadow || reasons.bans.is_empty()) { li { (reason) } }
        }
        @if let Some(exemption) = client.exemption() { p.notice.accent { (sentence(exemption)) } }
    }
}

/// What is so of what the last action was meant to change.
fn report(action: &str, usage: &Usage, is_refused: bool) -> Option<Markup> {
    let own = usage.windows.iter().filter(|window| window.overridden);
    let own: Vec<_> = own
        .map(|it| format!("{} in {}", number(it.limit.unwrap_or(0)), length(it.window)))
        .collect();
    let (has_held, state) = match (action, usage.blocked_for) {
        ("block" | "unblock" | "reset", Some(left)) => {
            (action == "block", format!("The client is blocked {}.", until(left)))
        }
        ("block" | "unblock", None) => (action == "unblock", "The client is not blocked.".into()),
        ("reset", None) => {
            let used = usage.windows.iter().map(|window| window.used).max().unwrap_or(0);
            (
                true,
                format!(
                    "The client is not blocked, and has used {} since its reset.",
                    number(used)
                ),
            )
        }
        ("override" | "clear", _) if own.is_empty() => {
            (action == "clear", "The client has no limit of its own.".into())
        }
        ("override" | "clear", _) => {
            (action == "override", format!("The client's own limit is {}.", own.join(", ")))
        }
        ("grant", _) => (true, format!("The client has a credit of {}.", number(usage.credit))),
        _ => return None,
    };
    Some(if is_refused && action != "block" {
        notice(false, format!("{state} Its requests are refused, for the reasons below."))
    } else {
        notice(has_held, state)
    })
}

fn bar(window: &WindowUsage) -> Markup {
    let name = window_name(window);
    html! {
        div.window {
            p {
                strong { (name) }
                @if window.overridden { " " span.badge.accent { "Own limit" } }
                span.amount {
                    (number(window.used))
                    @match window.limit { Some(limit) => { " of " (number(limit)) }, None => " used" }
                }
            }
            @if let Some(limit) = window.limit {
                // A limit of 0 is a full bar.
                meter.full[window.remaining == Some(0)] aria-label=(name) max=(limit.max(1)) value=(window.used.max((limit == 0).into())) {}
            }
            @if let Some(wait) = window.frees_in { p.hint { "More room in " (time_left(wait)) } }
            @if let Some(previous @ 1..) = window.previous { p.hint { "Last month: " (number(previous)) } }
        }
    }
}
