//! What one attribute says.

use std::{collections::HashMap, time::Duration};

use syn::{Expr, Ident, LitBool, LitStr};

pub const UNITS: [(&str, Window); 7] = [
    ("per_second", Window::Seconds(1)),
    ("per_minute", Window::Seconds(60)),
    ("per_hour", Window::Seconds(3600)),
    ("per_day", Window::Seconds(86_400)),
    ("per_week", Window::Seconds(7 * 86_400)),
    ("per_month", Window::Month),
    ("per_year", Window::Year),
];

/// The options that were written, or seem to have been meant. One that is only misspelt or has a
/// bad value is not also reported as missing.
pub type Mentioned = HashMap<&'static str, Ident>;

#[derive(Default)]
pub struct Options {
    pub namespace: Option<LitStr>,
    /// Once validated, the shortest window comes first and `concurrent` last.
    pub rates: Vec<Rate>,
    /// The `configured` of `limit = configured`.
    pub configured: Option<Ident>,
    /// The expression of `limit = arg(..)` without a window.
    pub plan: Option<Expr>,
    pub burst: Option<(Ident, Amount)>,
    pub key: Option<(Key, String)>,
    pub cost: Option<Amount>,
    /// The `reserve` of `cost = reserve(..)`.
    pub reserve: Option<Ident>,
    pub backend: Option<LitStr>,
    pub strategy: Option<Choice>,
    /// The value of `align`, and the zone that it names unless that is UTC.
    pub align: Option<(Expr, Option<String>)>,
    pub headers: Option<Choice>,
    pub responder: Option<Expr>,
    pub exclude: Option<Expr>,
    pub on_key_error: Option<Choice>,
    pub on_error: Option<Choice>,
    pub count: Option<Choice>,
    /// `remaining_header`, `permissive` and `record_outcome`.
    pub flags: Vec<(Ident, LitBool)>,
    /// `backend_timeout`, `block_for` and `max_delay`. Only `block_for` may have several.
    pub durations: Vec<(Ident, Vec<Duration>)>,
}

pub struct Rate {
    /// The option that set the window.
    pub name: Ident,
    /// `None` for `concurrent`.
    pub window: Option<Window>,
    pub limit: Amount,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Window {
    Seconds(u32),
    /// A calendar month.
    Month,
    /// A calendar year.
    Year,
}

pub enum Amount {
    /// A constant expression, and its value if it is a literal.
    Constant(Expr, Option<u64>),
    /// Any other expression, such as a call. It is evaluated once, at run time.
    Computed(Expr),
    Arg(Expr),
}

pub enum Key {
    Ip,
    Global,
    Bearer,
    Header(LitStr),
    Extractor(Expr),
    Arg(Expr),
    ArgOrIp(Expr),
}

/// One of an option's fixed values, such as `off` or `custom(PATH)`.
pub struct Choice {
    pub word: Ident,
    pub argument: Option<Expr>,
}

impl Window {
    /// A month is known as 30 days and a year as 365, as they are in the runtime.
    pub fn seconds(self) -> u32 {
        match self {
            Self::Seconds(seconds) => seconds,
            Self::Month => 30 * 86_400,
            Self::Year => 365 * 86_400,
        }
    }

    pub fn is_in_months(self) -> bool {
        matches!(self, Self::Month | Self::Year)
    }
}

impl Rate {
    pub fn is_timed(&self) -> bool {
        self.window.is_some()
    }

    pub fn seconds(&self) -> Option<u32> {
        self.window.map(Window::seconds)
    }
}

impl Amount {
    pub fn arg(&self) -> Option<&Expr> {
        match self {
            Self::Arg(expr) => Some(expr),
            Self::Constant(..) | Self::Computed(_) => None,
        }
    }
}

impl Options {
    pub fn is_calendar(&self, rate: &Rate) -> bool {
        rate.window.is_some_and(Window::is_in_months)
            || (self.align.is_some() && rate.name != "window" && rate.is_timed())
    }

    /// Whether it is a month or a year that credit pays for, so that its limit may be 0.
    pub fn takes_credit(&self, rate: &Rate) -> bool {
        let is_longer = |it: &Rate| self.is_calendar(it) && it.seconds() > rate.seconds();
        rate.window.is_some_and(Window::is_in_months) && !self.rates.iter().any(is_longer)
    }

    pub fn key_arg(&self) -> Option<&Expr> {
        match &self.key {
            Some((Key::Arg(expr) | Key::ArgOrIp(expr), _)) => Some(expr),
            _ => None,
        }
    }

    pub fn uses_args(&self) -> bool {
        let mut amounts = self.rates.iter().map(|rate| &rate.limit).chain(&self.cost);
        self.key_arg().is_some()
            || self.plan.is_some()
            || amounts.any(|amount| amount.arg().is_some())
    }

    /// The option of that name, if it gives a duration.
    pub fn duration(&self, name: &str) -> Option<&Ident> {
        self.durations.iter().map(|(option, _)| option).find(|option| *option == name)
    }

    pub fn records(&self) -> bool {
        self.flags.iter().any(|(name, value)| name != "remaining_header" && value.value)
    }
}
