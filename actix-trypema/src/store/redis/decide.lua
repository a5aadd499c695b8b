-- Runs a batch of steps on clients' records, as `record/decide.rs` does. It goes on from where plain.lua stopped.
-- `script.rs` packs the steps, and `answers.rs` reads their answers.

-- A lease is at most this fraction of what is left, so that 8 instances leave under 5% unspent.
local LEASE_SHARE = 128

local policies = {}
-- The index of the key that is open, the other records that its step has opened, the keys whose records
-- were damaged, and why the step could not be saved.
local open_key, set_aside, damaged, write_error

local function use(key)
  if key == open_key then return end
  if open_key then
    set_aside = set_aside or {}
    set_aside[open_key] = { record, now, skew, changed, key_expires, has_zero_override }
  end
  open_key = key
  if not (set_aside and set_aside[key]) then return open(values[key]) end
  record, now, skew, changed, key_expires, has_zero_override = spread(set_aside[key])
end

-- What is left of the client's blocks, and of the wait that it is told. A manual block always counts.
local function blocked_for(with_block_for)
  local block, manual, left, wait = with_block_for and record[BLOCK], record[MANUAL_BLOCK], 0, 0
  if block and block[EXPIRES] - block[AMOUNT] > now then
    left, wait = block[EXPIRES] - block[AMOUNT] - now, block[EXPIRES] - now
  end
  if manual then left, wait = max(left, manual[EXPIRES] - now), max(wait, manual[EXPIRES] - now) end
  if left > 0 then return left, wait end
end

local function update_buckets(policy)
  for _, rule in ipairs(policy) do
    if rule.rate then take_tokens(rule, 0) end
  end
end

-- Returns how many of that many equal requests fit, the least room, and whether one that does not fit
-- may be admitted all the same by the suppressed strategy.
local function judge(policy, cost, fits)
  local room, may_shed = MAX_COUNT, policy.is_suppressed
  if has_zero_override or record[MANUAL_BLOCK] or (record[BLOCK] and blocked_for(policy.blocks > 0)) then
    return 0, 0, false
  end
  for index = 1, #policy do
    local rule = policy[index]
    local limit, used, needs, highest_cost = standing(rule, cost)
    if highest_cost == 0 or (rule.slots or cost) > highest_cost then return 0, 0, false end
    -- No lease is taken from credit.
    local own_room = limit - used - (rule.takes_credit and total(CREDIT) or 0)
    if own_room < room then room = own_room end
    if used + needs * fits > limit then
      fits = used + needs > limit and 0 or floor((limit - used) / needs)
    end
    if may_shed and rule.slots and used + needs > limit then may_shed = false end
  end
  return fits, room, may_shed and fits == 0
end

-- Charges that many equal requests, and a lease. Returns for how long the lease is good, and the credit
-- that was drawn.
local function spend(policy, action, cost, times, lease)
  local lease_lifetime, drawn = SECOND, ''
  for index = 1, #policy do
    local rule = policy[index]
    local amount = ((rule.slots or cost) - rule.covered) * times
    if amount > 0 then
      if rule.takes_credit and record[CREDIT] then drawn = pay(rule, amount - room_in_limit(rule, 0), 0) end
      if action == HOLD then hold(rule, ticket(), amount) else charge(rule, amount + lease) end
      if policy.is_gradual then add_load(policy, rule, amount + lease) end
      if lease > 0 then
        -- A lease is good while its bucket is open, which keeps the bound on leaving early.
        local expires = record[rule.id][EXPIRES]
        lease_lifetime = min(lease_lifetime, (rule.ends and expires or expires - rule.length + rule.width) - now)
      end
    end
  end
  return lease_lifetime, drawn
end

-- Returns the refusal's flags and fields, and starts a block if one is due.
local function refuse(policy, cost, shed_by)
  local refusing, wait, room, is_provisional, slots_rule
  update_buckets(policy)
  for index, rule in ipairs(policy) do
    local limit, used, needs, highest_cost = standing(rule, cost)
    if has_zero_override or highest_cost == 0 or (rule.slots or cost) > highest_cost then
      return IS_REFUSED, pack('<dddd', index, NONE, NONE, NONE)
    end
    local own_room = max(limit - used, 0)
    if rule.slots then
      slots_rule, own_room = used + needs > limit and index, room
    elseif used + needs > limit and not policy.is_suppressed then
      local own_wait, is_held
      own_wait, own_room, is_held = wait_for(rule, cost)
      -- A wait for settled costs outranks one for held ones.
      if not refusing or (is_provisional and not is_held) or (is_provisional == is_held and own_wait >= wait) then
        refusing, wait, is_provisional = index, own_wait, is_held
      end
    end
    if not room or own_room < room then room = own_room end
  end
  local flags, is_over = IS_REFUSED, refusing or shed_by
  if not refusing then
    refusing, room = slots_rule or shed_by or 1, nil
    if slots_rule then wait, is_provisional = SECOND, true end
  end
  if policy.blocks > 0 and is_over and not is_provisional and not record[BLOCK] then
    -- Shedding names no wait, but a whole window without admissions always ends it.
    local earlier = total(BLOCKS_IN_A_ROW)
    local length = unpack('<d', policy.block_lengths, 8 * min(earlier, policy.blocks - 1) + 1)
    local tail = max((wait or policy[refusing].length) - length, 0)
    put(BLOCK, now + length + tail, tail)
    if policy.blocks > 1 then put(BLOCKS_IN_A_ROW, now + length + DAY, earlier + 1) end
    flags = flags + STARTS_BLOCK
  end
  local left, block_wait = blocked_for(policy.blocks > 0)
  if left then
    wait = max(wait or 0, block_wait)
  elseif is_provisional then
    flags = flags + IS_PROVISIONAL
  end
  return flags, pack('<dddd', refusing, wait or NONE, room or NONE, left or NONE)
