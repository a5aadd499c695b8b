//! The import of stored format v1, which is all that knows its keys.
//!
//! Nothing is imported unless there is a sign of v1: its hash of overrides, its index of a window's
//! clients, or any of its keys in the first page of a scan. A scan then imports every client, and until
//! a scan finds no v1 key, each batch imports its own clients first. So does a batch whose windows have
//! not been looked for yet, so that old counts are in force from the first decision.
//!
//! Old keys are copied and not moved, as instances of the old version may still enforce them. What was
//! copied is noted beside them, so nothing is imported twice, and all of it is given a time to live.

use std::{sync::LazyLock, time::Duration};

use redis::{Cmd, Pipeline, RedisError, RedisResult, Value, cmd};
use tokio::{sync::watch, time::sleep};

use super::{
    connect::Connection,
    lua::LuaScript,
    script::{RECORD, START},
    transport::{Prelude, Router},
};
use crate::{
    error::redis_code,
    limit::Strategy,
    store::{remote::Order, settings::Settings},
};

const LUA: &str = r"
local key, block, seen_block, overrides, seen_overrides, counts, shed, seen_counts = spread(KEYS)
local field, seconds, is_suppressed = ARGV[1], tonumber(ARGV[2]), ARGV[3] == 'suppressed'
local base, notes, last = seconds * 256, {}, nil
if not pcall(open, redis.call('MGET', key)[1]) then open(false) end

local function hash(name)
  local flat, values = redis.call('HGETALL', name), {}
  for i = 1, #flat, 2 do values[flat[i]] = tonumber(flat[i + 1]) end
  return values
end

local function merge(id, list)
  local packed, sum = entries(id), 0
  for at = 1, #packed, ENTRY_SIZE do list[#list + 1] = { unpack(ENTRY, packed, at) } end
  table.sort(list, function(a, b) return a[1] < b[1] end)
  for i, entry in ipairs(list) do
    local amount = min(entry[2], 4 * MAX_COUNT - sum)
    list[i], sum = pack(ENTRY, entry[1], amount), sum + amount
  end
  set_entries(id, table.concat(list), sum)
end

