-- A client's record: stored format v2, which docs/stored-format.md lays out. It follows the Rust in
-- `record/series.rs` and `record/bytes.rs`.
--
-- A record is a set of series, and a series is a list of entries, each an amount that expires. All
-- times are microseconds on the record's own clock, which never steps back.
-- A series in memory: its newest entry, its total, and its older entries still packed.
local EXPIRES, AMOUNT, TOTAL, OLDER = 1, 2, 3, 4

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
  local step = written > wall and ceil((written - wall) / 1000) or 0
  if step > 0 then skew, changed, key_expires = skew + step, true, math.huge end
  now = wall + skew * 1000
  while true do
    local kind, total, older, at = id % 256, 0, '', from
    -- Some kinds end by the time of day. Held tokens that expire have yet to be taken.
    local delay = step > 0 and (kind == CALENDAR or (kind >= CREDIT and kind <= EARLIER_TOTAL)) and step * 1000 or 0
    local cutoff = kind == HELD_TOKENS and 0 or now - delay
    if count > 0 then
      total, from = unpack('<I7', value, from)
      at = from + count * ENTRY_SIZE
      while from < at do
        local older_expires, older_amount = unpack(ENTRY, value, from)
        if older_expires <= cutoff then
          total = total - older_amount
        elseif delay > 0 then
          older = older .. pack(ENTRY, older_expires + delay, older_amount)
        else
          break
        end
        from = from + ENTRY_SIZE
      end
      older = older .. sub(value, from, at - 1)
      if total < 0 or at > #value + 1 or (older == '' and total > 0) then error('damaged') end
    end
    if amount == 0 and expires == FOREVER then has_zero_override = true end
    if expires > cutoff then record[id] = { expires + delay, amount, total + amount, older } end
    if expires > key_expires then key_expires = expires end
    if at > #value then return end
    id, count, expires, amount, from = unpack(SERIES, value, at)
  end
end

-- The latest key's time to live, which the next of a batch often has too.
local lifetime, lifetime_text
local ids = {}
-- 50 years. Only overrides and credit last longer.
local LONGEST_LIFETIME = 5 * 3650 * 86400 * SECOND

-- Returns the value, or nil and Redis's error. That is not raised, because a refusal holds even if
-- Redis is too full to write.
local function save(key)
  local count, last, value = 0, 0
  for id in next, record do
    local at = count
    while at > 0 and ids[at] > id do ids[at + 1], at = ids[at], at - 1 end
    ids[at + 1], count = id, count + 1
  end
  for index = 1, count do
    local id = ids[index]
    local series = record[id]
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
  if last - now > LONGEST_LIFETIME then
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
  changed, key_expires = false, last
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

-- All of a series' entries, packed, oldest first.
local function entries(id)
  local series = record[id]
  return series and series[OLDER] .. pack(ENTRY, series[EXPIRES], series[AMOUNT]) or ''
end

local function set_entries(id, packed, sum)
  record[id], changed = nil, true
  if packed ~= '' then
    local expires, amount = unpack(ENTRY, packed, #packed - ENTRY_SIZE + 1)
    record[id] = { expires, amount, sum, sub(packed, 1, -ENTRY_SIZE - 1) }
  end
end

-- Adds to, or takes from, the older entry that expires at most `width` sooner. If there is none, an
-- amount that is added gets its own. Returns the change.
local function amend_older(series, expires, change, width)
  local older, found, there = series[OLDER], expires, 0
  local head = #older
  while head > 0 and unpack(ENTRY, older, head - ENTRY_SIZE + 1) > expires do head = head - ENTRY_SIZE end
  local tail = sub(older, head + 1)
  if head > 0 and expires - unpack(ENTRY, older, head - ENTRY_SIZE + 1) < width then
    head = head - ENTRY_SIZE
    found, there = unpack(ENTRY, older, head + 1)
  end
  change = max(change, -there)
  series[OLDER] = sub(older, 1, head) .. (there + change > 0 and pack(ENTRY, found, there + change) or '') .. tail
  series[TOTAL], changed = series[TOTAL] + change, true
  return change
end

-- Adds to the entry that expires at most `width` sooner, or else as an entry of its own.
local function add(id, expires, amount, width)
  local series = record[id]
  if not series then return put(id, expires, amount) end
  if expires < series[EXPIRES] then return amend_older(series, expires, amount, width) end
  if expires - series[EXPIRES] >= width then
    if series[AMOUNT] > 0 then series[OLDER] = series[OLDER] .. pack(ENTRY, series[EXPIRES], series[AMOUNT]) end
    series[EXPIRES], series[AMOUNT] = expires, 0
  end
  -- Costs that are charged past the limit must not take the total out of a float's exact range.
  if series[TOTAL] + amount > 4 * MAX_COUNT then amount = 4 * MAX_COUNT - series[TOTAL] end
  series[AMOUNT], series[TOTAL], changed = series[AMOUNT] + amount, series[TOTAL] + amount, true
end

-- Undoes an `add`, and returns how much of the amount was there. An open entry stays open.
local function take(id, expires, amount, width)
  local series = record[id]
  if not series then return 0 end
  if expires < series[EXPIRES] then return -amend_older(series, expires, -amount, width) end
  local taken = expires - series[EXPIRES] < width and min(amount, series[AMOUNT]) or 0
  series[AMOUNT], series[TOTAL], changed = series[AMOUNT] - taken, series[TOTAL] - taken, true
  return taken
end

local function drop_empty_newest(id)
  local series = record[id]
  if series and series[AMOUNT] == 0 then set_entries(id, series[OLDER], series[TOTAL]) end
end

-- As `take`, and leaves no empty entry.
local function remove(id, expires, amount, width)
  local taken = take(id, expires, amount, width)
  drop_empty_newest(id)
  return taken
end

local function oldest_expiry(series)
  return series[OLDER] == '' and series[EXPIRES] or (unpack(ENTRY, series[OLDER]))
end

