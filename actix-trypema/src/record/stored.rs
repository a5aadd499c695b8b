//! The windows that a record has, for a client whose plan is not known.

use super::{
    counter::read_all,
    open::OpenRecord,
    operation::Action,
    quota::Quota,
    series::{Kind, Series},
    totals,
};
use crate::{
    clock::{Nanos, SECOND},
    limit::{Anchor, Rule, RuleKind, Strategy},
};

/// A quota for each length of window that has a count or an override, shortest first. Their rules are
/// marked as given, since the record knows no limit but an override.
pub fn stored_quotas(open: &mut OpenRecord<'_>, strategy: Strategy) -> Vec<Quota> {
    let now = open.now;
    let mut live: Vec<_> =
        open.record.iter().filter(|it| it.newest.expires > now.of(it.kind)).collect();
    // Of a length's series, the first tells most about its rule.
    live.sort_by_key(|it| {
        (it.kind == Kind::OVERRIDE, it.kind != Kind::MONTH_TOTAL, it.kind == Kind::HELD_TOKENS)
    });
    let mut rules: Vec<_> = live.into_iter().filter_map(rule_of).collect();
    rules.sort_by_key(|rule| rule.kind.seconds());
    rules.dedup_by_key(|rule| rule.kind.seconds());
    Quota::each(&rules, &[])
        .map(|quota| read_all(open, quota, strategy, &Action::Inspect))
        .collect()
}

fn rule_of(series: &Series) -> Option<Rule> {
    let (seconds, newest) = (series.window, series.newest);
    let turning = |end: Nanos| Anchor::at(end / SECOND);
    let in_months = |anchor| {
        [RuleKind::Month(anchor), RuleKind::Year(anchor)]
            .into_iter()
            .find(|it| it.seconds() == seconds)
    };
    let (kind, limit) = match series.kind {
        Kind::ABSOLUTE | Kind::SUPPRESSED => (RuleKind::Sliding(seconds), None),
        Kind::BUCKET => (RuleKind::Bucket(seconds, 0), Some(newest.amount)),
        Kind::HELD_TOKENS => (RuleKind::Bucket(seconds, 0), None),
        Kind::CALENDAR => {
            let anchor = turning(newest.expires);
            (in_months(anchor).unwrap_or(RuleKind::Calendar(seconds, anchor)), None)
        }
        Kind::MONTH_TOTAL | Kind::EARLIER_TOTAL => {
            (RuleKind::Month(turning(totals::month_end(newest))), None)
        }
        Kind::OVERRIDE => (in_months(Anchor::UTC).unwrap_or(RuleKind::Sliding(seconds)), None),
        _ => return None,
    };
    Some(Rule { kind, limit, is_given: true })
}
