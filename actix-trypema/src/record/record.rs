use smallvec::SmallVec;

use super::{
    ledger::Entry,
    series::{Kind, Series, SeriesId},
};
use crate::clock::Nanos;

/// All that a store knows of one client of one namespace.
///
/// Most clients have one series, and never allocate. One that has expired stays until it is tidied away.
#[derive(Clone, Default)]
pub struct Record {
    /// It has the default id, which no series has, while the record is empty.
    first: Series,
    rest: Option<Box<SmallVec<[Series; 2]>>>,
}

impl Record {
    pub fn is_empty(&self) -> bool {
        self.first.id() == SeriesId::default()
    }

    /// The record's only series, unless it has several.
    pub fn only(&self) -> Option<&Series> {
        self.rest.is_none().then_some(&self.first)
    }

    /// The first series, and the others.
    fn parts(&self) -> (&Series, &[Series]) {
        (&self.first, self.rest.as_deref().map_or(&[], |rest| rest))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Series> {
        let (first, rest) = self.parts();
        std::iter::once(first).chain(rest)
    }

    #[inline(always)]
    pub fn sum(&self, amount: impl Fn(&Series) -> u64) -> u64 {
        let (first, rest) = self.parts();
        amount(first) + rest.iter().map(&amount).sum::<u64>()
    }

    /// Even if that series has expired.
    #[inline(always)]
    pub fn has_kind(&self, is_it: impl Fn(Kind) -> bool) -> bool {
        let (first, rest) = self.parts();
        is_it(first.kind) || rest.iter().any(|series| is_it(series.kind))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Series> {
        let rest = self.rest.as_deref_mut().map_or(&mut [][..], |rest| rest);
        std::iter::once(&mut self.first).chain(rest)
    }

    #[inline(always)]
    pub fn get(&self, id: SeriesId) -> Option<&Series> {
        if self.first.is(id) {
            return Some(&self.first);
        }
        self.rest.as_deref()?.iter().find(|series| series.is(id))
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: SeriesId) -> Option<&mut Series> {
        if self.first.is(id) {
            return Some(&mut self.first);
        }
        self.rest.as_deref_mut()?.iter_mut().find(|series| series.is(id))
    }

    /// The series, which is added empty if the record lacks it.
    #[inline(always)]
    pub fn series(&mut self, id: SeriesId) -> &mut Series {
        if self.first.is(id) {
            return &mut self.first;
        }
        match self.parts().1.iter().position(|series| series.is(id)) {
            Some(index) => &mut self.rest.get_or_insert_default()[index],
            None => self.push(id),
        }
    }

    #[inline(never)]
    fn push(&mut self, id: SeriesId) -> &mut Series {
        let new = Series { window: id.window, kind: id.kind, ..Series::default() };
        if self.is_empty() {
            self.first = new;
            return &mut self.first;
        }
        let rest = self.rest.get_or_insert_default();
        let index = rest.len();
        rest.reserve_exact(1);
        rest.push(new);
        &mut rest[index]
    }

    /// The newest entry of a series, unless it has expired.
    #[inline(always)]
    pub fn live(&self, id: SeriesId, now: Nanos) -> Option<Entry> {
        self.get(id).map(|series| series.newest).filter(|entry| entry.expires > now)
    }

    /// Has the series expire at once.
    pub fn end(&mut self, id: SeriesId) {
        if let Some(series) = self.get_mut(id) {
            series.set(Entry::default());
        }
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&mut Series) -> bool) {
        let keeps_first = self.is_empty() || keep(&mut self.first);
        if let Some(rest) = &mut self.rest {
            rest.retain(&mut keep);
        }
        if !keeps_first {
            let next = self.rest.as_mut().filter(|rest| !rest.is_empty());
            self.first = next.map(|rest| rest.remove(0)).unwrap_or_default();
        }
        self.rest.take_if(|rest| rest.is_empty());
    }

    /// The sizes of the allocations that hold its series.
    pub fn allocations(&self) -> [usize; 2] {
        let Some(rest) = &self.rest else { return [0; 2] };
        let spilled = if rest.spilled() { rest.capacity() * size_of::<Series>() } else { 0 };
        [size_of_val(&**rest), spilled]
    }
}
