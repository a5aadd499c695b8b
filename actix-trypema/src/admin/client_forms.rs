//! What can be done to one client. A form is there only if it can take effect.

use maud::{Markup, html};

use super::{
    form::{Field, Form, post},
    text::length,
};
use crate::{Client, Exemption, Usage};

pub fn all(client: &Client, usage: &Usage, form: &Form) -> Markup {
    let key = client.key();
    let hidden = [("namespace", form.get("namespace")), ("client", &*key)];
    let field = |action, name, label| Field { action, name, label };
    let is_counted = matches!(client.exemption(), None | Some(Exemption::Shadow));
    let lengths: Vec<_> = usage.windows.iter().map(|window| length(window.window)).collect();
    // A form that is sent twice grants once.
    let id = format!("admin-{:032x}", rand::random::<u128>());
    html! {
        @if usage.blocked_for.is_some() {
            (section("Unblock", "Ends its block, and keeps what it has used.", &post("unblock", &hidden, &html! { button { "Unblock" } })))
        }
        @if usage.blocked_for.is_some() || usage.windows.iter().any(|window| window.used > 0) {
            (section("Reset", "Forgets what it has used, and ends a block.", &post("reset", &hidden, &html! { button { "Reset" } })))
        }
        @if client.exemption().is_none() {
            (section("Block", "Answers it with 429 in this namespace, whatever it has left.", &post("block", &hidden, &html! {
                (form.input(field("block", "length", "For how long"), "1h", "15m, 2h or 7d"))
                button.danger { "Block" }
            })))
        }
        @if is_counted && !lengths.is_empty() {
            (section("Override", "Gives it a limit of its own in one window, until that is removed.", &html! {
                (post("override", &hidden, &html! {
                    (form.select(field("override", "window", "Window"), &lengths))
                    (form.input(field("override", "limit", "Its limit"), "", "500"))
                    button { "Override" }
                }))
                @if usage.windows.iter().any(|window| window.overridden) {
                    (post("clear", &hidden, &html! { button.quiet { "Remove its own limits" } }))
                }
            }))
        }
        @if is_counted && usage.windows.iter().any(|window| window.calendar) {
            (section("Credit", "Pays for what its calendar window cannot, until it is spent.", &post("grant", &[hidden[0], hidden[1], ("id", &id)], &html! {
                (form.input(field("grant", "amount", "Amount"), "", "1,000"))
                (form.input(field("grant", "length", "Expires after"), "never", "never, or 30d"))
                button { "Grant" }
            })))
        }
    }
}

fn section(title: &str, hint: &str, forms: &Markup) -> Markup {
    html! { section aria-label=(title) { h2 { (title) } p.hint { (hint) } (forms) } }
}
