//! What the operator sent, what was wrong with it, and the fields that show both.

use std::{collections::HashMap, fmt::Display, time::Duration};

use actix_web::http::StatusCode;
use maud::{Markup, html};

use super::done::Done;

pub type Fields = HashMap<String, String>;

/// The fields of a query or of a posted form.
pub struct Form {
    fields: Fields,
    pub mistake: Option<Mistake>,
    /// It is empty unless an action has led here.
    pub done: Done,
}

pub struct Mistake {
    /// The field that it is shown beside. Without one, it is shown at the top.
    pub field: Option<&'static str>,
    pub message: String,
    pub status: StatusCode,
}

/// A labelled field of the form for `action`.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub action: &'a str,
    pub name: &'a str,
    pub label: &'a str,
}

impl Mistake {
    pub fn in_field(field: &'static str, message: impl Display) -> Self {
        Self { field: Some(field), ..Self::general(message) }
    }

    pub fn general(message: impl Display) -> Self {
        Self { field: None, message: message.to_string(), status: StatusCode::UNPROCESSABLE_ENTITY }
    }

    /// Whether the operator is only asked to confirm the form.
    pub fn is_question(&self) -> bool {
        self.status == StatusCode::CONFLICT
    }

    pub fn of_backend(failure: impl Display) -> Self {
        let message = format!("the change may not have been made, as {failure}");
        Self { field: None, message, status: StatusCode::SERVICE_UNAVAILABLE }
    }
}

impl Form {
    pub fn new(fields: Fields) -> Self {
        Self { fields, mistake: None, done: Done::default() }
    }

    /// Empty if it was not sent.
    pub fn get(&self, name: &str) -> &str {
        self.fields.get(name).map_or("", String::as_str)
    }

    pub fn duration(&self, field: &'static str) -> Result<Duration, Mistake> {
        let text = self.get(field).trim();
        if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
            return Err(Mistake::in_field(
                field,
                "`M` could be minutes or months; write `m`, or days",
            ));
        }
        let length = humantime::parse_duration(&text.to_lowercase());
        length
            .map_err(|_| Mistake::in_field(field, "write a length of time, such as 15m, 2h or 7d"))
    }

    pub fn number(&self, field: &'static str) -> Result<u64, Mistake> {
        let number = without_grouping(self.get(field).trim()).replace([' ', '_'], "").parse();
        number.map_err(|_| Mistake::in_field(field, "write a whole number, such as 500"))
    }

    /// Has the operator asked whether that is meant, unless the form is the answer.
    pub fn confirm(&self, effect: String) -> Result<(), Mistake> {
        if self.get("confirmed") == effect {
            return Ok(());
        }
        Err(Mistake { field: None, message: effect, status: StatusCode::CONFLICT })
    }

    /// The form again, with the effect that it is confirmed for.
    pub fn question(&self, question: &Mistake) -> Markup {
        let names = ["namespace", "client", "window", "limit"].map(|name| (name, self.get(name)));
        let values = [&names[..], &[("confirmed", &question.message)]].concat();
        html! {
            div.notice.accent #question role="alert" {
                p { "Nothing has changed yet. " (sentence(&question.message)) }
                (post(self.get("action"), &values, &html! { button { "Go ahead" } }))
            }
        }
    }

    /// It starts with `initial`, and after a mistake has what was typed.
    pub fn input(&self, field: Field<'_>, initial: &str, example: &str) -> Markup {
        // A client's key may be a secret, which the page must not hold.
        let value = self.typed(field).filter(|_| field.name != "key").unwrap_or(initial);
        let is_wrong = self.message(field).is_some();
        self.labelled(field, &html! {
            input id=(field.id()) name=(field.name) value=(value) placeholder=(example) required
                autocomplete="off" autocapitalize="off" spellcheck="false" autofocus[is_wrong]
                aria-invalid=[is_wrong.then_some("true")] aria-describedby=[is_wrong.then_some("mistake")];
        })
    }

    pub fn select(&self, field: Field<'_>, options: &[String]) -> Markup {
        self.labelled(field, &html! {
            select id=(field.id()) name=(field.name) required {
                @for option in options {
                    option value=(option) selected[self.typed(field) == Some(option)] { (option) }
                }
            }
        })
    }

    fn labelled(&self, field: Field<'_>, control: &Markup) -> Markup {
        html! {
            div.field {
                label for=(field.id()) { (field.label) }
                (control)
                @if let Some(message) = self.message(field) {
                    p.mistake #mistake role="alert" { (sentence(message)) }
                }
            }
        }
    }

    fn typed(&self, field: Field<'_>) -> Option<&str> {
        (self.mistake.is_some() && self.get("action") == field.action).then(|| self.get(field.name))
    }

    fn message(&self, field: Field<'_>) -> Option<&str> {
        let mistake = self.mistake.as_ref().filter(|it| it.field == Some(field.name))?;
        self.typed(field).map(|_| &*mistake.message)
    }
}

impl Field<'_> {
    fn id(self) -> String {
        format!("{}-{}", self.action, self.name)
    }
}

/// A form that posts `action` with the hidden `values`.
pub fn post(action: &str, values: &[(&str, &str)], content: &Markup) -> Markup {
    html! {
        form method="post" data-action=(action) {
            input type="hidden" name="action" value=(action);
            @for (name, value) in values { input type="hidden" name=(name) value=(value); }
            (content)
        }
    }
}

/// Without the commas that group thousands, as in `1,000`.
pub fn without_grouping(text: &str) -> String {
    let is_grouping = |at: usize| {
        let digits = text[at + 1..].bytes().take_while(u8::is_ascii_digit).count();
        digits == 3 && text[..at].ends_with(|it: char| it.is_ascii_digit())
    };
    text.char_indices()
        .filter(|&(at, it)| it != ',' || !is_grouping(at))
        .map(|(_, it)| it)
        .collect()
}

/// An error's message, with a capital and a full stop.
pub fn sentence(message: impl Display) -> String {
    let mut text = format!("{message}.");
    text.get_mut(..1).into_iter().for_each(str::make_ascii_uppercase);
    text
}
