-- Changes or reads the hash of bans and published limits, which docs/stored-format.md lays out.
--
-- Each change is also written to a ring of the latest ones, under a number and a random tag. An instance
-- that names a change in the ring is sent those after it. The tag shows if that change was lost with a
-- failed primary, and its number was given again.
local key, action = KEYS[1], ARGV[1]
local RING_SIZE = 4096

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local head = redis.call('HGET', key, 'head') or ''

local function number(id) return tonumber(string.match(id, '^%d+')) or 0 end
local function ring_field(n) return 'change ' .. n % RING_SIZE end

if action == 'read' then
  local known, changes = ARGV[2], {}
  local entry = redis.call('HGET', key, ring_field(number(known)))
  if not entry or string.match(entry, '^[^\n]*') ~= known then
    local is_lost = known ~= '' and number(head) < number(known) + RING_SIZE
    return { now, head, false, is_lost and 1 or 0 }
  end
  for n = number(known) + 1, number(head) do
    changes[#changes + 1] = redis.call('HGET', key, ring_field(n))
  end
  return { now, head, changes, 0 }
end

-- The value is a limit's text, or else a length in milliseconds. An empty one removes the field.
local field, value, tag = ARGV[2], ARGV[3], ARGV[4]
local old = redis.call('HGET', key, field)
local has_replaced = old and (action == 'limit' or (tonumber(old) or 0) > now)
if action ~= 'limit' and value ~= '' then value = string.format('%d', now + value) end
if action == 'blocks' then
  if (tonumber(old) or 0) > tonumber(value) then return 1 end
else
  -- As the first write, this also lets the script go on while Redis is too full for new data.
  redis.call('HDEL', key, field)
  if not old and value == '' then return 0 end
end

if action == 'ban' then
  -- Each new ban looks at a few fields, so that bans which have ended do not pile up.
  local page = redis.call('HSCAN', key, redis.call('HGET', key, 'cursor') or '0', 'MATCH', 'ban *', 'COUNT', '16')
  for i = 1, #page[2], 2 do
    if (tonumber(page[2][i + 1]) or 0) <= now then redis.call('HDEL', key, page[2][i]) end
  end
  redis.call('HSET', key, 'cursor', page[1])
end
if value ~= '' then redis.call('HSET', key, field, value) end
local id = string.format('%d %s', number(head) + 1, tag)
redis.call('HSET', key, 'head', id, ring_field(number(id)), id .. '\n' .. field .. '\n' .. value)
return has_replaced and 1 or 0
