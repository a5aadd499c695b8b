//! Who is refused, as a table, and how many requests, as a chart.

use maud::{Markup, html};

use super::text::{client_query, number};
use crate::{LimitedClient, NamespaceRefusals};

pub fn table(clients: &[&LimitedClient]) -> Markup {
    let most = clients.first().map_or(0, |client| client.refusals);
    html! {
        table {
            thead { tr { th { "Client" } th { "Namespace" } th { "Refusals in ten minutes" } } }
            tbody {
                @for client in clients {
                    tr {
                        td.main {
                            a href={ "?" (client_query(&client.namespace, &client.client())) } {
                                code { bdi { (client.key) } }
                            }
                        }
                        td { (client.namespace) }
                        td.count {
                            meter aria-hidden="true" max=(most) value=(client.refusals) {}
                            span { (number(client.refusals)) span.unit { " refusals" } }
                        }
                    }
                }
            }
        }
    }
}

/// A bar for each minute, and the totals.
pub fn chart(counts: Option<&NamespaceRefusals>) -> Markup {
    html! {
        @if let Some(counts) = counts {
            (bars(&counts.refused, "refused"))
            (bars(&counts.in_shadow, "would be refused"))
        } @else {
            span.hint { "None refused" }
        }
    }
}

fn bars(minutes: &[u64; 10], what: &str) -> Markup {
    const HEIGHT: u64 = 20;
    let most = minutes.iter().copied().max().unwrap_or(0);
    let total = minutes.iter().fold(0, |sum: u64, count| sum.saturating_add(*count));
    let spoken = minutes.map(|count| count.to_string()).join(", ");
    html! {
        @if most > 0 {
            span.chart {
                svg viewBox={ "0 0 80 " (HEIGHT) } role="img" aria-label={ "By minute, the latest last: " (spoken) } {
                    @for (place, &count) in (0_u64..).zip(minutes) {
                        @let height = count.saturating_mul(HEIGHT).div_ceil(most).max(1);
                        rect.none[count == 0] x=(8 * place) y=(HEIGHT - height) width="6" height=(height) {
                            title { (number(count)) }
                        }
                    }
                }
                span { (number(total)) " " (what) }
            }
        }
    }
}
