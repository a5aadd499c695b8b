-- What each kind of rule does with the open record. It follows billing.lua, and the Rust file for each
-- rule in `record/` gives the reasons.
local HOLD_LIFETIME, SLOT_LIFETIME = 30 * SECOND, 20 * SECOND

-- A policy is a list of rules, and the terms that they are applied under. `script.rs` packs it.
local function parse_policy(packed)
  local is_suppressed, is_shadow, hard_factor, factor_lifetime, blocks, at = unpack('<BBddB', packed)
  local rules_end = #packed - 8 * blocks
  local policy = {
    is_suppressed = is_suppressed == 1, is_shadow = is_shadow == 1, blocks = blocks, block_lengths = sub(packed, rules_end + 1),
    hard_factor = hard_factor, factor_lifetime = factor_lifetime,
    -- The load offered matters only between the limit and a higher hard limit.
    is_gradual = is_suppressed == 1 and hard_factor > 1,
  }
  while at <= rules_end do
    local kind, limit, counted, covered, seconds, width
    kind, limit, counted, covered, seconds, width, at = unpack('<Bddddd', packed, at)
    local rule = {
      id = seconds * 256 + (is_suppressed == 1 and SUPPRESSED or ABSOLUTE), base = seconds * 256,
      limit = limit, counted = counted, covered = covered, length = seconds * SECOND, width = width,
    }
    if kind == AT_ONCE_RULE then
      local instance
      rule.slots, instance, rule.withdrawn, at = unpack('<ddd', packed, at)
      rule.id = instance * 256 + INSTANCE_SLOTS
    elseif kind == CALENDAR_RULE then
      -- The caller knows the calendar, and Redis's clock says which period it is.
      local starts, ends, next_ends, is_month, drawn_size
      starts, ends, next_ends, is_month, drawn_size, at = unpack('<ddddd', packed, at)
      rule.is_month, rule.drawn, at = is_month == 1, sub(packed, at, at + drawn_size - 1), at + drawn_size
      -- The last is the longest, and takes credit.
      if policy.calendar then policy.calendar.takes_credit = false end
      policy.calendar, rule.takes_credit = rule, true
      local length = wall < ends and ends - starts or next_ends - ends
      rule.starts = ends + floor((wall - ends) / length) * length
      rule.id, rule.ends = rule.base + CALENDAR, rule.starts + length
    elseif kind == BUCKET_RULE then
      rule.rate, at = unpack('<d', packed, at)
      rule.id = rule.base + BUCKET
    end
    policy[#policy + 1] = rule
  end
  return policy
end

-- The time of a charge that is made now. One that follows a reset within one call must be told from one
-- that came before it.
local function ticket()
  local reset = record[LAST_RESET]
  return reset and reset[AMOUNT] >= now and reset[AMOUNT] + 1 or now
end

local function was_reset_since(time)
  return record[LAST_RESET] and time <= record[LAST_RESET][AMOUNT]
end

-- A bucket's entry expires when it is full. The amount is 1000 times its rate, plus the nanoseconds by
-- which that expiry was rounded up.
--
-- Returns the nanoseconds until it is full, those in which it gains a token, the tokens that are held,
-- its rate, and the holds that have not lapsed if the record is outdated.
local function read_bucket(rule)
  local override, series, holds = record[rule.base + OVERRIDE], record[rule.id], record[rule.base + HELD_TOKENS]
  local rate = max(min(override and override[AMOUNT] or rule.rate, MAX_RATE), 1)
  local interval, debt, held, is_outdated = max(floor(rule.length * 1000 / rate), 1), -FOREVER, 0, false
  if series then
    local rounding = series[AMOUNT] % 1000
    local old_rate = (series[AMOUNT] - rounding) / 1000
    debt = (series[EXPIRES] - now) * 1000 - rounding
    if old_rate ~= rate then
      debt, is_outdated = min(floor(debt / max(floor(rule.length * 1000 / old_rate), 1) * interval), MAX_DEBT), true
    end
  end
  local packed, at = '', 1
  if holds then
    packed, held = entries(rule.base + HELD_TOKENS), holds[TOTAL]
    while at < #packed and unpack(ENTRY, packed, at) <= now do
      local expires, amount = unpack(ENTRY, packed, at)
      debt = max(debt, (expires - now) * 1000) + amount * interval
      held, at, is_outdated = held - amount, at + ENTRY_SIZE, true
    end
  end
  return max(min(debt, MAX_DEBT), 0), interval, held, rate, is_outdated and sub(packed, at)
end

-- Takes that many tokens from a bucket, or puts them back.
local function take_tokens(rule, tokens)
  local debt, interval, held, rate, live_holds = read_bucket(rule)
  if live_holds then set_entries(rule.base + HELD_TOKENS, live_holds, held) end
  if tokens == 0 and not live_holds then return end
  debt = min(debt + tokens * interval, MAX_DEBT)
  if debt > 0 then put(rule.id, now + ceil(debt / 1000), rate * 1000 + -debt % 1000) else set_entries(rule.id, '') end
end

-- The part of what is used that running requests hold. Earlier releases stored a bucket's holds as a
-- window's.
local function held_of(rule, held_tokens)
  local is_a_windows = rule.rate and (record[rule.base + ABSOLUTE] or record[rule.base + CALENDAR])
  return (held_tokens or 0) + (is_a_windows and 0 or total(rule.base + HELD))
end

-- How much the client may use under the rule, what it has used, what a request of this cost must find
-- room for, and the highest cost that any wait makes room for.
local function standing(rule, cost)
  local override, used = record[rule.base + OVERRIDE], 0
  if rule.slots then
    cost, used = rule.slots, rule.withdrawn
    for id, series in next, record do
      if id % 256 == INSTANCE_SLOTS then used = used + series[AMOUNT] end
      if id == REQUEST_SLOTS then used = used + #series[OLDER] / ENTRY_SIZE + 1 end
    end
  elseif rule.rate then
    local debt, interval, held = read_bucket(rule)
    used = ceil(debt / interval) + held_of(rule, held)
  else
    local series = record[rule.id]
    if series then used = series[TOTAL] end
  end
  local limit, needs = override and override[AMOUNT] or rule.limit, cost > rule.counted and cost - rule.counted or 0
  if not rule.takes_credit then return limit, used, needs, limit end
  local added_room, credit = credit_room(rule, limit, used)
  return limit + added_room, used, needs, limit + credit
end

-- What an answer says of the rule: the client's own limit, what it has used, and when that next falls.
local function quota(rule)
  local override, series = record[rule.base + OVERRIDE], record[rule.id]
  local own_limit = override and override[AMOUNT] or NONE
  if rule.slots then return own_limit, select(2, standing(rule, 0)), NONE end
  if rule.rate then
    local debt, interval, held = read_bucket(rule)
    return own_limit, ceil(debt / interval) + held_of(rule, held), ceil(((debt - 1) % interval + 1) / 1000)
  end
  if not series then return own_limit, 0, rule.ends and rule.ends - wall or NONE end
  return own_limit, series[TOTAL], oldest_expiry(series) - now
end

-- Makes this the number of the client's requests that are running on the caller's instance.
local function set_slots(rule, count)
  if count > 0 then return put(rule.id, now + SLOT_LIFETIME, count) end
  if record[rule.id] then set_entries(rule.id, '') end
end

local function charge(rule, amount)
  if rule.slots then return set_slots(rule, total(rule.id) + amount) end
  if rule.rate then return take_tokens(rule, amount) end
  if rule.ends then return charge_calendar(rule, amount) end
  add(rule.id, now + rule.length, amount, rule.width)
end

-- Where a hold is noted, in the arguments of `add` and `remove`.
local function hold_entry(rule, charged_at, held_at, amount)
  local lapse = held_at + HOLD_LIFETIME
  if rule.rate then return rule.base + HELD_TOKENS, lapse, amount, SECOND end
  if rule.ends then return rule.base + HELD, lapse, amount, SECOND end
  return rule.base + HELD, min(charged_at + rule.length, lapse), amount, min(rule.width, SECOND)
end

local function hold_tokens(rule, held_at, amount)
  take_tokens(rule, 0)
  add(hold_entry(rule, held_at, held_at, amount))
  local debt, interval, held = read_bucket(rule)
  local keep = held_at + HOLD_LIFETIME + ceil(min(debt + held * interval, MAX_DEBT) / 1000)
  put(KEEP, max(keep, record[KEEP] and record[KEEP][EXPIRES] or 0), 0)
end

-- Ends a hold on a bucket. Returns how much of it had lapsed, and so has taken its tokens already.
local function release_tokens(rule, held_at, amount)
  take_tokens(rule, 0)
  local released = remove(hold_entry(rule, held_at, held_at, amount))
  local may_have_lapsed = held_at + HOLD_LIFETIME < now + SECOND and not was_reset_since(held_at)
  return may_have_lapsed and amount - released or 0
end

-- As `charge`, for an amount that will be settled.
local function hold(rule, held_at, amount)
  if rule.rate then return hold_tokens(rule, held_at, amount) end
  charge(rule, amount)
  if not rule.slots then add(hold_entry(rule, held_at, held_at, amount)) end
end

-- Whether a cost that was charged at that time is no longer in the window.
local function has_left(rule, charged_at)
  if rule.ends then return charged_at - skew * 1000 < rule.starts end
  return charged_at + rule.length <= now
end

-- Takes `charged` back, and counts `due` from now. `held_at` is NONE for a cost that was not held.
local function settle(policy, rule, charged, due, charged_at, held_at)
  local was_kept = charged > 0 and not was_reset_since(charged_at)
  if rule.rate then
    local taken = held_at ~= NONE and release_tokens(rule, held_at, charged) or was_kept and charged or 0
    return take_tokens(rule, due - taken)
  end
  if rule.takes_credit and (rule.drawn ~= '' or record[CREDIT]) then
    settle_credit(rule, charged, due, has_left(rule, charged_at), was_reset_since(charged_at))
  end
  if has_left(rule, charged_at) then
    if rule.is_month and was_kept then refund_total(charged_at, max(charged - due, 0)) end
    due = due - charged
  elseif was_kept then
    if rule.ends then
      remove(rule.id, rule.ends + skew * 1000, charged, FOREVER)
      if rule.is_month then refund_total(charged_at, charged) end
    else
      take(rule.id, charged_at + rule.length, charged, rule.width)
    end
    if policy.is_gradual then remove(rule.base + OFFERED, charged_at + rule.length, charged, rule.width) end
  end
  if was_kept and held_at ~= NONE then remove(hold_entry(rule, charged_at, held_at, charged)) end
  if due > 0 then charge(rule, due) end
  drop_empty_newest(rule.id)
end

-- What an answer says of calendar windows and credit. `settled` was charged at `charged_at`.
local function describe_billing(policy, drawn, grant_result, settled, charged_at)
  local packed = ''
  for index = 1, #policy do
    local rule = policy[index]
    if rule.ends then
      local override = record[rule.base + OVERRIDE]
      local limit, ceiling, used, _, highest_cost = override and override[AMOUNT] or rule.limit, standing(rule, 0)
      local held, previous = min(total(rule.base + HELD), used), rule.is_month and previous_total(rule) or 0
      local in_earlier_period = settled and has_left(rule, charged_at) and max(settled - rule.covered, 0) or 0
      packed = packed .. pack('<ddddd', ceiling - limit, highest_cost - limit, held, previous, in_earlier_period)
    end
  end
  return packed .. pack('<ddd', total(CREDIT), grant_result, #drawn / 16) .. drawn
end

-- Makes a hold last from now on.
local function renew(rule, amount, charged_at, held_at)
  if rule.rate then
    take_tokens(rule, -release_tokens(rule, held_at, amount))
    hold_tokens(rule, ticket(), amount)
  elseif not has_left(rule, charged_at) and not was_reset_since(charged_at) then
    remove(hold_entry(rule, charged_at, held_at, amount))
    add(hold_entry(rule, charged_at, ticket(), amount))
  end
end

-- For a cost that does not fit in a window or a bucket: how long until it does, the room after that wait,
-- and whether only running requests stand in its way.
local function wait_for(rule, cost)
  local limit, used, needs, highest_cost = standing(rule, cost)
  local debt, interval, held_tokens
  if rule.rate then debt, interval, held_tokens = read_bucket(rule) end
  local held = held_of(rule, held_tokens)
  if used - held + needs <= limit then return SECOND, cost, true end
  if rule.takes_credit and (record[CREDIT] or record[rule.base + PAID]) then
    return record[rule.id][EXPIRES] - now, highest_cost, false
  end
  -- A retry must find room for all of its cost, even if some of this request's is paid.
  if rule.rate then return ceil(min(debt + (held + cost - limit) * interval, MAX_DEBT) / 1000), cost, false end
  local packed, at, expires, freed = entries(rule.id), 1
  repeat
    expires, freed, at = unpack(ENTRY, packed, at)
    used = used - freed
  until used + cost <= limit
  return expires - now, limit - used, false
end

local function add_load(policy, rule, amount)
  if policy.is_gradual and not rule.slots then add(rule.base + OFFERED, now + rule.length, amount, rule.width) end
end

-- The share of requests to shed between the limit and the hard limit, as Trypema works it out.
local function shed_share(policy, rule, limit, hard_limit, used)
  local cached, id = record[rule.base + FACTOR], rule.base + OFFERED
  if cached then return cached[AMOUNT] / 1e9 end
  local offered = max(total(id), used)
  if offered >= hard_limit then return 1 end
  if used < limit then return 0 end

  local packed, last_second = entries(id), 0
  for at = #packed - ENTRY_SIZE + 1, 1, -ENTRY_SIZE do
    local expires, amount = unpack(ENTRY, packed, at)
    if now - (expires - rule.length) > SECOND then break end
    last_second = last_second + amount
  end
  local seconds = rule.length / SECOND
  local share = 1 - limit / seconds / max(offered / seconds, last_second)
  local expires = min(now + policy.factor_lifetime, oldest_expiry(record[id] or record[rule.id]))
  put(rule.base + FACTOR, expires, floor(share * 1e9))
  return share
end

-- Admits or sheds a cost that is past a limit. One window decides for all, so that a shed request
-- spends none: the longest that is past its hard limit, or else the longest that is past its limit.
-- Returns the index of that window if it sheds the cost, and the share being shed.
local function offer(policy, cost, draw)
  local deciding, share
  for index, rule in ipairs(policy) do
    local limit, used, needs = standing(rule, cost)
    if rule.slots then
    elseif used + needs > floor((limit + 0.001) * policy.hard_factor) then
      deciding, share = index, 1
    elseif used + needs > limit and not share then
      deciding = index
    end
  end
  local rule = policy[deciding]
  local limit, used, needs = standing(rule, cost)
  local hard_limit = floor((limit + 0.001) * policy.hard_factor)
  if not share and used + needs == hard_limit then return end
  share = share or shed_share(policy, rule, limit, hard_limit, used)
  if draw >= share then return nil, share end
  add_load(policy, rule, cost)
  return deciding, share
end

