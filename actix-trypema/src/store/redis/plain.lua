-- The short path. Most calls only admit plain spends under one window or bucket, and defining the general
-- functions would take longer than that does. This stops at the first step that needs more, and leaves the
-- rest to decide.lua. A test holds both to the same bytes.
local steps, values = ARGV[1], redis.call('MGET', spread(KEYS))
local replies, count, at = {}, 0, 1
-- The bytes of a step's part, of a policy with one window, and of a record with one entry.
local PART_SIZE, POLICY_SIZE, RECORD_SIZE = 41, 60, 33

if #ARGV == 2 then
  local is_suppressed, _, _, _, blocks, kind, limit, counted, covered, seconds, width = unpack('<BBddBBddddd', ARGV[2])
  -- The lengths of blocks come last, and matter only to a refusal.
  local size = #ARGV[2] - 8 * blocks
  local length, id, rate, interval = seconds * SECOND
  if kind == SLIDING_RULE and size == POLICY_SIZE then
    id = seconds * 256 + ABSOLUTE
  elseif kind == BUCKET_RULE and size == POLICY_SIZE + 8 then
    id, rate = seconds * 256 + BUCKET, max(min(unpack('<d', ARGV[2], POLICY_SIZE + 1), MAX_RATE), 1)
    interval = max(floor(length * 1000 / rate), 1)
  end
  local last = id and is_suppressed + counted + covered == 0 and #steps or 0
  local lifetime, lifetime_text

  while at <= last do
    local times, parts_after, key, _, action, cost, lease = unpack('<I2I2I2I2Bdd', steps, at)
    if parts_after > 0 or action ~= SPEND or lease > 0 or cost == 0 then break end
    local value, taken = values[key], cost * times
    local stored_expires, amount, older, older_total = 0, 0, '', 0
    if value then
      if #value < RECORD_SIZE then break end
      local written, skew, stored_id, entries
      written, skew, stored_id, entries, stored_expires, amount = unpack(HEADER_AND_SERIES, value)
      local size = entries > 0 and RECORD_SIZE + 7 + entries * ENTRY_SIZE or RECORD_SIZE
      if written > wall or skew > 0 or stored_id ~= id or #value ~= size then break end
      if entries > 0 and stored_expires > wall then
        local from
        older_total, from = unpack('<I7', value, RECORD_SIZE + 1)
        while from <= size do
          local older_expires, older_amount = unpack(ENTRY, value, from)
          if older_expires > wall then break end
          older_total, from = older_total - older_amount, from + ENTRY_SIZE
        end
        older = sub(value, from)
        if rate or older_total < 0 or (older == '' and older_total > 0) then break end
      end
    end

    local expires, used, frees_in = stored_expires
    if rate then
      local debt = 0
      if expires > wall then
        local rounding = amount % 1000
        if amount - rounding ~= rate * 1000 then break end
        debt = (expires - wall) * 1000 - rounding
      end
      if ceil(debt / interval) + taken > limit then break end
      debt = min(debt + taken * interval, MAX_DEBT)
      expires, amount = wall + ceil(debt / 1000), rate * 1000 + -debt % 1000
      used, frees_in = ceil(debt / interval), ceil(((debt - 1) % interval + 1) / 1000)
    else
      if expires > wall + length then break end
      if expires <= wall then
        expires, amount = wall + length, 0
      elseif wall + length - expires >= width then
        if amount > 0 then older, older_total = older .. pack(ENTRY, expires, amount), older_total + amount end
        expires, amount = wall + length, 0
      end
      amount = amount + taken
      used, frees_in = older_total + amount, (older == '' and expires or unpack(ENTRY, older)) - wall
      if used > limit then break end
    end

    value = pack(HEADER_AND_SERIES, wall, 0, id, #older / ENTRY_SIZE, expires, amount)
    if older ~= '' then value = value .. pack('<I7', older_total) .. older end
    local reply
    if expires == stored_expires then
      reply = try('SET', KEYS[key], value, 'KEEPTTL')
    else
      if expires - wall ~= lifetime then
        lifetime, lifetime_text = expires - wall, string.format('%d', ceil((expires - wall) / 1000))
      end
      reply = try('SET', KEYS[key], value, 'PX', lifetime_text)
    end
    if reply.err then break end
    values[key], count, at = value, count + 1, at + PART_SIZE
    replies[count] = pack('<Bddddd', 0, times, wall, NONE, used, frees_in)
  end
  if at > #steps then return replies end
end

