-- Recounts one client from its live buckets, after adding to them or taking from them.
--
-- Trypema keeps a client in several keys and trusts its running totals. Once Redis evicts one of
-- those keys, the totals are wrong for as long as the client stays active; so they are rebuilt.
local counts_key, order_key, total_key, shed_key, shed_total_key, clients_key = unpack(KEYS)
local client = ARGV[1]
local window, bucket_size = tonumber(ARGV[2]), tonumber(ARGV[3])
local change, age, target = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function load(key, is_live)
  local flat, values = redis.call('HGETALL', key), {}
  for i = 1, #flat, 2 do
    local start = tonumber(flat[i])
    if is_live(start) then
      values[start] = tonumber(flat[i + 1])
    else
      redis.call('HDEL', key, flat[i])
    end
  end
  return values
end

local counts = load(counts_key, function(start) return start >= now - window end)
local shed = load(shed_key, function(start) return counts[start] end)
local starts = {}
for start in pairs(counts) do starts[#starts + 1] = start end
table.sort(starts)

local function admitted(start) return counts[start] - (shed[start] or 0) end

-- The change belongs to the last bucket that had started by its time.
local at, last = now - age, #starts
while last > 0 and starts[last] > at do last = last - 1 end
if change > 0 and age <= window then
  if last == 0 or at - starts[last] > bucket_size then
    last = last + 1
    table.insert(starts, last, at)
    redis.call('ZADD', order_key, at, at)
  end
  counts[starts[last]] = redis.call('HINCRBY', counts_key, starts[last], change)
end
while change < 0 and last > 0 do
  local start = starts[last]
  local taken = math.min(-change, admitted(start))
  change, counts[start] = change + taken, counts[start] - taken
  if counts[start] > 0 then
    redis.call('HSET', counts_key, start, counts[start])
  else
    redis.call('HDEL', counts_key, start)
    redis.call('ZREM', order_key, start)
    table.remove(starts, last)
  end
  last = last - 1
end

redis.call('ZREMRANGEBYSCORE', order_key, '-inf', now - window - 1)
if redis.call('ZCARD', order_key) ~= #starts then
  redis.call('DEL', order_key)
  for _, start in ipairs(starts) do redis.call('ZADD', order_key, start, start) end
end

local total, used = 0, 0
for _, start in ipairs(starts) do total, used = total + counts[start], used + admitted(start) end
for key, value in pairs({ [total_key] = total, [shed_total_key] = total - used }) do
  if value > 0 then redis.call('SET', key, value) else redis.call('DEL', key) end
end
if total > 0 then redis.call('ZADD', clients_key, now, client) end

local wait, left = 0, used
for _, start in ipairs(starts) do
  if left <= target then break end
  wait, left = start + window - now, left - admitted(start)
end

return { used, total, starts[1] and starts[1] + window - now or 0, wait, left }
