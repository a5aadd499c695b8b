//! A [`Limit`] as text.

use std::{fmt, str::FromStr};

use super::{
    rates::{Limit, MAX_WINDOWS},
    rule::{Rule, RuleKind},
};
use crate::error::ParseLimitError;

const FORM: &str = "write a number, `/` and a window, as in `100/minute` or `5/15m`";
const UNITS: &str =
    "the window is not known; write one such as `second`, `15m`, `hour`, `7d` or `month`";

impl FromStr for Limit {
    type Err = ParseLimitError;

    fn from_str(text: &str) -> Result<Self, ParseLimitError> {
        // An editor may start a file with a byte order mark, and an env file may keep its quotes.
        let is_padding = |c: char| c.is_whitespace() || "\u{feff}\u{200b}\"'“”‘’".contains(c);
        let parts = text.split([',', ';', '\n', '\r']).map(|part| part.trim_matches(is_padding));
        let parts: Vec<_> = parts.filter(|part| !part.is_empty()).take(MAX_WINDOWS + 1).collect();
        if parts.is_empty() {
            return Err(ParseLimitError::new(text, FORM));
        }
        let parse = |part: &&str| rule(part).map_err(|reason| ParseLimitError::new(part, reason));
        let mut limit = Self { rules: parts.iter().map(parse).collect::<Result<_, _>>()? };
        if let Some((index, reason)) = limit.fault() {
            return Err(ParseLimitError::new(parts[index], reason));
        }
        Rule::sort(&mut limit.rules);
        Ok(limit)
    }
}

fn rule(part: &str) -> Result<Rule, &'static str> {
    if part.split(|c: char| !c.is_alphabetic()).any(|word| word == "M") {
        return Err("`M` could be minutes, months or millions; write `m`, `month` or the digits");
    }
    let part = part.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
    let Some((count, window)) = part.split_once('/').or_else(|| part.split_once("per")) else {
        let is_number = part.bytes().all(|byte| byte.is_ascii_digit());
        return Err(if is_number {
            "it has no window; write `100/minute`, and thousands without a comma"
        } else {
            FORM
        });
    };
    let limit = Some(self::count(count)?);
    Ok(Rule { kind: self::window(window.trim())?, limit })
}

fn count(text: &str) -> Result<u64, &'static str> {
    let nouns = ["requests", "request", "reqs", "req", "r"];
    let text = nouns.iter().find_map(|noun| text.trim().strip_suffix(noun)).unwrap_or(text).trim();
    let is_grouped = text.split(' ').skip(1).all(|group| group.len() == 3);
    let digits = text.replace([' ', '_'], "");
    match digits.parse() {
        Ok(count) if is_grouped => Ok(count),
        Err(_) if !digits.is_empty() && digits.bytes().all(|it| it.is_ascii_digit()) => {
            Err("the number is too large")
        }
        _ => Err("a limit is a whole number in digits, such as `1000` or `1_000`"),
    }
}

fn window(text: &str) -> Result<RuleKind, &'static str> {
    let (text, is_utc) = text.strip_suffix("utc").map_or((text, false), |text| (text.trim(), true));
    let text =
        if text.starts_with(char::is_alphabetic) { format!("1{text}") } else { text.to_owned() };
    if matches!(&*text.replace(' ', ""), "1month" | "1months" | "1mo") {
        return Ok(RuleKind::Month);
    }
    if text
        .split(|c: char| !c.is_alphabetic())
        .any(|unit| unit.starts_with("mo") || unit.starts_with('y'))
    {
        return Err(
            "months and years differ in length; write `month` for a calendar month, or days, as in `90d`",
        );
    }
    let length = humantime::parse_duration(&text).map_err(|_| UNITS)?;
    if length.is_zero() || length.subsec_nanos() > 0 {
        return Err("a window is a whole number of seconds, and at least one");
    }
    let sliding = RuleKind::sliding(length.as_secs());
    Ok(if is_utc { sliding.in_utc() } else { sliding })
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<_> = self.rules.iter().map(Rule::to_string).collect();
        f.pad(&parts.join(", "))
    }
}

impl fmt::Debug for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Limit({self})")
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for Limit {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Limit {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
