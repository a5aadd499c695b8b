-- Runs a batch of steps on clients' records. It follows rules.lua, and `local/client.rs` makes the
-- same decisions in process. `transport/batch.rs` lays out the steps, and `script.rs` packs each part
-- and reads its answer.

-- A lease is at most this fraction of what is left, so that 8 instances leave under 5% unspent.
local LEASE_SHARE = 128

local steps, policies, values = ARGV[1], {}, redis.call('MGET', spread(KEYS))
-- The index of the key that is open, the keys whose records were damaged, and why the step that is
-- running could not be saved.
local open_key, damaged, write_error

-- What is left of the client's blocks, and of the wait that it is told. A manual block always counts.
--
-- The entry of a `block_for` expires at the time that the client was told. Its amount is how much of that
-- wait comes after the block: no refusal in it starts another, so retries never move that time.
local function blocked_for(with_block_for)
  local block, manual, left, wait = with_block_for and record[BLOCK], record[MANUAL_BLOCK], 0, 0
  if block and block[EXPIRES] - block[AMOUNT] > now then
    left, wait = block[EXPIRES] - block[AMOUNT] - now, block[EXPIRES] - now
  end
  if manual then left, wait = max(left, manual[EXPIRES] - now), max(wait, manual[EXPIRES] - now) end
  if left > 0 then return left, wait end
end

-- Returns the refusal's flags and fields, and starts a block if one is due.
local function refuse(policy, cost, shed_by)
  local refusing, wait, room, is_provisional, slots_rule
  for index, rule in ipairs(policy) do
    local limit, used, needs = standing(rule, cost)
    if has_zero_override or limit == 0 or (rule.slots or cost) > limit then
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
  if policy.block_for > 0 and is_over and not is_provisional and not record[BLOCK] then
    -- Shedding names no wait, but a whole window without admissions always ends it.
    local tail = max((wait or policy[refusing].length) - policy.block_for, 0)
    put(BLOCK, now + policy.block_for + tail, tail)
    flags = flags + STARTS_BLOCK
  end
  local left, block_wait = blocked_for(policy.block_for > 0)
  if left then
    wait = max(wait or 0, block_wait)
  elseif is_provisional then
    flags = flags + IS_PROVISIONAL
  end
  return flags, pack('<dddd', refusing, wait or NONE, room or NONE, left or NONE)
end

