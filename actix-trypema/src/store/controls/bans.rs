//! The banned ranges of addresses.
//!
//! Nearly all requests come from addresses that are not banned. A Bloom filter tells most of those so
//! without a lock, and only the rest are looked up in the list.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{Ipv4Addr, Ipv6Addr},
    sync::{
        OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard,
        atomic::{
            AtomicU64,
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
const FILTER_BITS: u32 = 22;
const FILTER_WORDS: usize = 1 << (FILTER_BITS - 6);
/// The filter marks a range by its prefix, cut down to a multiple of this many bits.
const STEP: u32 = 4;

pub struct Bans {
    clock: Clock,
    /// For IPv4 and IPv6: a bit for each length of prefix, in steps, that the filter has a mark of.
    levels: [AtomicU64; 2],
    filter: OnceLock<Box<[AtomicU64; FILTER_WORDS]>>,
    list: RwLock<List>,
}

#[derive(Default)]
struct List {
    /// When each ends. Some may have ended.
    ends: BTreeMap<Prefix, Nanos>,
    /// No ban ends before this.
    first_end: Nanos,
    /// New bans that are on their way to the backend.
    pending: BTreeSet<Prefix>,
    /// For IPv4 and IPv6: a bit for each length that a prefix has, from 1.
    lengths: [u128; 2],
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
pub struct Room<'a>(&'a Bans, Prefix);

impl Bans {
    pub fn new(clock: Clock) -> Self {
        Self { clock, levels: Default::default(), filter: OnceLock::new(), list: RwLock::default() }
    }

    /// While this is false, nobody need find a request's address.
    pub fn any(&self) -> bool {
        self.levels[0].load(Relaxed) | self.levels[1].load(Relaxed) != 0
    }

    /// What is left of the longest ban on the client. An IPv6 client is a network, and a ban on any
    /// part of that is a ban on the client.
    pub fn on(&self, client: IpNet) -> Option<Duration> {
        let client = Prefix::of(client);
        let mut levels = self.levels[usize::from(client.is_v6)].load(Acquire);
        // The filter cannot tell of ranges that are marked by more bits than the client has.
        let (filter, mut marked) = (self.filter.get()?, levels >> client.level() >> 1);
        marked = marked << client.level() << 1;
        while levels != 0 {
            let level = levels.trailing_zeros();
            let (word, bit) = client.mark(level);
            if filter[word].load(Relaxed) & bit != 0 {
                marked |= 1 << level;
            }
            levels &= levels - 1;
        }
        if marked == 0 { None } else { self.look_up(client, marked) }
    }

    /// `marked` has a bit for each level at which the filter does not rule a ban out.
    #[inline(never)]
    fn look_up(&self, client: Prefix, marked: u64) -> Option<Duration> {
        let list = self.read();
        let lengths = list.lengths[usize::from(client.is_v6)];
        let wider =
            (1..client.len).filter(|len| lengths >> (len - 1) & 1 != 0).map(|len| client.cut(len));
        let around =
            wider.filter(|it| marked >> it.level() & 1 != 0).filter_map(|it| list.ends.get(&it));
        let within = (marked >> client.level() != 0).then(|| list.ends.range(client..));
        let within =
            within.into_iter().flatten().take_while(|(it, _)| it.cut(client.len) == client);
        self.left(*around.chain(within.map(|(_, ends)| ends)).max()?)
    }

    /// A length of zero lifts the ban. Returns whether the range was banned.
    pub fn set(&self, range: IpNet, length: Duration) -> bool {
        let (mut list, prefix) = (self.write(), Prefix::of(range));
        let before = if length.is_zero() {
            list.ends.remove(&prefix)
        } else {
            let (ends, (word, bit)) =
                (self.clock.now() + nanos(length), prefix.mark(prefix.level()));
            list.note(prefix, ends);
            list.pending.remove(&prefix);
            self.filter()[word].fetch_or(bit, Relaxed);
            self.levels[usize::from(prefix.is_v6)].fetch_or(1 << prefix.level(), Release);
            list.ends.insert(prefix, ends)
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
        let (ends, mut list) = (ends.collect::<BTreeMap<_, _>>(), self.write());
        list.pending.retain(|prefix| !ends.contains_key(prefix));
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
        let (mut list, prefix) = (self.write(), Prefix::of(range));
        let is_full = |list: &List| list.ends.len() + list.pending.len() >= MAX_BANS;
        if is_full(&list) && list.first_end <= self.clock.now() {
            self.tidy(&mut list);
        }
        if !list.ends.contains_key(&prefix) {
            (!is_full(&list)).then(|| list.pending.insert(prefix))?;
        }
        Some(Room(self, prefix))
    }

    /// Forgets the bans that have ended, and builds the filter anew. The marks of the others stay set
    /// throughout.
    fn tidy(&self, list: &mut List) {
        let now = self.clock.now();
        list.ends.retain(|_, ends| *ends > now);
        list.lengths = [0; 2];
        list.changes = 0;
        list.first_end = Nanos::MAX;
        let (mut words, mut levels) = (vec![0; FILTER_WORDS], [0; 2]);
        for (prefix, ends) in list.ends.clone() {
            list.note(prefix, ends);
            let (word, bit) = prefix.mark(prefix.level());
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
        let empty = || (0..FILTER_WORDS).map(|_| AtomicU64::new(0)).collect::<Box<_>>().try_into();
        &**self.filter.get_or_init(|| empty().expect("it has that length"))
    }

    fn read(&self) -> RwLockReadGuard<'_, List> {
        self.list.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, List> {
        self.list.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl List {
    fn note(&mut self, prefix: Prefix, ends: Nanos) {
        self.lengths[usize::from(prefix.is_v6)] |= 1 << prefix.len.saturating_sub(1);
        self.first_end = self.first_end.min(ends);
    }
}

impl Prefix {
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
    fn level(self) -> u32 {
        u32::from(self.len.min(64)) / STEP
    }

    /// The filter's word and bit for its first `level` steps.
    fn mark(self, level: u32) -> (usize, u64) {
        // The 1 in front tells prefixes of different lengths apart.
        let prefix = ((self.bits >> 65) as u64 | 1 << 63) >> 63_u32.saturating_sub(STEP * level);
        let mixed = prefix.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let place = mixed >> (64 - FILTER_BITS);
        ((place >> 6) as usize, 1 << (place & 63))
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        self.0.write().pending.remove(&self.1);
    }
}
