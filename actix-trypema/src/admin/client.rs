//! The view of one client: its usage, and what can be done to it.

use maud::{Markup, html};

use super::{
    form::{Field, Form, post},
    layout::{alert, length, number, time_left},
};
use crate::{Client, Limit, Registry, Usage, WindowUsage};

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
    let key = client.key();
    let has_plan = registry.policies().iter().any(|it| it.namespace == namespace && it.has_plan);
    let plan = (!form.get("plan").is_empty()).then(|| form.get("plan").parse::<Limit>());
    let usage = match &plan {
        Some(Ok(plan)) => client.with_limit(plan.clone()).usage().await,
        _ => client.usage().await,
    };
    let limited =
        if usage.is_ok() { registry.limited().await.unwrap_or_default() } else { Vec::new() };
    let listed = limited.iter().find(|it| it.namespace == namespace && it.client().key() == key);
    let hidden = [("namespace", namespace), ("client", &*key)];
    html! {
        section #usage aria-labelledby="usage-title" {
            h2 #usage-title { code { bdi { (listed.map_or(&key, |it| &it.key)) } } " in " (namespace) }
            @if let Some(listed) = listed {
                p.hint { "Refusals in the last ten minutes: " (number(listed.refusals)) }
            }
            @match &usage {
                Ok(usage) => (standing(usage, has_plan)),
                Err(error) => (alert(format_args!("its usage cannot be read, as {error}"))),
            }
            @if has_plan {
                form {
                    @for (name, value) in hidden { input type="hidden" name=(name) value=(value); }
                    div.field {
                        label for="plan" { "Its plan" }
                        input #plan name="plan" value=(form.get("plan")) placeholder="1000/month";
                        @if let Some(Err(error)) = plan { p.mistake role="alert" { (error) } }
                    }
                    button.quiet { "Show usage" }
                }
            }
        }
        (controls(usage.as_ref().map_or(&[], |usage| &usage.windows), &hidden, form))
    }
}

fn standing(usage: &Usage, has_plan: bool) -> Markup {
    html! {
        @if let Some(left) = usage.blocked_for {
            p { span.badge.bad { "Blocked" } " for another " (time_left(left)) }
        }
        @for window in &usage.windows { (bar(window)) }
        @if usage.windows.is_empty() {
            p.empty {
                @if has_plan { "Its limit comes with each request. Name its plan, and a bar for each window appears here." }
                @else { "The namespace has no windows. A bar for each would appear here." }
            }
        }
        @if let Some(running) = usage.running.filter(|running| *running > 0) {
            p { "Requests running now: " (number(running)) }
        }
    }
}

fn bar(window: &WindowUsage) -> Markup {
    let name = match window.refill {
        Some(refill) => format!("Bucket, {} in {}", number(refill), length(window.window)),
        None if !window.calendar => format!("Last {}", length(window.window)),
        None if length(window.window) == "30d" => "This month".into(),
        None if length(window.window) == "365d" => "This year".into(),
        None => format!("This period of {}", length(window.window)),
    };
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
                meter.full[window.used >= limit] aria-label=(name) max=(limit.max(1)) value=(window.used.max((limit == 0).into())) {}
            }
            @if let Some(wait) = window.frees_in { p.hint { "More room in " (time_left(wait)) } }
        }
    }
}

fn controls(windows: &[WindowUsage], hidden: &[(&str, &str)], form: &Form) -> Markup {
    let field = |action, name, label| Field { action, name, label };
    let lengths: Vec<_> = windows.iter().map(|window| length(window.window)).collect();
    let window = field("override", "window", "Window");
    html! {
        section aria-labelledby="reset-title" {
            h2 #reset-title { "Reset" }
            p.hint { "Forgets what it has used, and ends a block." }
            (post("reset", hidden, &html! { button { "Reset" } }))
        }
        section aria-labelledby="block-title" {
            h2 #block-title { "Block" }
            p.hint { "Answers it with 429 in this namespace, whatever it has left." }
            (post("block", hidden, &html! {
                (form.input(field("block", "length", "For how long"), "1h", "15m, 2h or 7d"))
                button.danger { "Block" }
            }))
        }
        section aria-labelledby="override-title" {
            h2 #override-title { "Override" }
            p.hint { "Gives it a limit of its own in one window, until that is removed." }
            (post("override", hidden, &html! {
                @if lengths.is_empty() { (form.input(window, "", "1m, 1h or 30d")) }
                @else { (form.select(window, &lengths)) }
                (form.input(field("override", "limit", "Its limit"), "", "500"))
                button { "Override" }
            }))
            (post("clear", hidden, &html! { button.quiet { "Remove its own limits" } }))
        }
    }
}
