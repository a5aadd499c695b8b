-- How commit ebe0233 reads and writes a record: the start of its `record.lua`.
--
-- A record is a set of series, and a series is a list of entries, each an amount that expires. All
-- times are microseconds on the record's own clock, which never steps back.
local spread, pack, unpack, sub = unpack, struct.pack, struct.unpack, string.sub
local min, max, floor, ceil, next, try = math.min, math.max, math.floor, math.ceil, next, redis.pcall

local HEADER, SERIES, ENTRY, ENTRY_SIZE = '<I7I5', '<I5I2I7I7', '<I7I7', 14
-- Each call of `struct` costs as much as a rule, so the header goes with the first series.
local HEADER_AND_SERIES, HEADER_SIZE = '<I7I5I5I2I7I7', 12
-- A series' id is 256 times its window in seconds, plus one of these.
local ABSOLUTE, SUPPRESSED, OFFERED, FACTOR, HELD, OVERRIDE, BLOCK, CALENDAR = 0, 1, 2, 3, 4, 5, 6, 7
local REQUEST_SLOTS, LAST_RESET, INSTANCE_SLOTS, BUCKET, MANUAL_BLOCK = 8, 9, 10, 11, 12
local FOREVER = 2 ^ 53
local MAX_COUNT = 999999999999999
-- A series in memory: its newest entry, its total, and its older entries still packed.
local EXPIRES, AMOUNT, TOTAL, OLDER = 1, 2, 3, 4

local clock = redis.call('TIME')
local wall = clock[1] * 1e6 + clock[2]

-- The record that is open, its time, how many milliseconds that is ahead of Redis's, whether it
-- must be saved, the expiry that its key has, and whether any of its overrides is 0.
local record, now, skew, changed, key_expires, has_zero_override

-- Raises an error if the value is not a record.
local function open(value)
  record, changed, key_expires, has_zero_override = {}, false, 0, false
  if not value or #value == HEADER_SIZE then
    now, skew = wall, 0
    return
  end
  local written, id, count, expires, amount, from
  written, skew, id, count, expires, amount, from = unpack(HEADER_AND_SERIES, value)
  if written > wall then
    skew, changed, key_expires = skew + ceil((written - wall) / 1000), true, math.huge
  end
  now = wall + skew * 1000
  while true do
    local total, older, at = 0, '', from
    if count > 0 then
      total, from = unpack('<I7', value, from)
      at = from + count * ENTRY_SIZE
      while from < at do
        local older_expires, older_amount = unpack(ENTRY, value, from)
        if older_expires > now then break end
        total, from = total - older_amount, from + ENTRY_SIZE
      end
      older = sub(value, from, at - 1)
      if total < 0 or at > #value + 1 or (older == '' and total > 0) then error('damaged') end
    end
    if amount == 0 and expires == FOREVER then has_zero_override = true end
    if expires > now then record[id] = { expires, amount, total + amount, older } end
    if expires > key_expires then key_expires = expires end
    if at > #value then return end
    id, count, expires, amount, from = unpack(SERIES, value, at)
  end
end

-- The latest key's time to live, which the next of a batch often has too.
local lifetime, lifetime_text

-- Returns the value, or nil and Redis's error. That is not raised, because a refusal holds even if
-- Redis is too full to write.
local function save(key)
  local last, value = 0
  for id, series in next, record do
    local expires, amount, older = series[EXPIRES], series[AMOUNT], series[OLDER]
    if value then
      value = value .. pack(SERIES, id, #older / ENTRY_SIZE, expires, amount)
    else
      value = pack(HEADER_AND_SERIES, wall, skew, id, #older / ENTRY_SIZE, expires, amount)
    end
    if older ~= '' then value = value .. pack('<I7', series[TOTAL] - amount) .. older end
    if expires > last then last = expires end
  end
  value = value or pack(HEADER, wall, skew)
  local reply
  if last == FOREVER then
    reply = try('SET', key, value)
  elseif last == key_expires and last > now then
    reply = try('SET', key, value, 'KEEPTTL')
  else
    if last - now ~= lifetime then
      -- Redis 7.2.0 to 7.2.4 would pass the number 100000000 on as `1e+8`.
      lifetime, lifetime_text = last - now, string.format('%d', max(ceil((last - now) / 1000), 1))
    end
    reply = try('SET', key, value, 'PX', lifetime_text)
  end
  if reply.err then return nil, reply end
  return value
end

local function total(id)
  local series = record[id]
  return series and series[TOTAL] or 0
end

-- Makes the series one entry.
local function put(id, expires, amount)
  record[id], changed = { expires, amount, amount, '' }, true
end