local declined, seen, admitted, offered = hash(shed), hash(seen_counts), {}, {}
for start, count in pairs(hash(counts)) do
  local left = min(start * 1000 - wall, 0) + seconds * 1e6 + 1000
  if left > 0 then
    last = max(last or 0, left)
    for list, amount in pairs({ [admitted] = count - (declined[start] or 0), [offered] = count }) do
      local name = list == admitted and start or start .. ':offered'
      if amount > (seen[name] or 0) and (list == admitted or is_suppressed) then
        list[#list + 1] = { now + left, amount - (seen[name] or 0) }
        notes[#notes + 1] = { 'HSET', seen_counts, name, string.format('%d', amount) }
      end
    end
  end
end
if #admitted > 0 then merge(base + (is_suppressed and SUPPRESSED or ABSOLUTE), admitted) end
if #offered > 0 then merge(base + OFFERED, offered) end

local wait = redis.call('PTTL', block)
if wait > 0 and redis.call('PTTL', seen_block) < 0 then
  if not record[BLOCK] then put(BLOCK, now + wait * 1000, redis.call('MGET', block)[1] * 1000) end
  notes[#notes + 1] = { 'SET', seen_block, '1', 'PX', string.format('%d', wait + 1) }
end

local limit = redis.call('HGET', overrides, field)
if limit and limit ~= redis.call('HGET', seen_overrides, field) then
  put(base + OVERRIDE, FOREVER, min(tonumber(limit), MAX_COUNT))
  notes[#notes + 1] = { 'HSET', seen_overrides, field, limit }
end

if #notes > 0 then
  local saved, failure = save(key)
  if not saved then return failure end
  for _, note in ipairs(notes) do redis.call(spread(note)) end
end
-- An old instance may still add to these, so they outlive the next scan.
local grace = last and string.format('%d', ceil(last / 1000) + ARGV[4]) or '0'
for i = 6, #KEYS do redis.pcall('PEXPIRE', KEYS[i], grace) end
return #notes
";

static SCRIPT: LazyLock<LuaScript> =
    LazyLock::new(|| LuaScript::new(&[START, RECORD, LUA].concat()));

/// While scans find something new, an old instance is still running, and they go on.
const PAUSE_BETWEEN_SCANS: Duration = Duration::from_secs(15 * 60);
const COUNTS_GRACE: Duration = Duration::from_secs(20 * 60);
/// Long enough to roll back.
const OVERRIDES_GRACE: Duration = Duration::from_secs(7 * 24 * 3600);

const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// Looked for at start-up. Any other window is looked for when it is first used.
const USUAL_WINDOWS: [u64; 4] = [1, 60, 3600, 86_400];

/// In seconds, with the strategy's name.
type Window = (u64, &'static str);

#[derive(Clone, PartialEq, Eq)]
enum Progress {
    /// There has been no sign of v1 so far.
    Looking {
        clear: Vec<Window>,
        wanted: Vec<Window>,
    },
    Scanning,
    /// All is imported, but an old instance may write more.
    Watching,
    Done,
}

pub(super) struct Import {
    pub prefix: String,
    progress: watch::Sender<Progress>,
}

/// What a scan found.
#[derive(Default)]
struct Found {
    any_key: bool,
    anything_new: bool,
}

impl Import {
    pub fn new(settings: &Settings) -> Self {
        let strategies = [Strategy::Absolute, Strategy::Suppressed];
        let windows = USUAL_WINDOWS.into_iter().chain([settings.window.as_seconds()]);
        let wanted = windows.flat_map(|it| strategies.map(|strategy| (it, strategy.as_str())));
        let progress = Progress::Looking { clear: Vec::new(), wanted: wanted.collect() };
        Self { prefix: settings.prefix.clone(), progress: watch::Sender::new(progress) }
    }

    /// Whether there may be v1 keys to import. A window that is new is noted, to be looked for.
    fn may_have(&self, window: Window) -> bool {
        match &*self.progress.borrow() {
            Progress::Done => return false,
            Progress::Looking { clear, .. } if clear.contains(&window) => return false,
            _ => {}
        }
        self.progress.send_if_modified(|progress| match progress {
            Progress::Looking { wanted, .. } if !wanted.contains(&window) => {
                wanted.push(window);
                true
            }
            _ => false,
        });
        true
    }

    /// Waits until there is no sign of v1, or all of it has been imported once.
    pub async fn settle(&self) {
        let is_settled = |progress: &Progress| match progress {
            Progress::Looking { wanted, .. } => wanted.is_empty(),
            progress => *progress != Progress::Scanning,
        };
        let _ = self.progress.subscribe().wait_for(is_settled).await;
    }

    pub async fn run(&self, router: &Router) {
        let (dispatcher, mut changes) = (router.dispatchers().remove(0), self.progress.subscribe());
        loop {
            let has_work = |it: &Progress| !matches!(it, Progress::Looking { wanted, .. } if wanted.is_empty());
            let Ok(progress) = changes.wait_for(has_work).await.map(|it| it.clone()) else {
                return;
            };
            let step = async {
                let connection = &mut dispatcher.connection().await?;
                match &progress {
                    // Format v1 could not be sharded. A Redis that cannot be written to may seem to be,
                    // and is dialled again until it can.
                    _ if router.is_sharded() => {
                        drop(dispatcher.dialled.subscribe().changed().await);
                    }
                    Progress::Looking { clear, wanted } => {
                        self.look(connection, wanted, clear.is_empty()).await?;
                    }
                    Progress::Done => {}
                    _ => self.scan_and_pause(connection, progress == Progress::Scanning).await?,
                }
                Ok::<_, RedisError>(())
            };
            match step.await.as_ref().map_err(redis_code) {
                _ if progress == Progress::Done => return,
                Ok(()) => {}
                // Without `SCAN`, each batch goes on importing its own clients.
                Err(Some("NOPERM" | "ERR" | "CROSSSLOT")) => {
                    return self.advance(Progress::Watching);
                }
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        }
    }

    async fn look(
        &self,
        connection: &mut Connection,
        windows: &[Window],
        is_first: bool,
    ) -> RedisResult<()> {
        let (mut signs, prefix) = (Pipeline::new(), &self.prefix);
        signs.cmd("PTTL").arg(format!("{prefix}.v1:overrides"));
        for (seconds, strategy) in windows {
            signs.cmd("PTTL").arg(format!("{prefix}.v1.{seconds}s:{strategy}:active_entities"));
        }
        let signs = Value::Array(connection.send(&signs).await?).extract_error();
        let signs = signs.inspect_err(|error| self.stop_if_impossible(error))?;
        let has_sign =
            signs.as_sequence().unwrap_or_default().iter().any(|it| *it != Value::Int(-2));
        let page = if is_first { self.page(connection, 0).await.ok() } else { None };
        match page {
            _ if has_sign => self.advance(Progress::Scanning),
            Some((_, keys)) if !keys.is_empty() => self.advance(Progress::Scanning),
            Some((0, _)) => self.advance(Progress::Done),
            _ => self.progress.send_modify(|progress| {
                if let Progress::Looking { clear, wanted } = progress {
                    clear.extend(wanted.drain(..windows.len()));
                }
            }),
        }
        Ok(())
    }

    async fn scan_and_pause(&self, connection: &mut Connection, is_first: bool) -> RedisResult<()> {
        let found = self.scan(connection).await?;
        if found.anything_new || (is_first && found.any_key) {
            self.advance(Progress::Watching);
            sleep(PAUSE_BETWEEN_SCANS).await;
        } else {
            self.advance(Progress::Done);
        }
        Ok(())
    }

    fn advance(&self, next: Progress) {
        self.progress
            .send_modify(|it| *it = if *it == Progress::Done { Progress::Done } else { next });
    }

    fn stop_if_impossible(&self, error: &RedisError) {
        // Format v1 could not be sharded, so there is none where keys are.
        if matches!(redis_code(error), Some("CROSSSLOT" | "MOVED" | "ASK" | "NOPERM"))
            && self.progress.send_replace(Progress::Done) != Progress::Done
            && redis_code(error) == Some("NOPERM")
        {
            tracing::info!("the Redis user may not read stored format v1, so none is imported");
        }
    }

    /// The next cursor, and the v1 keys among the next few hundred.
    async fn page(
        &self,
        connection: &mut Connection,
        cursor: u64,
    ) -> RedisResult<(u64, Vec<String>)> {
        let prefix = self.prefix.chars().flat_map(|c| ['\\', c]).collect::<String>();
        let mut scan = cmd("SCAN");
        scan.arg(cursor).arg("MATCH").arg(format!("{prefix}.v1[.:]*"));
        connection.query(scan.arg("COUNT").arg(512)).await
    }

    async fn scan(&self, connection: &mut Connection) -> RedisResult<Found> {
        let root = format!("{}.v1", self.prefix);
        let (mut found, mut cursor) = (Found::default(), None);
        while cursor != Some(0) {
            let (next, keys) = self.page(connection, cursor.unwrap_or(0)).await?;
            cursor = Some(next);
            let (mut calls, mut others) = (Vec::new(), Pipeline::new());
            for key in &keys {
                match key[root.len()..].split(':').collect::<Vec<_>>()[..] {
                    [window, client, strategy, "h" | "a" | "t" | "hd" | "d"] => {
                        let Some(seconds) = seconds(window) else { continue };
                        calls.push(self.call(client, seconds, strategy));
                    }
                    [window, _, "active_entities"] => {
                        let Some(seconds) = seconds(window) else { continue };
                        others.cmd("PEXPIRE").arg(key).arg(u128::from(seconds) * 1000).arg("NX");
                    }
                    ["", client, "block"] => calls.push(self.call(client, 0, "absolute")),
                    ["", "overrides"] => {
                        found.anything_new |= self.scan_overrides(connection).await?;
                    }
                    _ => continue,
                }
                found.any_key = true;
            }
            found.anything_new |= run(connection, &pipeline(&calls)).await?;
            run(connection, &others).await?;
        }
        Ok(found)
    }

    /// Returns whether any was new.
    async fn scan_overrides(&self, connection: &mut Connection) -> RedisResult<bool> {
        let key = format!("{}.v1:overrides", self.prefix);
        let (mut is_new, mut cursor) = (false, None);
        while cursor != Some(0) {
            let mut scan = cmd("HSCAN");
            scan.arg(&key).arg(cursor.unwrap_or(0)).arg("COUNT").arg(128);
            let (next, fields): (u64, Vec<(String, String)>) = connection.query(&scan).await?;
            cursor = Some(next);
            let mut calls = Vec::new();
            for (client, seconds) in fields.iter().filter_map(|(field, _)| field.split_once(':')) {
                calls.push(self.call(client, seconds.parse().unwrap_or(0), "absolute"));
            }
            is_new |= run(connection, &pipeline(&calls)).await?;
        }
        // The notes outlive the overrides, or one that was cleared since would come back.
        let (mut expiry, grace) = (Pipeline::new(), OVERRIDES_GRACE.as_millis());
        expiry.cmd("PEXPIRE").arg(&key).arg(grace).arg("NX");
        expiry.cmd("PEXPIRE").arg(format!("{key}:imported")).arg(grace + 1000);
        run(connection, &expiry).await.map(|_| is_new)
    }

    fn call(&self, client: &str, seconds: u64, strategy: &str) -> Cmd {
        let (mut call, prefix) = (cmd("EVALSHA"), &self.prefix);
        call.arg(&SCRIPT.hash).arg(11).arg(format!("{prefix}.v2:{client}"));
        for shared in [format!("{prefix}.v1:{client}:block"), format!("{prefix}.v1:overrides")] {
            call.arg(&shared).arg(format!("{shared}:imported"));
        }
        for part in ["h", "hd", "imported", "a", "t", "d"] {
            call.arg(format!("{prefix}.v1.{seconds}s:{client}:{strategy}:{part}"));
        }
        call.arg(format!("{client}:{seconds}")).arg(seconds).arg(strategy);
        call.arg(COUNTS_GRACE.as_millis());
        call
    }
}

impl Prelude for Import {
    fn script(&self) -> &LuaScript {
        &SCRIPT
    }

    fn calls_before(&self, orders: &[Order]) -> Vec<Cmd> {
        let mut calls = Vec::new();
        for Order { terms, key, rules, .. } in orders {
            for kind in rules.iter().map(|rule| rule.kind).filter(|kind| kind.is_window()) {
                let window = (kind.seconds().into(), terms.strategy.as_str());
                if self.may_have(window) {
                    let client = terms.namespace.key_text(key);
                    calls.push(self.call(client.as_str(), window.0, window.1));
                }
            }
        }
        calls
    }

    fn note_error(&self, error: &RedisError) {
        self.stop_if_impossible(error);
    }
}

fn pipeline(calls: &[Cmd]) -> Pipeline {
    let mut commands = Pipeline::new();
    SCRIPT.add_calls(calls, &mut commands);
    commands
}

fn seconds(window: &str) -> Option<u64> {
    window.strip_prefix('.')?.strip_suffix('s')?.parse().ok()
}

/// Returns whether any command changed something.
async fn run(connection: &mut Connection, commands: &Pipeline) -> RedisResult<bool> {
    if commands.is_empty() {
        return Ok(false);
    }
    let replies = Value::Array(connection.send(commands).await?).extract_error()?;
    Ok(replies.as_sequence().unwrap_or_default().iter().any(|reply| *reply != Value::Int(0)))
}
