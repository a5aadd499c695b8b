-- What each kind of rule does with the open record. It follows record.lua.
local NONE, SECOND = -1, 1e6
-- A hold that is never settled, as when its instance was killed, becomes a plain count after this.
local LONGEST_HOLD = 300 * SECOND
-- The slots of an instance that no longer renews them are free after this.
local SLOT_LIFETIME = 20 * SECOND
-- A bucket's rate must fit in an amount, and its debt is at most 3650 days, in nanoseconds.
local MAX_RATE, MAX_DEBT = 9e12, 3650 * 86400 * 1e9

-- A bucket's rate as it is stored, and the nanoseconds in which it gains a token.
local function pace(rule, rate)
  rate = max(min(rate, MAX_RATE), 1)
  return rate, max(floor(rule.length * 1000 / rate), 1)
end

-- A policy is a list of rules, and the terms that they are applied under. `script.rs` packs it.
local function parse_policy(packed)
  local is_suppressed, is_shadow, block_for, hard_factor, factor_lifetime, at = unpack('<BBddd', packed)
  local policy = {
    is_suppressed = is_suppressed == 1, is_shadow = is_shadow == 1, block_for = block_for,
    hard_factor = hard_factor, factor_lifetime = factor_lifetime,
    -- The load offered matters only between the limit and a higher hard limit.
    is_gradual = is_suppressed == 1 and hard_factor > 1,
  }
  while at <= #packed do
    local kind, limit, counted, covered, rule
    kind, limit, counted, covered, at = unpack('<Bddd', packed, at)
    if kind == AT_ONCE_RULE then
      local slots, instance, withdrawn
      slots, instance, withdrawn, at = unpack('<ddd', packed, at)
      rule = {
        slots = slots, withdrawn = withdrawn, id = instance * 256 + INSTANCE_SLOTS, base = 0,
        limit = limit, counted = counted, covered = covered,
      }
    else
      local seconds, width
      seconds, width, at = unpack('<dd', packed, at)
      rule = {
        id = seconds * 256 + (is_suppressed == 1 and SUPPRESSED or ABSOLUTE), base = seconds * 256,
        limit = limit, counted = counted, covered = covered, length = seconds * SECOND, width = width,
      }
    end
    if kind == CALENDAR_RULE then
      -- The caller knows the calendar, and Redis's clock says which period it is.
      local starts, ends, next_ends
      starts, ends, next_ends, at = unpack('<ddd', packed, at)
      local length = wall < ends and ends - starts or next_ends - ends
      rule.starts = ends + floor((wall - ends) / length) * length
      rule.id, rule.ends = rule.base + CALENDAR, rule.starts + length
    elseif kind == BUCKET_RULE then
      rule.rate, at = unpack('<d', packed, at)
      rule.id, rule.rate, rule.interval = rule.base + BUCKET, pace(rule, rule.rate)
    end
    policy[#policy + 1] = rule
  end
  return policy
end

-- Takes that many tokens from a bucket, or puts them back. Returns the nanoseconds until it is full, and
-- those in which it gains a token. Its entry expires when it is full. The amount is 1000 times its rate,
-- plus the nanoseconds by which that expiry was rounded up.
local function take_tokens(rule, tokens)
  local override, series, debt = record[rule.base + OVERRIDE], record[rule.id], 0
  local rate, interval = rule.rate, rule.interval
  if override then rate, interval = pace(rule, override[AMOUNT]) end
  local old_rate = rate
  if series then
    local rounding = series[AMOUNT] % 1000
    debt, old_rate = (series[EXPIRES] - now) * 1000 - rounding, (series[AMOUNT] - rounding) / 1000
    if old_rate ~= rate then debt = floor(debt / select(2, pace(rule, old_rate)) * interval) end
  end
  if tokens ~= 0 or old_rate ~= rate then
    debt = debt + tokens * interval
    if debt > MAX_DEBT then debt = MAX_DEBT elseif debt < 0 then debt = 0 end
    put(rule.id, now + ceil(debt / 1000), rate * 1000 + -debt % 1000)
  end
  return debt, interval
end

-- The client's limit under the rule, what it has used, and what a request of this cost must find
-- room for.
local function standing(rule, cost)
  local override, used = record[rule.base + OVERRIDE], 0
  if rule.slots then
    cost, used = rule.slots, rule.withdrawn
    for id, series in pairs(record) do
      if id % 256 == INSTANCE_SLOTS then used = used + series[AMOUNT] end
      if id == REQUEST_SLOTS then used = used + #series[OLDER] / ENTRY_SIZE + 1 end
    end
  elseif rule.rate then
    -- Held costs take their tokens when they are settled.
    local debt, interval = take_tokens(rule, 0)
    used = ceil(debt / interval) + total(rule.base + HELD)
  else
    local series = record[rule.id]
    if series then used = series[TOTAL] end
  end
  return override and override[AMOUNT] or rule.limit, used, cost > rule.counted and cost - rule.counted or 0
end

-- What an answer says of the rule: the client's own limit, what it has used, and when that next falls.
local function quota(rule)
  local override, series = record[rule.base + OVERRIDE], record[rule.id]
  local own_limit = override and override[AMOUNT] or NONE
  if rule.slots then return own_limit, select(2, standing(rule, 0)), NONE end
  if rule.rate then
    local debt, interval = take_tokens(rule, 0)
    return own_limit, ceil(debt / interval) + total(rule.base + HELD), ceil(((debt - 1) % interval + 1) / 1000)
  end
  if not series then return own_limit, 0, NONE end
  return own_limit, series[TOTAL], oldest_expiry(series) - now
end

-- When a cost that was charged at `since` leaves the window.
local function expiry(rule, since)
  if not rule.ends then return since + rule.length end
  return (since - skew * 1000 < rule.starts and rule.starts or rule.ends) + skew * 1000
end

-- Where a cost that is held from `since` is noted.
local function hold_entry(rule, since, cost)
  return rule.base + HELD, min(expiry(rule, since), since + LONGEST_HOLD), cost, min(rule.width, SECOND)
end

-- Makes this the number of the client's requests that are running on the caller's instance.
local function set_slots(rule, count)
  if count > 0 then return put(rule.id, now + SLOT_LIFETIME, count) end
  if record[rule.id] then set_entries(rule.id, '') end
end

local function charge(policy, rule, amount)
  if rule.slots then return set_slots(rule, total(rule.id) + amount) end
  if rule.rate then return take_tokens(rule, amount) end
  local expires, series = expiry(rule, now), record[rule.id]
  -- A calendar window's period can change with a plan. What was counted then ends no later than it.
  if rule.ends and series and series[EXPIRES] > expires then put(rule.id, expires, series[TOTAL]) end
  add(rule.id, expires, amount, rule.width)
  if policy.is_gradual then add(rule.base + OFFERED, now + rule.length, amount, rule.width) end
end

-- For a cost that does not fit: how long until it does, the room after that wait, and whether only
-- running requests stand in its way.
local function wait_for(rule, cost)
  local limit, used, needs = standing(rule, cost)
  if rule.slots or used - total(rule.base + HELD) + needs <= limit then return SECOND, cost, true end
  -- A retry must find room for all of its cost, even if some of this request's is paid.
  if rule.rate then
    local debt, interval = take_tokens(rule, 0)
    return ceil(min(debt + (total(rule.base + HELD) + cost - limit) * interval, MAX_DEBT) / 1000), cost, false
  end
  local packed, at, expires, freed = entries(rule.id), 1
  repeat
    expires, freed, at = unpack(ENTRY, packed, at)
    used = used - freed
  until used + cost <= limit
  return expires - now, limit - used, false
end

-- Takes back what was charged at `since`, and counts the final cost from now. A window that the
-- charge has already left gets only the excess.
local function amend(policy, rule, was_held, refund, due, since)
  local expires, reset = expiry(rule, since), record[LAST_RESET]
  if expires <= now and not rule.rate then
    due = due - refund
  elseif refund > 0 and not (reset and since <= reset[AMOUNT]) then
    if not rule.rate then
      take(rule.id, expires, refund, rule.width)
    elseif not was_held then
      take_tokens(rule, -refund)
    end
    if policy.is_gradual then take(rule.base + OFFERED, expires, refund, rule.width) end
    if was_held then take(hold_entry(rule, since, refund)) end
  end
  if due > 0 then charge(policy, rule, due) end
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
  if policy.is_gradual then add(rule.base + OFFERED, now + rule.length, cost, rule.width) end
  return deciding, share
end

