//! The lengths that `block_for` is given.

use std::{collections::BTreeSet, sync::Mutex, time::Duration};

use crate::{
    clock::{Nanos, nanos},
    error::ConfigError,
    sync::lock,
};

const MAX_LENGTHS: usize = 16;

/// One `Duration`, or an array, a slice or a `Vec` of them for blocks that grow.
///
/// ```
/// use std::time::Duration;
///
/// let lengths: actix_trypema::BlockLengths = [60, 900, 86_400].map(Duration::from_secs).into();
/// ```
#[derive(Clone, Debug)]
pub struct BlockLengths(pub(crate) Vec<Duration>);

impl From<Duration> for BlockLengths {
    fn from(length: Duration) -> Self {
        Self(vec![length])
    }
}

impl<const N: usize> From<[Duration; N]> for BlockLengths {
    fn from(lengths: [Duration; N]) -> Self {
        Self(lengths.into())
    }
}

impl From<&[Duration]> for BlockLengths {
    fn from(lengths: &[Duration]) -> Self {
        Self(lengths.into())
    }
}

impl From<Vec<Duration>> for BlockLengths {
    fn from(lengths: Vec<Duration>) -> Self {
        Self(lengths)
    }
}

/// A lasting copy of them, if they can be used. Each list is leaked once.
pub(super) fn check(lengths: &[Duration]) -> Result<&'static [Nanos], ConfigError> {
    static KNOWN: Mutex<BTreeSet<&[Nanos]>> = Mutex::new(BTreeSet::new());
    if !(1..=MAX_LENGTHS).contains(&lengths.len()) {
        return Err(ConfigError::Incompatible("`block_for` takes 1 to 16 lengths"));
    }
    lengths.iter().try_for_each(|length| ConfigError::check_duration("block_for", *length))?;
    let (lengths, mut known): (Vec<_>, _) =
        (lengths.iter().copied().map(nanos).collect(), lock(&KNOWN));
    let lasting = known.get(&*lengths).copied().unwrap_or_else(|| lengths.leak());
    known.insert(lasting);
    Ok(lasting)
}
