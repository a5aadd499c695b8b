//! What all views have around them, and how they write numbers and times.

use std::time::Duration;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{
    actions,
    form::{Form, sentence},
};

pub fn page(title: &str, nonce: &str, form: &Form, content: &Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                link rel="icon" href="data:,";
                style nonce=(nonce) { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                main {
                    @match &form.mistake {
                        Some(mistake) if mistake.field.is_none() => (alert(&mistake.message)),
                        Some(_) => {},
                        None => @if let Some(report) = actions::report(form) {
                            p.notice.good role="status" { (report) }
                        },
                    }
                    (content)
                }
            }
        }
    }
}

pub fn alert(message: impl std::fmt::Display) -> Markup {
    html! { p.notice.bad role="alert" { (sentence(message)) } }
}

/// As `12,345`.
pub fn number(value: u64) -> String {
    match value {
        ..1000 => value.to_string(),
        _ => format!("{},{:03}", number(value / 1000), value % 1000),
    }
}

/// Every unit, as `1d 12h`. It reads back as the same length.
pub fn length(length: Duration) -> String {
    units(length.as_secs(), usize::MAX)
}

/// The two largest units, rounded up to a second.
pub fn time_left(left: Duration) -> String {
    units(left.as_secs() + u64::from(left.subsec_nanos() > 0), 2)
}

fn units(seconds: u64, count: usize) -> String {
    let parts = [
        (seconds / 86_400, "d"),
        (seconds / 3600 % 24, "h"),
        (seconds / 60 % 60, "m"),
        (seconds % 60, "s"),
    ];
    let shown = parts.into_iter().skip_while(|(amount, _)| *amount == 0).take(count);
    let texts =
        shown.filter(|(amount, _)| *amount > 0).map(|(amount, unit)| format!("{amount}{unit}"));
    texts.collect::<Vec<_>>().join(" ")
}
