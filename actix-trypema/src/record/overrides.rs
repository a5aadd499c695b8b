//! A client's own limits, each for the windows of one length.

use super::{bucket::Bucket, open::OpenRecord, series::Kind};
use crate::clock::Nanos;

/// When an override expires: 2^53 microseconds, which stands for never.
const FOREVER: Nanos = 1000 << 53;

#[inline(always)]
pub fn get(open: &OpenRecord<'_>, window: u32) -> Option<u64> {
    open.live(Kind::OVERRIDE.of(window)).map(|it| it.amount)
}

/// An override of 0 refuses everything, whatever its window.
pub fn any_is_zero(open: &OpenRecord<'_>) -> bool {
    open.record.iter().any(|series| series.kind == Kind::OVERRIDE && series.newest.amount == 0)
}

pub fn set(open: &mut OpenRecord<'_>, window: u32, limit: u64) {
    open.put(Kind::OVERRIDE.of(window), FOREVER, limit);
    // At its old rate, the bucket would be full by the client's next request.
    Bucket::new(window, limit).update(open);
}

pub fn clear(open: &mut OpenRecord<'_>) {
    open.record.retain(|series| series.kind != Kind::OVERRIDE);
}
