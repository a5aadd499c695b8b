//! How often this process has refused each client in the last ten minutes, in bounded memory.
//!
//! Each minute has a Misra-Gries summary: a newcomer that finds the table full takes one from every
//! count. So no count is too high, and none is too low by more than about a 4,000th of all refusals.

use std::{
    collections::VecDeque,
    fmt::Write as _,
    ops::RangeInclusive,
    sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use foldhash::HashMap;

use crate::{
    clock::{Clock, Nanos, SECOND},
    key::{Namespace, StoredKey},
    record::Terms,
    sync::{Stripes, lock},
};

const MINUTE: Nanos = 60 * SECOND;
/// How many are kept, the present one included.
const MINUTES: u64 = 10;
pub const LIST_LIFETIME: Duration = Duration::from_secs(MINUTES * 60);
/// How many clients an instance lists for a minute.
const LISTED: usize = 256;
const SHADOW_MARK: &str = "~";
const STRIPES: usize = 16;
const CLIENTS_A_STRIPE: usize = 256;
/// In characters.
const LONGEST_PLAIN_KEY: usize = 128;

pub struct RefusalCounts {
    clock: Clock,
    stripes: Stripes<Stripe>,
    /// The earliest minute that has changed since other instances were told of it.
    first_unsent: AtomicU64,
    /// How many minutes the shared store's clock is ahead of ours.
    skew: AtomicI64,
}

#[derive(Default)]
struct Stripe {
    /// By minutes since 1970, the earliest first.
    minutes: VecDeque<(u64, Summary)>,
    /// When the time of day is next read, which takes longer than reading this steady time.
    next_check: Nanos,
}

/// A namespace, and whether it is about what shadow mode has let through.
type Source = (Namespace, bool);

/// A client's refusals, and its plain key if that is shown.
type Count = (u64, Option<Box<str>>);

#[derive(Default)]
struct Summary {
    clients: HashMap<(Source, StoredKey), Count>,
    /// What has been taken from the clients' counts, so that the totals stay exact.
    dropped: HashMap<Source, u64>,
}

/// A line of a minute's list.
pub struct RefusedClient {
    pub minute: u64,
    /// As `derived_key` gives it, with the namespace. The namespace alone stands for all of its clients.
    pub key: String,
    pub is_shadow: bool,
    pub refusals: u64,
    /// Only for a namespace that shows its keys. It has no control characters.
    pub plain: Option<String>,
}

impl RefusalCounts {
    pub fn new(clock: Clock) -> Self {
        Self {
            clock,
            stripes: Stripes::new(STRIPES),
            first_unsent: u64::MAX.into(),
            skew: 0.into(),
        }
    }

    pub fn add(&self, terms: &Terms, key: StoredKey, plain: Option<&str>) {
        let (client, now) = (((terms.namespace, terms.is_shadow), key), self.clock.now());
        let Stripe { minutes, next_check } = &mut *lock(self.stripes.of(&client));
        if now >= *next_check {
            let time = self.clock.unix_time();
            let minute = time / MINUTE;
            *next_check = now + SECOND.min(MINUTE - time % MINUTE);
            // The time of day can be set back.
            minutes.retain(|(it, _)| *it <= minute && it + MINUTES > minute);
            if minutes.back().is_none_or(|(latest, _)| *latest != minute) {
                minutes.push_back((minute, Summary::default()));
            }
        }
        let Some(&mut (minute, Summary { ref mut clients, ref mut dropped })) = minutes.back_mut()
        else {
            return;
        };
        if let Some((refusals, _)) = clients.get_mut(&client) {
            *refusals += 1;
        } else if clients.len() < CLIENTS_A_STRIPE {
            clients.insert(client, (1, plain.map(printable)));
        } else {
            *dropped.entry(client.0).or_default() += 1;
            clients.retain(|(source, _), (refusals, _)| {
                *dropped.entry(*source).or_default() += 1;
                *refusals -= 1;
                *refusals > 0
            });
        }
        if minute < self.first_unsent.load(Relaxed) {
            self.mark_unsent(minute);
        }
    }

    /// The minutes that are kept.
    pub fn minutes(&self) -> RangeInclusive<u64> {
        let now = self.clock.unix_time() / MINUTE;
        now.saturating_sub(MINUTES - 1)..=now
    }

    /// At most `count` of the minute's clients, the most refused first, and then each namespace's total.
    pub fn most_refused(&self, minute: u64, count: usize) -> Vec<RefusedClient> {
        let (mut all, mut totals) = (Vec::new(), HashMap::<Source, u64>::default());
        for stripe in self.stripes.each() {
            for (_, summary) in stripe.minutes.iter().filter(|(it, _)| *it == minute) {
                all.extend(summary.clients.iter().map(|(client, count)| (*client, count.clone())));
                let counted =
                    summary.clients.iter().map(|((source, _), (refusals, _))| (source, refusals));
                for (source, refusals) in counted.chain(&summary.dropped) {
                    *totals.entry(*source).or_default() += refusals;
                }
            }
        }
        all.sort_unstable_by_key(|(_, (refusals, _))| std::cmp::Reverse(*refusals));
        let clients = all.into_iter().take(count).map(
            |(((namespace, is_shadow), key), (refusals, plain))| {
                let key = namespace.key_text(&key).as_str().to_owned();
                RefusedClient { minute, key, is_shadow, refusals, plain: plain.map(Into::into) }
            },
        );
        let totals = totals.into_iter().map(|((namespace, is_shadow), refusals)| RefusedClient {
            minute,
            key: namespace.name().to_string(),
            is_shadow,
            refusals,
            plain: None,
        });
        clients.chain(totals).collect()
    }

    /// What other instances are told of the minute.
    pub fn list(&self, minute: u64) -> String {
        let mut list = String::new();
        for RefusedClient { key, is_shadow, refusals, plain, .. } in
            self.most_refused(minute, LISTED)
        {
            let mark = if is_shadow { SHADOW_MARK } else { "" };
            let _ = writeln!(list, "{refusals} {mark}{key} {}", plain.unwrap_or_default());
        }
        list
    }

    /// `now` is in Unix milliseconds.
    pub fn note_stores_time(&self, now: u64) {
        let ahead = now.cast_signed() - (self.clock.unix_time() / 1_000_000).cast_signed();
        self.skew.store((ahead + 30_000).div_euclid(60_000), Relaxed);
    }

    /// Minutes are named by the store's clock, so that instances whose own clocks differ agree.
    pub fn key(&self, root: &str, minute: u64) -> String {
        format!("{root}refused.{}", minute.saturating_add_signed(self.skew.load(Relaxed)))
    }

    /// As [`minutes`](Self::minutes). Another instance may be in the next one already.
    pub fn minutes_elsewhere(&self) -> RangeInclusive<u64> {
        let (first, last) = self.minutes().into_inner();
        first..=last + 1
    }

    /// The minutes that have changed since this was last called.
    pub fn take_unsent(&self) -> RangeInclusive<u64> {
        let (first, kept) = (self.first_unsent.swap(u64::MAX, Relaxed), self.minutes());
        first.max(*kept.start())..=*kept.end()
    }

    pub fn mark_unsent(&self, minute: u64) {
        self.first_unsent.fetch_min(minute, Relaxed);
    }
}

impl RefusedClient {
    /// Reads a line of a [list](RefusalCounts::list).
    pub fn parse(minute: u64, line: &str) -> Option<Self> {
        let mut words = line.splitn(3, ' ');
        let (refusals, key) = (words.next()?.parse().ok()?, words.next()?);
        let (is_shadow, key) =
            (key.starts_with(SHADOW_MARK), key.trim_start_matches(SHADOW_MARK).to_owned());
        let plain = words.next().filter(|plain| !plain.is_empty()).map(Into::into);
        Some(Self { minute, key, is_shadow, refusals, plain })
    }
}

fn printable(key: &str) -> Box<str> {
    let mut characters = key.chars().map(|it| if it.is_control() { '\u{fffd}' } else { it });
    let mut text: String = characters.by_ref().take(LONGEST_PLAIN_KEY).collect();
    text.extend(characters.next().map(|_| '…'));
    text.into()
}
