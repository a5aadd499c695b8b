//! Time zones. Without the feature `time-zones`, there are only fixed offsets.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Zone {
    /// This many minutes ahead of UTC.
    Offset(i16),
    /// Its index in the table of those that have been named.
    #[cfg(feature = "time-zones")]
    Named(u16),
}

impl Zone {
    pub const UTC: Self = Self::Offset(0);

    /// By its IANA name, in any letter case.
    pub fn named(name: &str) -> Result<Self, &'static str> {
        match name {
            _ if name.eq_ignore_ascii_case("utc") => Ok(Self::UTC),
            #[cfg(feature = "time-zones")]
            _ => known::find(name).map(Self::Named),
            #[cfg(not(feature = "time-zones"))]
            _ => Err("a time zone other than `utc` needs the feature `time-zones`"),
        }
    }

    /// What the zone's clocks show at that Unix time, in seconds since they showed 1970.
    pub fn to_local(self, time: i64) -> i64 {
        match self {
            Self::Offset(minutes) => time + 60 * i64::from(minutes),
            #[cfg(feature = "time-zones")]
            Self::Named(index) => known::to_local(index, time).unwrap_or(time),
        }
    }

    /// The inverse. A time that the clocks skip is put off by as much as they skip, and one that they
    /// repeat is the first of the two.
    pub fn to_unix(self, local: i64) -> i64 {
        match self {
            Self::Offset(minutes) => local - 60 * i64::from(minutes),
            #[cfg(feature = "time-zones")]
            Self::Named(index) => known::to_unix(index, local).unwrap_or(local),
        }
    }

    /// Its name, or else its offset.
    pub fn spelling(self) -> Result<&'static str, i16> {
        match self {
            Self::Offset(minutes) => Err(minutes),
            #[cfg(feature = "time-zones")]
            Self::Named(index) => known::name(index).ok_or(0),
        }
    }
}

#[cfg(feature = "time-zones")]
mod known {
    use std::sync::{LazyLock, Mutex};

    use jiff::{
        Timestamp,
        tz::{Offset, TimeZone, TimeZoneDatabase},
    };

    use crate::sync::{OnceArray, lock};

    static ZONES: LazyLock<OnceArray<TimeZone>> = LazyLock::new(OnceArray::default);

    /// The zones are built in, so that all instances of one build agree whatever their systems have.
    pub fn find(name: &str) -> Result<u16, &'static str> {
        static NUMBERS: LazyLock<Mutex<foldhash::HashMap<String, u16>>> =
            LazyLock::new(Mutex::default);
        const UNKNOWN: &str = "the time zone is not known; write a name such as `Europe/Berlin`";
        let (name, mut numbers) = (name.to_ascii_lowercase(), lock(&NUMBERS));
        if let Some(&number) = numbers.get(&name) {
            return Ok(number);
        }
        let zone = TimeZoneDatabase::bundled().get(&name).ok().filter(|it| !it.is_unknown());
        let zone = zone.ok_or(UNKNOWN)?;
        let number = u16::try_from(numbers.len()).map_err(|_| UNKNOWN)?;
        ZONES.cell(number.into()).get_or_init(|| zone);
        numbers.insert(name, number);
        Ok(number)
    }

    pub fn to_local(index: u16, time: i64) -> Option<i64> {
        let offset = ZONES.get(index.into())?.to_offset(Timestamp::from_second(time).ok()?);
        Some(time + i64::from(offset.seconds()))
    }

    pub fn to_unix(index: u16, local: i64) -> Option<i64> {
        let civil = Offset::UTC.to_datetime(Timestamp::from_second(local).ok()?);
        Some(ZONES.get(index.into())?.to_timestamp(civil).ok()?.as_second())
    }

    pub fn name(index: u16) -> Option<&'static str> {
        ZONES.get(index.into())?.iana_name()
    }
}
