//! A [`Limit`] as text.

use std::{
    fmt,
    str::FromStr,
    time::{Duration, SystemTime},
};

use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use super::{
    calendar::Anchor,
    limit::{Limit, MAX_WINDOWS},
    rule::{Rule, RuleKind},
    zone::Zone,
};
use crate::error::ParseLimitError;

const FORM: &str = "write a number, `/` and a window, as in `100/minute` or `5/15m`";
const UNITS: &str =
    "the window is not known; write one such as `second`, `15m`, `hour`, `week` or `month`";

impl FromStr for Limit {
    type Err = ParseLimitError;

    fn from_str(text: &str) -> Result<Self, ParseLimitError> {
        let parts = text.split([',', ';', '\n', '\r']).map(|part| part.trim_matches(is_padding));
        let parts: Vec<_> = parts.filter(|part| !part.is_empty()).take(MAX_WINDOWS + 1).collect();
        if parts.is_empty() {
            return Err(ParseLimitError::new(text, FORM));
        }
        let is_unlimited =
            |part: &str| ["unlimited", "off"].iter().any(|it| part.eq_ignore_ascii_case(it));
        match parts.iter().find(|part| is_unlimited(part)) {
            Some(_) if parts.len() == 1 => return Ok(Self::unlimited()),
            Some(part) => {
                let reason =
                    "it cannot stand beside a limit; to count without one, write `unlimited/month`";
                return Err(ParseLimitError::new(part, reason));
            }
            None => {}
        }
        let parse = |part: &&str| rule(part).map_err(|reason| ParseLimitError::new(part, reason));
        let mut limit =
            Self { rules: parts.iter().map(parse).collect::<Result<_, _>>()?, mistake: None };
        if let Some((index, reason)) = limit.fault(true) {
            return Err(ParseLimitError::new(parts[index], reason));
        }
        Rule::sort(&mut limit.rules);
        Ok(limit)
    }
}

/// An editor may start a file with a byte order mark, and an env file may keep its quotes.
pub fn is_padding(character: char) -> bool {
    character.is_whitespace() || "\u{feff}\u{200b}\"'“”‘’".contains(character)
}

fn rule(part: &str) -> Result<Rule, &'static str> {
    if part.split(|c: char| !c.is_alphabetic()).any(|word| word == "M") {
        return Err("`M` could be minutes, months or millions; write `m`, `month` or the digits");
    }
    let part = part.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
    if is_two_limits(&part) {
        return Err("it has two limits; put a comma between them");
    }
    if let Some(number) = part.strip_suffix("at once") {
        return Ok(Rule::new(RuleKind::AtOnce, Some(count(number)?)));
    }
    // A zone's name may hold either.
    let splits = [part.split_once('/'), part.split_once("per")];
    let Some((count, rest)) = splits.into_iter().flatten().min_by_key(|(count, _)| count.len())
    else {
        let is_number = part.bytes().all(|byte| byte.is_ascii_digit());
        return Err(if is_number {
            "it has no window; write `100/minute`, and thousands without a comma"
        } else {
            FORM
        });
    };
    let count = (count.trim() != "unlimited").then(|| self::count(count)).transpose()?;
    let (rest, burst) = clause(rest, " burst");
    let (rest, start) = clause(rest, " from");
    let (rest, zone) = zone(rest.trim())?;
    let mut limit = Limit::of(Rule::new(window(rest)?, count));
    if let Some(zone) = zone {
        limit = limit.anchored(|anchor| Anchor { zone, ..anchor });
    }
    if let Some(start) = start {
        let (start, offset) = self::start(start, zone.unwrap_or(Zone::UTC))?;
        limit = limit.starting(start);
        // Which day of the month it is depends on the offset. Other periods have fixed lengths.
        if zone.is_none() && limit.rules[0].kind.is_in_months() {
            limit = limit.anchored(|anchor| Anchor { zone: offset, ..anchor });
        }
    }
    if let Some(burst) = burst {
        limit = limit
            .burst(self::count(burst).map_err(|_| "a burst is a whole number, as in `burst 50`")?);
    }
    limit.mistake.map_or(Ok(limit.rules[0]), Err)
}

/// The `/` in a zone's name follows a letter.
fn is_two_limits(part: &str) -> bool {
    let is_count = |text: &str| {
        let text = text.trim_end();
        text.ends_with(|c: char| c.is_ascii_digit()) || text.ends_with("unlimited")
    };
    let starts = ["/", "per", "at once"].into_iter().flat_map(|word| part.match_indices(word));
    starts.filter(|&(at, _)| is_count(&part[..at])).count() > 1
}

/// The text before the word, and after it if it is there.
fn clause<'a>(text: &'a str, word: &str) -> (&'a str, Option<&'a str>) {
    let parts = text.split_once(word);
    parts.map_or((text, None), |(before, after)| {
        (before, Some(after.trim_start_matches([' ', '=', ':'])))
    })
}

/// The window, and the zone that follows it.
fn zone(text: &str) -> Result<(&str, Option<Zone>), &'static str> {
    match text.rsplit_once(' ') {
        Some((window, name)) if name.contains('/') || Zone::named(name).is_ok() => {
            Ok((window, Some(Zone::named(name)?)))
        }
        _ => Ok(text.strip_suffix("utc").map_or((text, None), |window| (window, Some(Zone::UTC)))),
    }
}

/// The time, and the offset that it is written with. A date alone is its midnight in `zone`.
fn start(text: &str, zone: Zone) -> Result<(SystemTime, Zone), &'static str> {
    let text = text.to_uppercase().replacen(' ', "T", 1).replace(" UTC", "Z");
    let exact = OffsetDateTime::parse(&text, &Rfc3339)
        .map(|time| (time.unix_timestamp(), Zone::Offset(time.offset().whole_minutes())));
    let midnight = |_| {
        let local = OffsetDateTime::parse(&format!("{text}T00:00:00Z"), &Rfc3339);
        local.map(|local| (zone.to_unix(local.unix_timestamp()), zone))
    };
    let (seconds, offset) = exact.or_else(midnight).map_err(|_| {
        "the start is not a time that exists; write one such as `2027-01-31T09:00:00Z`, with its offset"
    })?;
    let seconds = seconds.try_into().map_err(|_| "a start must be between 1970 and 2105")?;
    Ok((SystemTime::UNIX_EPOCH + Duration::from_secs(seconds), offset))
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
    let text =
        if text.starts_with(char::is_alphabetic) { format!("1{text}") } else { text.to_owned() };
    match &*text.replace(' ', "") {
        "1month" | "1months" | "1mo" => return Ok(RuleKind::Month(Anchor::UTC)),
        "1year" | "1years" | "1yr" | "1y" | "12months" => return Ok(RuleKind::Year(Anchor::UTC)),
        _ => {}
    }
    if text
        .split(|c: char| !c.is_alphabetic())
        .any(|unit| unit.starts_with("mo") || unit.starts_with('y'))
    {
        return Err(
            "months and years differ in length; write `month` or `year` for a calendar one, or days, as in `90d`",
        );
    }
    let length = humantime::parse_duration(&text).map_err(|_| UNITS)?;
    if length.is_zero() || length.subsec_nanos() > 0 {
        return Err("a window is a whole number of seconds, and at least one");
    }
    Ok(RuleKind::sliding(length.as_secs()))
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A text without its mistake would read back as another limit.
        let mistake = self.mistake.map(|_| "invalid".into());
        let parts: Vec<_> = self.rules.iter().map(Rule::to_string).chain(mistake).collect();
        f.pad(&if parts.is_empty() { "unlimited".into() } else { parts.join(", ") })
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