-- Carries out any action but a spend. Each action names its own numbers.
local function manage(policy, action, ...)
  if action == SETTLE or action == REFUND then
    local charged, cost, since = ...
    for _, rule in ipairs(policy) do
      if not rule.slots then
        amend(policy, rule, action == SETTLE, max(charged - rule.covered, 0), cost - rule.counted, since)
      end
    end
  elseif action == COUNT_SLOTS then
    local rule, freed, least, most = policy[#policy], ...
    set_slots(rule, min(max(total(rule.id) - freed, least), most))
  elseif action == ADD_SHED_LOAD then
    local index, cost = ...
    add(policy[index].base + OFFERED, now + policy[index].length, cost, policy[index].width)
  elseif action == SET_OVERRIDE then
    local seconds, limit = ...
    put(seconds * 256 + OVERRIDE, FOREVER, limit)
  elseif action == SET_BLOCK then
    put(MANUAL_BLOCK, now + ..., 0)
  elseif action == TOUCH then
    if unpack('<I7', pack('<I7', FOREVER)) ~= FOREVER then error('ERR a 64-bit build of Redis is needed', 0) end
    changed = true
  elseif action == RESET then
    -- The time of the reset is kept for as long as a charge from before it could be given back.
    local last, time = 0, max(now, total(LAST_RESET) + 1)
    for id, series in pairs(record) do
      local kind = id % 256
      if kind ~= OVERRIDE and kind ~= REQUEST_SLOTS and kind ~= INSTANCE_SLOTS then
        record[id], changed = nil, true
        if kind ~= BLOCK and kind ~= MANUAL_BLOCK then last = max(last, series[EXPIRES]) end
      end
    end
    if last > 0 then put(LAST_RESET, last, time) end
  end
  if action == SET_OVERRIDE or action == CLEAR_OVERRIDES then
    has_zero_override = false
    for id, series in pairs(record) do
      if id % 256 ~= OVERRIDE then
      elseif action == CLEAR_OVERRIDES then
        record[id], changed = nil, true
      elseif series[AMOUNT] == 0 then
        has_zero_override = true
      end
    end
  end
end

-- Runs the parts of a step, starting at `from`. The step stands for `times` equal requests, of which the
-- parts before have admitted `admitted`. Each part is judged on the way in, and charged on the way
-- out, when all have had their say. Returns where the step ends, how many requests it admitted, and
-- the answers, the last part's first.
local function run(from, admitted)
  local times, parts_after, key, argument, action, cost, lease, draw, at = unpack('<I2I2I2I2Bddd', steps, from)
  admitted = admitted or times
  local policy = policies[argument]
  if not policy then
    policy = parse_policy(ARGV[argument])
    policies[argument] = policy
  end
  open_key = key
  open(values[key])

  local flags, charged, fields, answers = 0, 0, '', ''
  if action > HOLD then
    manage(policy, action, cost, lease, draw)
    local left, wait = blocked_for(true)
    if left then flags, fields = IS_REFUSED, pack('<dddd', 1, wait, NONE, left) end
  else
    local fits, room, may_shed, shed_by = times, MAX_COUNT, policy.is_suppressed
    for index = 1, #policy do
      local rule = policy[index]
      local limit, used, needs = standing(rule, cost)
      if limit - used < room then room = limit - used end
      if used + needs * fits > limit then
        fits = used + needs > limit and 0 or floor((limit - used) / needs)
      end
      if may_shed and rule.slots and used + needs > limit then may_shed = false end
      if limit == 0 or (rule.slots or cost) > limit then fits, may_shed = 0, false end
    end
    if has_zero_override or record[MANUAL_BLOCK] or (record[BLOCK] and blocked_for(policy.block_for > 0)) then
      fits = 0
    elseif fits == 0 and may_shed then
      -- A request that another part has refused must not add to the load.
      local share
      if admitted > 0 then shed_by, share = offer(policy, cost, draw) end
      if share then flags, fields = HAS_SHARE, pack('<d', share) end
      fits = shed_by and 0 or 1
    end
    if fits < admitted and not policy.is_shadow then admitted = fits end

    if parts_after > 0 then
      local value, own = values[key], { record, now, skew, changed, key_expires, has_zero_override }
      at, admitted, answers = run(at, admitted)
      open_key, record, now, skew, changed, key_expires, has_zero_override = key, spread(own)
      if values[key] ~= value then open(values[key]) end
    end

    charged = fits < admitted and fits or admitted
    if lease > 0 then
      lease = charged == times and min(lease, floor((room - charged * cost) / LEASE_SHARE)) or 0
      if lease < cost then lease = 0 end
    end
    local lease_lifetime = SECOND
    for index = 1, #policy do
      local rule = policy[index]
      local amount = ((rule.slots or cost) - rule.covered) * charged
      if amount > 0 then
        if action == SPEND or not rule.rate then charge(policy, rule, amount + lease) end
        if action == HOLD and not rule.slots then add(hold_entry(rule, now, amount)) end
        if lease > 0 then
          -- A lease is good while its bucket is open, which keeps the bound on leaving early.
          local expires = record[rule.id][EXPIRES]
          lease_lifetime = min(lease_lifetime, (rule.ends and expires or expires - rule.length + rule.width) - now)
        end
      end
    end
    if lease > 0 then flags, fields = flags + HAS_LEASE, fields .. pack('<dd', lease, lease_lifetime) end
    if fits < times and fits <= admitted then
      local refusal_flags, refusal = refuse(policy, cost, shed_by)
      flags, fields = flags + refusal_flags, fields .. refusal
    end
  end

  if damaged and damaged[key] then flags, changed, damaged[key] = flags + WAS_DAMAGED, true, nil end
  if changed then
    local value, error = save(KEYS[key])
    if value then
      values[key] = value
    elseif action > HOLD or charged > 0 then
      flags, write_error = flags + NOT_SAVED, error
    end
  end

  -- A charge that follows a reset within one call must be told from one that came before it.
  local reset = record[LAST_RESET]
  local time = reset and reset[AMOUNT] >= now and reset[AMOUNT] + 1 or now
  if has_zero_override then flags = flags + HAS_ZERO_OVERRIDE end
  local answer = pack('<Bddddd', flags, charged, time, quota(policy[1]))
  for index = 2, #policy do answer = answer .. pack('<ddd', quota(policy[index])) end
  if answers ~= '' or fields ~= '' then answer = answers .. answer .. fields end
  return at, admitted, answer
end

local replies, count, at = {}, 0, 1
local function run_steps()
  while at <= #steps do
    write_error = nil
    local ends, _, answers = run(at)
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