end

-- The time of the reset is kept for as long as a charge from before it could be given back.
local function reset()
  local last, time = now, max(now, total(LAST_RESET) + 1)
  for id, series in next, record do
    local kind = id % 256
    local is_kept = kind == OVERRIDE or kind == REQUEST_SLOTS or kind == INSTANCE_SLOTS or kind == CREDIT or kind == GRANTS
    local has_ended = (id == MONTH_TOTAL or id == EARLIER_TOTAL) and series[EXPIRES] - KEPT_FOR <= now
    if not is_kept and not has_ended then
      record[id], changed = nil, true
      if kind == HELD or kind == HELD_TOKENS then
        last = max(last, min(series[EXPIRES], now + SECOND))
      elseif kind ~= BLOCK and kind ~= MANUAL_BLOCK and kind ~= BLOCKS_IN_A_ROW then
        last = max(last, series[EXPIRES])
      end
    end
  end
  if last > now then put(LAST_RESET, last, time) end
end

local function unblock(policy)
  local block, row, wait = record[BLOCK], record[BLOCKS_IN_A_ROW], 0
  for _, rule in ipairs(policy) do
    local limit, used, needs, highest_cost = standing(rule, 1)
    if not rule.slots and not policy.is_suppressed and highest_cost > 0 and used + needs > limit then
      local own_wait, _, is_held = wait_for(rule, 1)
      if not is_held then wait = max(wait, own_wait) end
    end
  end
  if block and policy.blocks == 0 then wait = block[EXPIRES] - now end
  set_entries(MANUAL_BLOCK, '')
  if block and wait > 0 then put(BLOCK, now + wait, wait) else set_entries(BLOCK, '') end
  if row then put(BLOCKS_IN_A_ROW, min(row[EXPIRES], now + DAY), row[AMOUNT]) end
end

-- Without a window, it removes them all.
local function set_override(policy, seconds, limit)
  if seconds then put(seconds * 256 + OVERRIDE, FOREVER, limit) end
  has_zero_override = false
  for id, series in next, record do
    if id % 256 ~= OVERRIDE then
    elseif not seconds then
      record[id], changed = nil, true
    elseif series[AMOUNT] == 0 then
      has_zero_override = true
    end
  end
  if not seconds then return update_buckets(policy) end
  take_tokens({ base = seconds * 256, id = seconds * 256 + BUCKET, length = seconds * SECOND }, 0)
end

