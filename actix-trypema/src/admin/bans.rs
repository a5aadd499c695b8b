//! The bans, and the forms that change them.

use maud::{Markup, html};

use super::{
    form::{Field, Form, post},
    layout::notice,
    text::{number, time_left},
};
use crate::{Ban, Registry};

/// More are found by searching.
const SHOWN: usize = 50;

pub fn section(registry: &Registry, form: &Form) -> Markup {
    let field = |name, label| Field { action: "ban", name, label };
    let (all, wanted) = (registry.known_bans(), form.get("find").trim());
    let total = all.len();
    let with_text = |_| all.into_iter().filter(|ban| ban.range.contains(wanted)).collect();
    let mut found: Vec<_> = registry.bans_on(wanted).unwrap_or_else(with_text);
    // A ban that was just made is in sight, however many there are.
    let latest = exact(registry, &form.done.subject);
    found.sort_by_key(|ban| latest.as_ref().is_none_or(|it| it.range != ban.range));
    html! {
        section #bans aria-labelledby="bans-title" {
            h2 #bans-title { "Bans" }
            (post("ban", &[], &html! {
                (form.input(field("range", "Address or range"), "", "198.51.100.0/24"))
                (form.input(field("length", "For how long"), "1h", "15m, 2h or 7d"))
                button.danger { "Ban" }
            }))
            @if total > SHOWN || !wanted.is_empty() {
                form role="search" {
                    div.field {
                        label for="find" { "Search " (number(total as u64)) " bans" }
                        input #find type="search" name="find" value=(wanted) placeholder="198.51.100.7" autofocus[!wanted.is_empty()];
                    }
                    button.quiet { "Search" }
                }
            }
            @if total == 0 {
                p.empty { "Banned addresses and ranges appear here. Every limiter answers them with 403." }
            } @else if found.is_empty() {
                p.empty { "No ban covers that." }
            } @else {
                (table(&found))
            }
        }
    }
}

fn table(bans: &[Ban]) -> Markup {
    html! {
        table {
            thead { tr { th { "Range" } th { "Time left" } td {} } }
            tbody {
                @for ban in bans.iter().take(SHOWN) {
                    tr {
                        td.main { code { (ban.range) } }
                        td { (time_left(ban.ends_in)) span.unit { " left" } }
                        td.action {
                            (post("unban", &[("range", &ban.range)], &html! {
                                button.quiet aria-label={ "Unban " (ban.range) } { "Unban" }
                            }))
                        }
                    }
                }
            }
        }
        @if bans.len() > SHOWN {
            p.hint { "These are the first " (SHOWN) " of " (number(bans.len() as u64)) "." }
        }
    }
}

/// The ban on the range. If that is spelt in another way, it is the narrowest of those around it.
fn exact(registry: &Registry, range: &str) -> Option<Ban> {
    let overlapping = registry.bans_on(range).ok()?;
    let own = overlapping.iter().position(|ban| ban.range == range);
    let last = overlapping.len().checked_sub(1);
    overlapping.into_iter().nth(own.or(last)?)
}

/// What is so of the range that was last banned or unbanned.
pub fn report(registry: &Registry, form: &Form) -> Option<Markup> {
    let range = &form.done.subject;
    Some(match &*form.done.action {
        "ban" => match exact(registry, range) {
            Some(ban) => {
                notice(true, format!("{} is banned for {}.", ban.range, time_left(ban.ends_in)))
            }
            None => notice(false, format!("{range} is not banned.")),
        },
        "unban" => match &*registry.bans_on(range).ok()? {
            [] => notice(true, format!("{range} is no longer banned.")),
            [first, more @ ..] => {
                let more = if more.is_empty() {
                    String::new()
                } else {
                    format!(", and {} more", number(more.len() as u64))
                };
                notice(
                    false,
                    format!(
                        "Addresses in {range} are still banned, by the ban on {}{more}.",
                        first.range
                    ),
                )
            }
        },
        _ => return None,
    })
}
