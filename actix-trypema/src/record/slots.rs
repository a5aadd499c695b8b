//! The requests that are running. Each instance has a count of its own, which lapses unless it is
//! renewed, so that the slots of a killed instance come free.

use super::{
    open::OpenRecord,
    series::{Kind, SeriesId},
};
use crate::clock::{Nanos, SECOND};

const LIFETIME: Nanos = 20 * SECOND;

#[derive(Clone, Copy)]
pub struct Slots;

impl Slots {
    fn own_id(open: &OpenRecord<'_>) -> SeriesId {
        Kind::INSTANCE_SLOTS.of(open.config.instance.unwrap_or(0))
    }

    /// On all instances.
    pub fn used(open: &OpenRecord<'_>) -> u64 {
        let now = open.now.steady;
        open.record.sum(|series| match series.kind {
            _ if series.newest.expires <= now => 0,
            Kind::INSTANCE_SLOTS => series.newest.amount,
            Kind::REQUEST_SLOTS => series.entries().count() as u64,
            _ => 0,
        })
    }

    /// Changes and renews the caller's count.
    pub fn change(open: &mut OpenRecord<'_>, change: impl FnOnce(u64) -> u64) {
        let id = Self::own_id(open);
        match change(open.live(id).map_or(0, |own| own.amount)) {
            0 => open.record.end(id),
            count => open.put(id, open.now.steady + open.config.lifetime(LIFETIME), count),
        }
    }
}