-- Carries out any action but a spend. Each action names its own numbers.
local function manage(policy, action, ...)
  local grant_result, settled, settled_at = NONE
  if action == SETTLE or action == RENEW then
    local charged, cost, charged_at, held_at = ...
    if action == SETTLE then settled, settled_at = charged, charged_at end
    for index = 1, #policy do
      local rule = policy[index]
      local taken = max(charged - rule.covered, 0)
      if rule.slots then
      elseif action == SETTLE then
        settle(policy, rule, taken, max(cost - rule.counted, 0), charged_at, held_at)
      elseif taken > 0 then
        renew(rule, taken, charged_at, held_at)
      end
    end
  elseif action == COUNT_SLOTS then
    local rule, freed, least, most = policy[#policy], ...
    set_slots(rule, min(max(total(rule.id) - freed, least), most))
  elseif action == ADD_SHED_LOAD then
    local index, cost = ...
    add_load(policy, policy[index], cost)
  elseif action == SET_OVERRIDE then
    set_override(policy, ...)
  elseif action == CLEAR_OVERRIDES then
    set_override(policy)
  elseif action == SET_BLOCK then
    put(MANUAL_BLOCK, max(now + ..., record[MANUAL_BLOCK] and record[MANUAL_BLOCK][EXPIRES] or 0), 0)
  elseif action == UNBLOCK then
    unblock(policy)
  elseif action == TOUCH then
    if unpack('<I7', pack('<I7', FOREVER)) ~= FOREVER then error('ERR a 64-bit build of Redis is needed', 0) end
    changed = true
  elseif action == RESET then
    reset()
  elseif action == GRANT then
    grant_result = grant(...)
  end
  local fields = ''
  if policy.calendar or action == READ or action == INSPECT or action == GRANT then
    fields = describe_billing(policy, '', grant_result, settled, settled_at)
  end
  if action == INSPECT then
    -- The caller reads the record itself.
    local value = values[open_key] or ''
    fields = fields .. pack('<dd', wall, #value) .. value
  end
  local left, wait = blocked_for(true)
  if not left then return 0, fields end
  return IS_REFUSED, fields .. pack('<dddd', 1, wait, NONE, left)
end

-- Saves the open record, and packs a part's answer. A refusal holds even if it cannot be saved.
local function answer(policy, flags, charged, fields, must_save)
  if damaged and damaged[open_key] then flags, changed, damaged[open_key] = flags + WAS_DAMAGED, true, nil end
  if changed then
    local value, error = save(KEYS[open_key])
    if value then
      values[open_key] = value
    elseif must_save then
      flags, write_error = flags + NOT_SAVED, error
    end
  end
  if has_zero_override then flags = flags + HAS_ZERO_OVERRIDE end
  local packed = pack('<Bddddd', flags, charged, ticket(), quota(policy[1]))
  for index = 2, #policy do packed = packed .. pack('<ddd', quota(policy[index])) end
  return fields == '' and packed or packed .. fields
end

-- Charges a part for the requests that its step admits, and refuses the others if it is why.
local function conclude(part, times, admitted)
  local policy, cost, fits, lease, flags, fields = part.policy, part.cost, part.fits, part.lease, 0, ''
  local charged = fits < admitted and fits or admitted
  if part.share then flags, fields = HAS_SHARE, pack('<d', part.share) end
  if lease > 0 then
    lease = charged == times and min(lease, floor((part.room - charged * cost) / LEASE_SHARE)) or 0
    if lease < cost then lease = 0 end
  end
  local lease_lifetime, drawn = spend(policy, part.action, cost, charged, lease)
  if lease > 0 then flags, fields = flags + HAS_LEASE, fields .. pack('<dd', lease, lease_lifetime) end
  if fits < times and fits <= admitted then
    local refusal_flags, refusal = refuse(policy, cost, part.shed_by)
    flags, fields = flags + refusal_flags, fields .. refusal
  end
  if policy.calendar then fields = describe_billing(policy, drawn, NONE) .. fields end
  return answer(policy, flags, charged, fields, charged > 0)
end

-- Offers the costs that are past a limit of the suppressed strategy. Returns whether the request passes.
local function shed(parts, count)
  for index = 1, count do
    local part = parts[index]
    if part.may_shed then
      use(part.key)
      part.shed_by, part.share = offer(part.policy, part.cost, part.draw)
      if part.shed_by then part.fits = 0 end
      if part.shed_by and not part.policy.is_shadow then return false end
    end
  end
  return true
end

local parts = {}

-- Runs the step that starts at `at`. It stands for `times` equal requests, and has a part for each of
-- their limiters. Returns where it ends, and its parts' answers.
local function run(at)
  local count, admitted, any_may_shed = 0, nil, false
  local times, parts_after, key, argument, action, cost, lease, draw, extra
  open_key, set_aside, write_error = nil, nil, nil
  repeat
    times, parts_after, key, argument, action, cost, lease, draw, extra, at = unpack('<I2I2I2I2Bdddd', steps, at)
    local policy = policies[argument] or parse_policy(ARGV[argument])
    policies[argument] = policy
    use(key)
    if action > HOLD then
      local flags, fields = manage(policy, action, cost, lease, draw, extra)
      return at, answer(policy, flags, 0, fields, true)
    end
    local fits, room, may_shed = judge(policy, cost, times)
    if may_shed then fits, any_may_shed = 1, true end
    admitted = admitted or times
    if fits < admitted and not policy.is_shadow then admitted = fits end
    count = count + 1
    local part = parts[count] or {}
    part.key, part.policy, part.action, part.cost, part.lease, part.draw = key, policy, action, cost, lease, draw
    part.fits, part.room, part.may_shed, part.shed_by, part.share = fits, room, may_shed, false, false
    parts[count] = part
  until parts_after == 0

  -- A request that a hard limit refuses must not add to the load that others are shed by.
  if any_may_shed and admitted > 0 and not shed(parts, count) then admitted = 0 end
  local answers
  for index = 1, count do
    use(parts[index].key)
    local own = conclude(parts[index], times, admitted)
    answers = answers and answers .. own or own
  end
  return at, answers
end

local function run_steps()
  while at <= #steps do
    local ends, answers = run(at)
    count, at = count + 1, ends
    replies[count] = write_error and { answers, write_error } or answers
  end
end
while true do
  local is_done, failure = pcall(run_steps)
  if is_done then return replies end
  if not values[open_key] then error(failure, 0) end
  -- The record is replaced and its step run again, so that it fails neither its client nor others.
  damaged = damaged or {}
  damaged[open_key], values[open_key] = true, false
end
