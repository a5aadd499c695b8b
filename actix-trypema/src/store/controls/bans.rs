//! The banned ranges of addresses.
//!
//! Nearly all requests come from addresses that are not banned. A Bloom filter tells most of those so
//! without a lock, and only the rest are looked up in the list.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, Ipv6Addr},
    sync::{
        OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard,
        atomic::{
            AtomicU64, AtomicUsize,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    time::Duration,
};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use crate::{
    clock::{Clock, Nanos, nanos},
    error::MAX_BANS,
};

/// The filter has two to the power of this many bits.
const FILTER_BITS: u32 = 21;
const FILTER_WORDS: usize = 1 << (FILTER_BITS - 6);
/// The filter marks a range by its prefix, cut down to a multiple of this many bits.
const STEP: u8 = 4;

pub struct Bans {
    clock: Clock,
    /// For IPv4 and IPv6: a bit for each length of prefix, in steps, that the filter has a mark of.
    levels: [AtomicU64; 2],
    filter: OnceLock<Box<[AtomicU64]>>,
    list: RwLock<List>,
    /// New bans that are on their way to the backend.
    pending: AtomicUsize,
}

#[derive(Default)]
struct List {
    /// When each ends. Some may have ended.
    ends: BTreeMap<Prefix, Nanos>,
    /// The families and lengths of its prefixes.
    lengths: Vec<(bool, u8)>,
    /// How many changes there have been since the filter was last built.
    changes: usize,
}

/// A range. Those within it follow it directly in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Prefix {
    is_v6: bool,
    /// An IPv4 address is in the highest bits.
    bits: u128,
    len: u8,
}

/// Keeps room in the list for a ban, until it is dropped.
pub struct Room<'a>(&'a AtomicUsize);

impl Bans {
    pub fn new(clock: Clock) -> Self {
        let (levels, filter, list, pending) = Default::default();
        Self { clock, levels, filter, list, pending }
    }

    /// While this is false, nobody need find a request's address.
    #[inline]
    pub fn any(&self) -> bool {
        self.levels[0].load(Relaxed) | self.levels[1].load(Relaxed) != 0
    }

    /// What is left of the longest ban on the client. An IPv6 client is a network, and a ban on any
    /// part of that is a ban on the client.
    #[inline]
    pub fn on(&self, client: IpNet) -> Option<Duration> {
        let client = Prefix::of(client);
        let mut levels = self.levels[usize::from(client.is_v6)].load(Acquire);
        let filter = self.filter.get()?;
        while levels != 0 {
            let len = STEP * u8::try_from(levels.trailing_zeros()).ok()?;
            let (word, bit) = client.mark(len);
            if len > client.len || filter[word].load(Relaxed) & bit != 0 {
                return self.look_up(client);
            }
            levels &= levels - 1;
        }
        None
    }

    #[inline(never)]
    fn look_up(&self, client: Prefix) -> Option<Duration> {
        let list = self.read();
        let lengths = list.lengths.iter().filter(|it| it.0 == client.is_v6 && it.1 < client.len);
        let around = lengths.filter_map(|&(_, len)| list.ends.get(&client.cut(len)));
        let within = list.ends.range(client..).take_while(|(it, _)| it.cut(client.len) == client);
        self.left(*around.chain(within.map(|(_, ends)| ends)).max()?)
    }

    /// A length of zero lifts the ban. Returns whether the range was banned.
    pub fn set(&self, range: IpNet, length: Duration) -> bool {
        let (mut list, prefix) = (self.write(), Prefix::of(range));
        let before = if length.is_zero() {
            list.ends.remove(&prefix)
        } else {
            list.note_length(prefix);
            let (word, bit) = prefix.mark(prefix.level() * STEP);
            self.filter()[word].fetch_or(bit, Relaxed);
            self.levels[usize::from(prefix.is_v6)].fetch_or(1 << prefix.level(), Release);
            list.ends.insert(prefix, self.clock.now() + nanos(length))
        };
        list.changes += 1;
        if list.ends.is_empty() || list.changes > 64 + list.ends.len() / 2 {
            self.tidy(&mut list);
        }
        before.and_then(|ends| self.left(ends)).is_some()
    }

