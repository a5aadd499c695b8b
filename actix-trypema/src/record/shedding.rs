//! The suppressed strategy: between the limit and the hard limit, a share of requests is shed that grows
//! with the load offered. An archive works that share out. Without one, this does as Trypema does.
#![expect(
    clippy::cast_possible_truncation,
    clippy::cast_precision_loss,
    clippy::cast_sign_loss,
    reason = "Trypema and Lua work in floats"
)]

use super::{
    ledger::Entry,
    open::OpenRecord,
    operation::Spend,
    outcome::Details,
    quota::Quota,
    series::{Kind, Series},
};
use crate::clock::{Nanos, SECOND};

/// The load offered to one window.
#[derive(Clone, Copy)]
pub struct Load(pub u32);

impl Load {
    fn length(self) -> Nanos {
        u64::from(self.0) * SECOND
    }

    /// It matters only between the limit and a higher hard limit, and to an archive.
    fn is_kept(open: &OpenRecord<'_>) -> bool {
        open.config.hard_limit_factor > 1.0 || open.archive.is_some()
    }

    /// For a cost that an archive has been offered, and so has counted itself.
    pub fn note(self, open: &mut OpenRecord<'_>, amount: u64) {
        if Self::is_kept(open) {
            let entry = Entry { expires: open.now.steady + self.length(), amount };
            let width = open.config.bucket_width(self.0);
            open.current_or_new(Kind::OFFERED.of(self.0)).add(entry, width);
        }
    }

    pub fn add(self, open: &mut OpenRecord<'_>, amount: u64) {
        self.note(open, amount);
        if let Some(archive) = open.archive {
            archive.add_load(self.0, amount);
        }
    }

    /// An archive cannot take a cost out of the load, so there it stays.
    pub fn refund(self, open: &mut OpenRecord<'_>, charged_at: Nanos, amount: u64) {
        let charge = Entry { expires: charged_at + self.length(), amount };
        let (width, has_archive) = (open.config.bucket_width(self.0), open.archive.is_some());
        if let Some(load) = open.current(Kind::OFFERED.of(self.0)).filter(|_| !has_archive) {
            load.remove(charge, width);
        }
    }

    /// The share to shed, for a client that is within its hard limit.
    fn share(self, open: &mut OpenRecord<'_>, quota: &Quota) -> f64 {
        if let Some(cached) = open.live(Kind::FACTOR.of(self.0)) {
            return cached.amount as f64 / 1e9;
        }
        let offered = open.total(Kind::OFFERED.of(self.0)).max(quota.used);
        if offered >= hard_limit(open, quota) {
            return 1.0;
        }
        if quota.used < quota.capacity() {
            return 0.0;
        }
        let now = open.now.steady;
        let series = |kind: Kind| open.record.get(kind.of(self.0)).filter(|it| it.total() > 0);
        let load = series(Kind::OFFERED);
        let recent = load.into_iter().flat_map(Series::entries).rev();
        let recent = recent.take_while(|entry| entry.expires + SECOND >= now + self.length());
        let last_second = recent.map(|entry| entry.amount).sum::<u64>() as f64;
        let seconds = f64::from(self.0);
        let pace = (offered as f64 / seconds).max(last_second);
        let share = 1.0 - quota.capacity() as f64 / seconds / pace;
        let oldest = load.or(series(Kind::SUPPRESSED)).map_or(now, |it| it.oldest().expires);
        let expires = oldest.min(now + open.config.factor_lifetime);
        open.put(Kind::FACTOR.of(self.0), expires, (share * 1e9) as u64);
        share
    }
}

/// Trypema cuts it down in the same way.
fn hard_limit(open: &OpenRecord<'_>, quota: &Quota) -> u64 {
    ((quota.capacity() as f64 + 0.001) * open.config.hard_limit_factor) as u64
}

/// Admits or sheds a cost that is past a limit, and returns whether it is admitted.
///
/// One window decides for all, so that a shed request spends none: the longest that is past its hard
/// limit, or else the longest that is past its limit, which sheds the most.
pub fn offer(open: &mut OpenRecord<'_>, details: &mut Details, spend: Spend) -> bool {
    let demand = |quota: &Quota| quota.used + quota.needs(spend.cost);
    let last_window_over = |limit: &dyn Fn(&Quota) -> u64| {
        details.quotas.iter().rposition(|it| it.rule.kind.is_window() && demand(it) > limit(it))
    };
    let past_hard_limit = last_window_over(&|quota| hard_limit(open, quota));
    let Some(index) = past_hard_limit.or(last_window_over(&Quota::capacity)) else { return true };
    let quota = details.quotas[index];
    if past_hard_limit.is_none() && demand(&quota) == hard_limit(open, &quota) {
        return true;
    }
    let load = Load(quota.rule.kind.seconds());
    let offered = open.archive.map(|it| it.offer(load.0, quota.capacity(), quota.used, spend.cost));
    let (is_admitted, share) = match offered {
        _ if past_hard_limit.is_some() => (false, Some(1.0)),
        Some(answer) => answer,
        None => {
            let share = load.share(open, &quota);
            (f64::from(spend.draw) >= share, Some(share))
        }
    };
    details.factor = share;
    details.offered_to = Some(index);
    if !is_admitted {
        load.note(open, spend.cost);
    }
    is_admitted
}
