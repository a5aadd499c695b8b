-- Runs a batch of operations on clients' records. It follows record.lua. `script.rs` packs its
-- arguments and reads its answer, and `local/counter.rs` makes the same decisions in process.
--
-- KEYS are the clients. ARGV[1] is the operations, and the other arguments are their policies.
local SPEND, HOLD, REFUND, SETTLE, SHED, READ, RESET = 0, 1, 2, 3, 4, 5, 6
local SET_OVERRIDE, CLEAR_OVERRIDES, TOUCH, RENEW_SLOT, FREE_SLOT = 7, 8, 9, 10, 11
-- Added to an operation that must not start a record.
local IF_KNOWN = 128
local ADMITTED, REFUSED, PROVISIONAL, NOT_SAVED, UNKNOWN = 0, 1, 2, 3, 4
local NONE, SECOND = -1, 1e6
-- A hold that is never settled, as when its instance was killed, becomes a plain count after this.
local LONGEST_HOLD = 300 * SECOND
-- The slots of an instance that no longer renews them are free after this.
local SLOT_LIFETIME = 20 * SECOND
-- A lease is at most this fraction of what is left, so that 8 instances leave under 5% unspent.
local LEASE_SHARE = 128

local function parse_policy(packed)
  local suppressed, block_for, hard_factor, factor_lifetime, slots, at = unpack('<ddddd', packed)
  local policy = {
    suppressed = suppressed == 1, block_for = block_for, slots = slots ~= NONE and slots,
    hard_factor = hard_factor, factor_lifetime = factor_lifetime,
  }
  while at <= #packed do
    local seconds, limit, width, starts, ends, next_ends
    seconds, limit, width, starts, ends, next_ends, at = unpack('<dddddd', packed, at)
    local base = seconds * 256
    local window = {
      base = base, id = base + (policy.suppressed and SUPPRESSED or ABSOLUTE),
      length = seconds * SECOND, width = width, written = limit, limit = limit, used = 0,
    }
    if ends > 0 then
      -- The caller knows the calendar, and Redis's clock says which period it is.
      local length = wall < ends and ends - starts or next_ends - ends
      window.starts = ends + floor((wall - ends) / length) * length
      window.id, window.ends = base + CALENDAR, window.starts + length
    end
    policy[#policy + 1] = window
  end
  -- The load offered matters only between the limit and a higher hard limit.
  policy.is_gradual = policy.suppressed and hard_factor > 1
  return policy
end

-- When a cost that was charged at `since` leaves the window.
local function expiry(window, since)
  if not window.ends then return since + window.length end
  return (since - skew * 1000 < window.starts and window.starts or window.ends) + skew * 1000
end

-- Where a cost that is held from `since` is noted.
local function hold_entry(window, since, cost)
  local expires = min(expiry(window, since), since + LONGEST_HOLD)
  return window.base + HELD, expires, cost, min(window.width, SECOND)
end

local function charge(policy, window, cost)
  add(window.id, expiry(window, now), cost, window.width)
  if policy.is_gradual then add(window.base + OFFERED, now + window.length, cost, window.width) end
end

-- A slot is an entry whose amount is its id, so to free or renew it twice does no harm.
local function slots_taken()
  return record[SLOTS] and #record[SLOTS][OLDER] / ENTRY_SIZE + 1 or 0
end

local function free_slot(id)
  local packed, wanted, at = entries(SLOTS), pack('<I7', id), 0
  repeat at = string.find(packed, wanted, at + 1, true) until not at or at % ENTRY_SIZE == 8
  if at then set_entries(SLOTS, sub(packed, 1, at - 8) .. sub(packed, at + 7), total(SLOTS) - id) end
end

local function take_slot(id)
  if slots_taken() < 65535 then add(SLOTS, now + SLOT_LIFETIME, id, 0) end
end

-- The refusal of the absolute strategy: its state, window, wait, and the room after that wait.
local function absolute_refusal(policy, cost)
  local state, refusing, longest, least_room = PROVISIONAL, nil, 0, MAX_COUNT
  for index, window in ipairs(policy) do
    local limit, used = window.limit, total(window.id)
    local room = max(limit - used, 0)
    if used + cost <= limit then
    elseif used - total(window.base + HELD) + cost <= limit then
      room = cost
      if state == PROVISIONAL then refusing, longest = index, SECOND end
    else
      local packed, at, expires, freed = entries(window.id), 1
      repeat
        expires, freed, at = unpack(ENTRY, packed, at)
        used = used - freed
      until used + cost <= limit
      room = limit - used
      if state == PROVISIONAL or expires - now >= longest then
        state, refusing, longest = REFUSED, index, expires - now
      end
    end
    least_room = min(least_room, room)
  end
  if refusing then return state, refusing, longest, least_room end
end

local function hard_limit(policy, window)
  return floor((window.limit + 0.001) * policy.hard_factor)
end

-- The share of requests to shed between the limit and the hard limit, as Trypema works it out.
local function shed_share(policy, window)
  local cached, id = record[window.base + FACTOR], window.base + OFFERED
  if cached then return cached[AMOUNT] / 1e9 end
  local offered = max(total(id), window.used)
  if offered >= hard_limit(policy, window) then return 1 end
  if window.used < window.limit then return 0 end

  local packed, last_second = entries(id), 0
  for at = #packed - ENTRY_SIZE + 1, 1, -ENTRY_SIZE do
    local expires, amount = unpack(ENTRY, packed, at)
    if now - (expires - window.length) > SECOND then break end
    last_second = last_second + amount
  end
  local seconds = window.length / SECOND
  local share = 1 - window.limit / seconds / max(offered / seconds, last_second)
  local expires = min(now + policy.factor_lifetime, oldest_expiry(record[id] or record[window.id]))
  put(window.base + FACTOR, expires, floor(share * 1e9))
  return share
end

-- Admits or sheds a cost that is past a limit. One window decides for all, so that a shed request
-- spends none: the longest that is past its hard limit, or else the longest that is past its limit.
local function offer(policy, cost, draw)
  local deciding, share
  for index, window in ipairs(policy) do
    if window.used + cost > hard_limit(policy, window) then
      deciding, share = index, 1
    elseif window.used + cost > window.limit and not share then
      deciding = index
    end
  end
  local window = policy[deciding]
  if not share and window.used + cost == hard_limit(policy, window) then return nil, NONE end
  share = share or shed_share(policy, window)
  if draw >= share then return nil, share end
  if policy.is_gradual then add(window.base + OFFERED, now + window.length, cost, window.width) end
  return deciding, share
end

-- A block's entry expires at the time that the client was told. Its amount is how much of that wait
-- comes after the block: no refusal in it starts another, so retries never move that time.
local function blocked_for()
  local block = record[BLOCK]
  local left = block and block[EXPIRES] - block[AMOUNT] - now
  return left and left > 0 and left or nil
end

local function refuse(policy, cost, shed_by, lacks_slot)
  for index, window in ipairs(policy) do
    if cost > window.limit then return REFUSED, pack('<dddd', index, NONE, NONE, NONE) end
  end
  if lacks_slot and policy.slots == 0 then
    return REFUSED, pack('<dddd', #policy + 1, NONE, NONE, NONE)
  end
  local state, refusing, wait, room
  if not policy.suppressed then state, refusing, wait, room = absolute_refusal(policy, cost) end
  if lacks_slot and not state then state, refusing, wait = PROVISIONAL, #policy + 1, SECOND end
  state, refusing = state or REFUSED, refusing or shed_by or 1
  local left
  if policy.block_for > 0 then
    if state == REFUSED and not record[BLOCK] then
      -- Suppression names no wait, but a whole window without admissions always ends it.
      local tail = max((wait or policy[refusing].length) - policy.block_for, 0)
      put(BLOCK, now + policy.block_for + tail, tail)
    end
    left = blocked_for()
    if left then state, wait = REFUSED, max(wait or 0, record[BLOCK][EXPIRES] - now) end
  end
  return state, pack('<dddd', refusing, wait or NONE, room or NONE, left or NONE)
end

-- Admits as many of `times` equal requests as fit. Returns the operation's answer.
-- `extra` is the id of the slot to take where the policy has slots, and else the lease wanted.
local function spend(policy, is_held, times, cost, extra, draw)
  local slot, wanted_lease = policy.slots and extra > 0 and extra, policy.slots and 0 or extra
  local lacks_slot = slot and slots_taken() >= policy.slots
  local room, is_possible = MAX_COUNT, true
  for index = 1, #policy do
    local window = policy[index]
    local override, series = record[window.base + OVERRIDE], record[window.id]
    local limit, used = override and override[AMOUNT] or window.written, series and series[TOTAL] or 0
    window.limit, window.used = limit, used
    if limit - used < room then room = limit - used end
    if cost > limit then is_possible = false end
  end

  local admitted, share, shed_by = 0, NONE, nil
  if lacks_slot or (policy.block_for > 0 and blocked_for()) then
  elseif room >= cost then
    admitted = cost * times <= room and times or floor(room / cost)
  elseif policy.suppressed and is_possible then
    shed_by, share = offer(policy, cost, draw)
    admitted = shed_by and 0 or 1
  end

  local amount, lease, lease_lifetime = admitted * cost, 0, SECOND
  if wanted_lease > 0 and admitted == times then
    lease = min(wanted_lease, floor((room - amount) / LEASE_SHARE))
    if lease < cost then lease = 0 end
  end
  if amount > 0 then
    for index = 1, #policy do
      local window = policy[index]
      charge(policy, window, amount + lease)
      if is_held then add(hold_entry(window, now, amount)) end
      if lease > 0 then
        -- A lease is good while its bucket is open, which keeps the bound on leaving early.
        local expires = record[window.id][EXPIRES]
        local closes = window.ends and expires or expires - window.length + window.width
        lease_lifetime = min(lease_lifetime, closes - now)
      end
    end
  end

  if slot and admitted > 0 then take_slot(slot) end

  local state, refusal = ADMITTED, nil
  if admitted < times then state, refusal = refuse(policy, cost, shed_by, lacks_slot) end
  return state, admitted, share, lease, lease_lifetime, refusal
end

-- Takes back what was charged at `since`, and counts the final cost from now. A window that the
-- charge has already left gets only the excess.
local function amend(policy, is_held, refund, cost, since)
  for _, window in ipairs(policy) do
    local expires, due = expiry(window, since), cost - refund
    if expires > now then
      due = cost
      take(window.id, expires, refund, window.width)
      if policy.is_gradual then take(window.base + OFFERED, expires, refund, window.width) end
      if is_held then take(hold_entry(window, since, refund)) end
    end
    if due > 0 then charge(policy, window, due) end
  end
end

local function manage(policy, kind, amount, index)
  if kind == SHED then
    local window = policy[index]
    add(window.base + OFFERED, now + window.length, amount, window.width)
  elseif kind == SET_OVERRIDE then
    put(policy[index].base + OVERRIDE, FOREVER, amount)
  elseif kind >= RENEW_SLOT then
    free_slot(amount)
    if kind == RENEW_SLOT then take_slot(amount) end
  elseif kind == TOUCH then
    changed = true
  elseif kind ~= READ then
    for _, window in ipairs(policy) do
      local base = window.base
      local ids = kind == RESET and { window.id, base + OFFERED, base + FACTOR, base + HELD, BLOCK }
      for _, id in ipairs(ids or { base + OVERRIDE }) do
        if record[id] then set_entries(id, '') end
      end
    end
  end
  local left = blocked_for()
  if left then return REFUSED, pack('<dddd', 1, record[BLOCK][EXPIRES] - now, NONE, left) end
  return ADMITTED
end

local values = redis.call('MGET', spread(KEYS))
local operations, policies, answers, count, failure = ARGV[1], {}, {}, 0, nil
local at = 1
while at <= #operations do
  local kind, key, argument, times, cost, extra, detail
  kind, key, argument, times, cost, extra, detail, at = unpack('<BI2I2I2ddd', operations, at)
  local policy = policies[argument]
  if not policy then
    policy = parse_policy(ARGV[argument])
    policies[argument] = policy
  end
  open(values[key])

  local state, admitted, share, lease, lease_lifetime, refusal = ADMITTED, 0, NONE, 0, 0, nil
  if kind >= IF_KNOWN and next(record) then kind = kind - IF_KNOWN end
  if kind >= IF_KNOWN then
    state = UNKNOWN
  elseif kind <= HOLD then
    state, admitted, share, lease, lease_lifetime, refusal =
      spend(policy, kind == HOLD, times, cost, extra, detail)
  elseif kind <= SETTLE then
    amend(policy, kind == SETTLE, cost, extra, detail)
  else
    state, refusal = manage(policy, kind, cost, extra)
  end
  if changed then
    local value, error = save(KEYS[key])
    if value then
      values[key] = value
    elseif kind > HOLD or admitted > 0 then
      state, refusal, failure = NOT_SAVED, nil, error
    end
  end

  count = count + 1
  answers[count] = pack('<dddddd', state, admitted, now, share, lease, lease_lifetime)
  for index = 1, #policy do
    local window = policy[index]
    local override, series = record[window.base + OVERRIDE], record[window.id]
    count = count + 1
    answers[count] = pack('<ddd', override and override[AMOUNT] or NONE,
      series and series[TOTAL] or 0, series and oldest_expiry(series) - now or NONE)
  end
  if policy.slots then
    count = count + 1
    answers[count] = pack('<ddd', NONE, slots_taken(), NONE)
  end
  if refusal then
    count = count + 1
    answers[count] = refusal
  end
end
return { table.concat(answers), failure }
