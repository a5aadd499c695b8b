-- What every script starts with: the layout of a record, and the time in microseconds.
local spread, pack, unpack, sub = unpack, struct.pack, struct.unpack, string.sub
local min, max, floor, ceil, next, try = math.min, math.max, math.floor, math.ceil, next, redis.pcall

local HEADER, SERIES, ENTRY, ENTRY_SIZE = '<I7I5', '<I5I2I7I7', '<I7I7', 14
-- Each call of `struct` costs as much as a rule, so the header goes with the first series.
local HEADER_AND_SERIES, HEADER_SIZE = '<I7I5I5I2I7I7', 12
-- A series' id is 256 times its window in seconds, plus one of these.
local ABSOLUTE, SUPPRESSED, OFFERED, FACTOR, HELD, OVERRIDE, BLOCK, CALENDAR = 0, 1, 2, 3, 4, 5, 6, 7
local REQUEST_SLOTS, LAST_RESET, INSTANCE_SLOTS, BUCKET, MANUAL_BLOCK = 8, 9, 10, 11, 12
local HELD_TOKENS, KEEP, CREDIT, PAID, MONTH_TOTAL, EARLIER_TOTAL, GRANTS = 13, 14, 15, 16, 17, 18, 19
local BLOCKS_IN_A_ROW = 20
local FOREVER = 2 ^ 53
local MAX_COUNT = 999999999999999
local NONE, SECOND = -1, 1e6
-- A bucket's rate must fit in an amount, and its debt is at most 3650 days, in nanoseconds.
local MAX_RATE, MAX_DEBT = 9e12, 3650 * 86400 * 1e9

local clock = redis.call('TIME')
local wall = clock[1] * 1e6 + clock[2]
