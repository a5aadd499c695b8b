-- Deletes a batch of idle clients, and returns 1 if there may be more.
local clients_key = KEYS[1]
local idle_ms, head, tail = tonumber(ARGV[1]), ARGV[2], ARGV[3]
local batch = 250

local cutoff = redis.call('TIME')[1] * 1000 - idle_ms
local idle = redis.call('ZRANGE', clients_key, '-inf', cutoff, 'BYSCORE', 'LIMIT', 0, batch)
for _, client in ipairs(idle) do
  local stem = head .. client .. tail
  redis.call('DEL', stem .. 'h', stem .. 'a', stem .. 't', stem .. 'w', stem .. 'hd', stem .. 'd')
  redis.call('ZREM', clients_key, client)
end
return #idle == batch and 1 or 0
