//! A new connection, and what it shows of the other end: how far away it is, and whether it shards.

use std::time::{Duration, Instant};

use redis::{Pipeline, RedisResult, Value};

use crate::store::redis::connect::{Connection, Connector, in_time, ping};

/// On a longer round trip than this, more calls go out, so that none waits for another's answer.
const SHORT_ROUND_TRIP: Duration = Duration::from_micros(500);
/// Those calls carry no more than Redis can do within a round trip, at this much for a job.
const TIME_A_JOB: Duration = Duration::from_micros(5);
const TIME_TO_MEASURE: Duration = Duration::from_millis(50);
/// A shard with a tenth of the keys gets none of this many once in a million times.
const PROBE_KEYS: usize = 128;
/// The other keys are not declared, so that no proxy is given another shard's. A proxy may have a cluster
/// behind it, where once a script has crossed hash slots, Valkey 9.1 fails every later one. So the script
/// goes on only if it has been told that there is none.
const PROBE: &str = "
local refusal = redis.pcall('CLUSTER', 'SLOTS').err or ''
if not (refusal:find('cluster support disabled') or refusal:lower():find('unknown')) then return 0 end
for _, value in ipairs(redis.call('MGET', unpack(ARGV))) do if not value then return 0 end end
for _, key in ipairs(ARGV) do redis.call('SET', key, '', 'PX', '1') end
return 1";

pub(super) struct Link {
    pub connection: Connection,
    /// The shortest that has been seen.
    pub round_trip: Duration,
    /// The connector's [`moves`](Connector::moves) when it was dialled.
    pub moves: u64,
    /// `None` if it was not asked.
    pub layout: Option<Layout>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Layout {
    /// One script can reach every key.
    Whole,
    Sharded,
    /// It cannot be written to for now, and must be taken to be sharded.
    Unknown,
}

impl Link {
    /// With a `root`, it writes keys under that to find the layout.
    pub async fn dial(connector: Connector, root: Option<String>) -> RedisResult<Self> {
        let (moves, mut connection) = (connector.moves(), connector.dial().await?);
        let round_trip = in_time(round_trip(&mut connection)).await?;
        let layout = match root {
            Some(root) => Some(in_time(layout(&mut connection, &root)).await?),
            None => None,
        };
        Ok(Self { connection, round_trip, moves, layout })
    }

    /// Whether another call may join those that carry `jobs`, of which the oldest went out at `sent`.
    /// None may once answers are overdue, so that a stalled Redis is not sent more.
    pub fn has_room(&self, jobs: usize, sent: Instant) -> bool {
        let distance = self.round_trip.saturating_sub(SHORT_ROUND_TRIP);
        (jobs as u128) < distance.as_micros() / TIME_A_JOB.as_micros()
            && sent.elapsed() < 8 * self.round_trip
    }
}

/// A busy machine can make a near server seem far, so this tries several times.
async fn round_trip(connection: &mut Connection) -> RedisResult<Duration> {
    let (start, mut shortest) = (Instant::now(), Duration::MAX);
    while shortest > SHORT_ROUND_TRIP && start.elapsed() < TIME_TO_MEASURE {
        let asked = Instant::now();
        match connection.send(&ping()).await?.pop() {
            Some(Value::ServerError(error)) if error.code() == "NOAUTH" => return Err(error.into()),
            _ => shortest = shortest.min(asked.elapsed()),
        }
    }
    Ok(shortest)
}

/// Some proxies route a script by its first key and check no other, and they may pass any question
/// about themselves on to a server. So this writes keys one by one, and sees if one script finds all.
async fn layout(connection: &mut Connection, root: &str) -> RedisResult<Layout> {
    let key = |_| format!("{root}probe.{:016x}", rand::random::<u64>());
    let (keys, mut commands) = ((0..PROBE_KEYS).map(key).collect::<Vec<_>>(), Pipeline::new());
    for key in &keys {
        commands.cmd("SET").arg(key).arg("").arg("PX").arg(2000);
    }
    let mut replies = connection.send(commands.cmd("MGET").arg(&keys)).await?;
    if !replies.iter().any(|reply| matches!(reply, Value::ServerError(_))) {
        let mut probe = Pipeline::new();
        replies =
            connection.send(probe.cmd("EVAL").arg(PROBE).arg(1).arg(&keys[0]).arg(&keys)).await?;
    }
    let will_pass = |reply: &Value| {
        matches!(reply, Value::ServerError(error)
            if matches!(error.code(), "OOM" | "READONLY" | "LOADING" | "BUSY" | "MISCONF" | "NOREPLICAS"))
    };
    Ok(match replies[..] {
        [Value::Int(1)] => Layout::Whole,
        _ if replies.iter().any(will_pass) => Layout::Unknown,
        _ => Layout::Sharded,
    })
}
