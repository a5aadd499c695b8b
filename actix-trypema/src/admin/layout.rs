//! What all views have around them.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::form::{Form, sentence};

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
                        Some(mistake) if mistake.is_question() => (form.question(mistake)),
                        Some(mistake) if mistake.field.is_none() => (alert(&mistake.message)),
                        _ => {},
                    }
                    (content)
                }
            }
        }
    }
}

/// What is so after an action.
pub fn notice(is_as_meant: bool, text: impl std::fmt::Display) -> Markup {
    html! { p.notice.good[is_as_meant].bad[!is_as_meant] role="status" { (text.to_string()) } }
}

pub fn alert(message: impl std::fmt::Display) -> Markup {
    html! { p.notice.bad role="alert" { (sentence(message)) } }
}
