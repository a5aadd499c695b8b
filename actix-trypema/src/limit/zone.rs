//! Time zones. Without the feature `time-zones`, there is only UTC.

use std::fmt;

/// UTC, or one more than the zone's index in the table of those that have been named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Zone(u16);

impl Zone {
    pub const UTC: Self = Self(0);

    /// By its IANA name, in any letter case.
    pub fn named(name: &str) -> Result<Self, &'static str> {
        if name.eq_ignore_ascii_case("utc") { Ok(Self::UTC) } else { known::find(name) }
    }

    /// What the zone's clocks show at that Unix time, in seconds since they showed 1970.
    pub fn to_local(self, time: i64) -> i64 {
        if self == Self::UTC { time } else { known::to_local(self, time).unwrap_or(time) }
    }

    /// The inverse. A time that the clocks skip is put off by as much as they skip, and one that they
    /// repeat is the first of the two.
    pub fn to_unix(self, local: i64) -> i64 {
        if self == Self::UTC { local } else { known::to_unix(self, local).unwrap_or(local) }
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(known::name(*self).unwrap_or("utc"))
    }
}

#[cfg(feature = "time-zones")]
mod known {
    use std::sync::{LazyLock, Mutex};

    use jiff::{
        Timestamp,
        tz::{Offset, TimeZone, TimeZoneDatabase},
    };

    use super::Zone;
    use crate::sync::{OnceArray, lock};

    static ZONES: LazyLock<OnceArray<TimeZone>> = LazyLock::new(OnceArray::default);

    /// The zones are built in, so that all instances of one build agree whatever their systems have.
    pub fn find(name: &str) -> Result<Zone, &'static str> {
        static NUMBERS: LazyLock<Mutex<foldhash::HashMap<String, u16>>> =
            LazyLock::new(Mutex::default);
        const UNKNOWN: &str = "the time zone is not known; write a name such as `Europe/Berlin`";
        let (name, mut numbers) = (name.to_ascii_lowercase(), lock(&NUMBERS));
        if let Some(&number) = numbers.get(&name) {
            return Ok(Zone(number));
        }
        let zone = TimeZoneDatabase::bundled().get(&name).ok().filter(|it| !it.is_unknown());
        let zone = zone.ok_or(UNKNOWN)?;
        let number = u16::try_from(numbers.len() + 1).map_err(|_| UNKNOWN)?;
        ZONES.cell(number.into()).get_or_init(|| zone);
        numbers.insert(name, number);
        Ok(Zone(number))
    }

    pub fn to_local(zone: Zone, time: i64) -> Option<i64> {
        let offset = ZONES.get(zone.0.into())?.to_offset(Timestamp::from_second(time).ok()?);
        Some(time + i64::from(offset.seconds()))
    }

    pub fn to_unix(zone: Zone, local: i64) -> Option<i64> {
        let civil = Offset::UTC.to_datetime(Timestamp::from_second(local).ok()?);
        Some(ZONES.get(zone.0.into())?.to_timestamp(civil).ok()?.as_second())
    }

    pub fn name(zone: Zone) -> Option<&'static str> {
        ZONES.get(zone.0.into())?.iana_name()
    }
}

#[cfg(not(feature = "time-zones"))]
mod known {
    use super::Zone;

    pub fn find(_: &str) -> Result<Zone, &'static str> {
        Err("a time zone other than `utc` needs the feature `time-zones`")
    }

    pub fn to_local(_: Zone, _: i64) -> Option<i64> {
        None
    }

    pub use self::to_local as to_unix;

    pub fn name(_: Zone) -> Option<&'static str> {
        None
    }
}