    #[cfg(feature = "redis")]
    pub fn replace(&self, all: Vec<(IpNet, Duration)>) {
        let now = self.clock.now();
        let ends = all.into_iter().map(|(range, left)| (Prefix::of(range), now + nanos(left)));
        let (ends, mut list) = (ends.collect(), self.write());
        list.ends = ends;
        self.tidy(&mut list);
    }

    /// Those in force, in the order of their addresses, with what is left of each.
    pub fn list(&self) -> Vec<(IpNet, Duration)> {
        let (list, now) = (self.read(), self.clock.now());
        let live = list.ends.iter().filter(|(_, ends)| **ends > now);
        live.map(|(prefix, ends)| (prefix.range(), Duration::from_nanos(ends - now))).collect()
    }

    /// `None` if the range is new, and the list is full.
    pub fn reserve(&self, range: IpNet) -> Option<Room<'_>> {
        let (mut list, others) = (self.write(), self.pending.fetch_add(1, Relaxed));
        let room = Room(&self.pending);
        let fits = |list: &List| {
            list.ends.len() + others < MAX_BANS || list.ends.contains_key(&Prefix::of(range))
        };
        if !fits(&list) {
            let now = self.clock.now();
            list.ends.retain(|_, ends| *ends > now);
        }
        fits(&list).then_some(room)
    }

    /// Forgets the bans that have ended, and builds the filter anew. The marks of the others stay set
    /// throughout.
    fn tidy(&self, list: &mut List) {
        let now = self.clock.now();
        list.ends.retain(|_, ends| *ends > now);
        (list.lengths, list.changes) = Default::default();
        let (mut words, mut levels) = (vec![0; FILTER_WORDS], [0; 2]);
        for prefix in list.ends.keys().copied().collect::<Vec<_>>() {
            list.note_length(prefix);
            let (word, bit) = prefix.mark(prefix.level() * STEP);
            words[word] |= bit;
            levels[usize::from(prefix.is_v6)] |= 1 << prefix.level();
        }
        if !list.ends.is_empty() {
            self.filter().iter().zip(words).for_each(|(word, bits)| word.store(bits, Relaxed));
        }
        self.levels.iter().zip(levels).for_each(|(level, bits)| level.store(bits, Release));
    }

    fn left(&self, ends: Nanos) -> Option<Duration> {
        ends.checked_sub(self.clock.now()).filter(|left| *left > 0).map(Duration::from_nanos)
    }

    fn filter(&self) -> &[AtomicU64] {
        self.filter.get_or_init(|| (0..FILTER_WORDS).map(|_| AtomicU64::new(0)).collect())
    }

    fn read(&self) -> RwLockReadGuard<'_, List> {
        self.list.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, List> {
        self.list.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl List {
    fn note_length(&mut self, prefix: Prefix) {
        if !self.lengths.contains(&(prefix.is_v6, prefix.len)) {
            self.lengths.push((prefix.is_v6, prefix.len));
        }
    }
}

impl Prefix {
    #[inline]
    fn of(range: IpNet) -> Self {
        let (is_v6, bits) = match range {
            IpNet::V4(range) => (false, u128::from(range.addr().to_bits()) << 96),
            IpNet::V6(range) => (true, range.addr().to_bits()),
        };
        Self { is_v6, bits, len: range.prefix_len() }
    }

    fn range(self) -> IpNet {
        if self.is_v6 {
            return Ipv6Net::new_assert(Ipv6Addr::from_bits(self.bits), self.len).into();
        }
        Ipv4Net::new_assert(Ipv4Addr::from_bits((self.bits >> 96) as u32), self.len).into()
    }

    /// The range of that length which it starts in.
    fn cut(self, len: u8) -> Self {
        Self { bits: self.bits & !u128::MAX.unbounded_shr(len.into()), len, ..self }
    }

    /// The length that it is marked by, in steps. That is at most 64 bits, the usual size of an IPv6
    /// client, which must find the mark of a ban on one of its addresses.
    fn level(self) -> u8 {
        self.len.min(64) / STEP
    }

    /// The filter's word and bit for its first `len` bits.
    #[inline]
    fn mark(self, len: u8) -> (usize, u64) {
        let prefix = ((self.bits >> 64) as u64).unbounded_shr(64 - u32::from(len));
        let salted = prefix ^ u64::from(len) << 56;
        let place = salted.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - FILTER_BITS);
        ((place >> 6) as usize, 1 << (place & 63))
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
