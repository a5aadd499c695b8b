-- Calendar windows with their credit and their totals, as in `record/calendar.rs`, `record/credit.rs` and
-- `record/totals.rs`, which give the reasons. It follows record.lua.
local DAY = 86400 * SECOND
local KEPT_FOR, LONG_AGO, REMEMBERED_FOR = 32 * DAY, 20 * DAY, 7 * DAY
local MAX_GRANTS, MAX_EXPIRIES = 1000, 100

local function grant(first_half, second_half, amount, expires)
  local ids, credits = entries(GRANTS), entries(CREDIT)
  for at = 1, #ids, 2 * ENTRY_SIZE do
    local _, first, _, second = unpack('<I7I7I7I7', ids, at)
    if first == first_half and second == second_half then return GRANT_REPEATED end
  end
  if expires <= wall then return GRANT_EXPIRED end
  expires = expires + skew * 1000
  local others = 0
  for at = 1, #credits, ENTRY_SIZE do
    if unpack(ENTRY, credits, at) ~= expires then others = others + 1 end
  end
  if #ids >= 2 * MAX_GRANTS * ENTRY_SIZE or others >= MAX_EXPIRIES or total(CREDIT) + amount > MAX_COUNT then
    return GRANT_FULL
  end
  add(CREDIT, expires, amount, 1)
  ids = ids .. pack('<I7I7I7I7', now + REMEMBERED_FOR, first_half, now + REMEMBERED_FOR, second_half)
  set_entries(GRANTS, ids, total(GRANTS) + first_half + second_half)
  return GRANT_ADDED
end

-- The room that credit adds to a limit, and the credit that a request can count on.
local function credit_room(rule, limit, used)
  local left, paid = total(CREDIT), min(total(rule.base + PAID), used)
  local debt = left > 0 and max(used - limit - paid, 0) or 0
  return paid + left + debt, left + min(paid, total(rule.base + HELD) + rule.counted)
end

local function room_in_limit(rule, refund)
  local override = record[rule.base + OVERRIDE]
  local used = max(total(rule.id) - refund - total(rule.base + PAID), 0)
  return max((override and override[AMOUNT] or rule.limit) - used, 0)
end

-- Draws as much of the amount as there is, and notes it as paid together with `kept`. Returns the draws,
-- each a time of day and an amount.
local function pay(rule, amount, kept)
  local drawn, paid = '', kept
  while amount > 0 and record[CREDIT] do
    local expires = oldest_expiry(record[CREDIT])
    local taken = remove(CREDIT, expires, amount, 1)
    drawn, amount, paid = drawn .. pack('<dd', expires - skew * 1000, taken), amount - taken, paid + taken
  end
  if paid > 0 then add(rule.base + PAID, rule.ends + skew * 1000, paid, SECOND) end
  return drawn
end

local function settle_credit(rule, charged, due, has_left, was_reset)
  local drawn, paid = rule.drawn, 0
  for at = 1, #drawn, 16 do paid = paid + unpack('<d', drawn, at + 8) end
  local within_limit, kept, short = max(charged - paid, 0)
  if has_left then
    kept, short = max(due - within_limit, 0), due - charged - room_in_limit(rule, 0)
  elseif was_reset then
    short = max(due - room_in_limit(rule, 0), 0)
  else
    remove(rule.base + PAID, rule.ends + skew * 1000, paid, FOREVER)
    short = max(due - max(room_in_limit(rule, charged), within_limit), 0)
  end
  local kept_in_period = has_left and 0 or min(short, paid)
  kept = kept or kept_in_period
  for at = 1, #drawn, 16 do
    local expires, amount = unpack('<dd', drawn, at)
    if amount > kept and expires > wall then add(CREDIT, expires + skew * 1000, amount - kept, 1) end
    kept = max(kept - amount, 0)
  end
  pay(rule, short - kept_in_period, kept_in_period)
end

local function charge_calendar(rule, amount)
  local expires, series, paid = rule.ends + skew * 1000, record[rule.id], record[rule.base + PAID]
  -- The period can change with a plan. What was counted then ends no later than the new one.
  if series and series[EXPIRES] > expires then put(rule.id, expires, series[TOTAL]) end
  if paid and paid[EXPIRES] > expires then put(rule.base + PAID, expires, paid[TOTAL]) end
  -- Holds that are left are of an earlier period.
  if not series then record[rule.base + HELD] = nil end
  add(rule.id, expires, amount, SECOND)
  if not rule.is_month then return end

  local latest, earlier = record[MONTH_TOTAL], record[EARLIER_TOTAL]
  if earlier and earlier[EXPIRES] - KEPT_FOR > now then amount, record[EARLIER_TOTAL] = amount + earlier[AMOUNT], nil end
  if latest and latest[EXPIRES] - KEPT_FOR > now then
    amount = amount + latest[AMOUNT]
  elseif latest then
    record[EARLIER_TOTAL] = latest
  end
  put(MONTH_TOTAL, expires + KEPT_FOR, min(max(amount, total(rule.id)), 4 * MAX_COUNT))
end

local function refund_total(charged_at, amount)
  for id = EARLIER_TOTAL, MONTH_TOTAL, -1 do
    local month = record[id]
    if month and month[EXPIRES] - KEPT_FOR > min(charged_at, now) then
      if month[AMOUNT] > amount then return put(id, month[EXPIRES], month[AMOUNT] - amount) end
      return set_entries(id, '')
    end
  end
end

local function previous_total(rule)
  for id = MONTH_TOTAL, EARLIER_TOTAL do
    local month = record[id]
    if month and month[EXPIRES] - KEPT_FOR <= now then
      return month[EXPIRES] - KEPT_FOR - skew * 1000 + LONG_AGO > rule.starts and month[AMOUNT] or 0
    end
  end
  return 0
end

