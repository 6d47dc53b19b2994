"""The Lua that runs in Redis.

A table is a hash of rows and a sorted set of their keys. A log is a list and the number of its
last record. Bulk data travels as one JSON text, which both ends read in C; cjson passes bytes
above 127 through as they are, so a garbled value stays inside its own quotes.
"""

from hashlib import sha1

# Lua can unpack only a few thousand values at a time.
_IN_BATCHES = """
local function batches(command, key, items, call)
  local replies = {}
  for first = 1, #items, 2000 do
    local last = math.min(first + 1999, #items)
    local reply = (call or redis.call)(command, key, unpack(items, first, last))
    if command == 'HMGET' then
      for i = 1, #reply do replies[first + i - 1] = reply[i] or cjson.null end
    end
  end
  return replies
end

local function index(key, names, step, call)
  local members, size = {}, 0
  for i = 1, #names, step do
    members[size + 1], members[size + 2], size = '0', names[i], size + 2
  end
  batches('ZADD', key, members, call)
end
"""


class Script:
    def __init__(self, *parts: str) -> None:
        self.source = "".join(parts).encode()
        self.sha = sha1(self.source, usedforsecurity=False).hexdigest().encode()


# KEYS: rows. ARGV: the keys.
GET = Script(_IN_BATCHES, "return cjson.encode(batches('HMGET', KEYS[1], cjson.decode(ARGV[1])))")

# KEYS: rows, index. ARGV: from, to, limit. The hash is the truth: an index that was edited by
# hand is mended, if the server accepts writes.
SCAN = Script(
    _IN_BATCHES,
    """
if redis.call('HLEN', KEYS[1]) > redis.call('ZCARD', KEYS[2]) then
  index(KEYS[2], redis.call('HKEYS', KEYS[1]), 1, redis.pcall)
end
local from, limit, keys, values, size = ARGV[1], tonumber(ARGV[3]), {}, {}, 0
while size < limit do
  local names = redis.call('ZRANGEBYLEX', KEYS[2], from, ARGV[2], 'LIMIT', 0, limit - size)
  if #names == 0 then break end
  for i, value in ipairs(batches('HMGET', KEYS[1], names)) do
    if value == cjson.null then
      redis.pcall('ZREM', KEYS[2], names[i])
    else
      size = size + 1
      keys[size], values[size] = names[i], value
    end
  end
  from = '(' .. names[#names]
end
return cjson.encode({keys, values})
""",
)

# KEYS: records, head. ARGV: after, limit. Returns the head alone if there is nothing to read.
TAIL = Script("""
local size = redis.call('LLEN', KEYS[1])
local head = math.max(tonumber(redis.call('GET', KEYS[2]) or 0), size)
local first = math.max(tonumber(ARGV[1]), head - size) + 1
local last = math.min(first + tonumber(ARGV[2]) - 1, head)
if first > last then return head end
return {head, first, cjson.encode(redis.call('LRANGE', KEYS[1], first - head - 1, last - head - 1))}
""")

# KEYS: one to try a write on, then two for each step. ARGV: the steps, as [action, items].
COMMIT = Script(
    _IN_BATCHES,
    """
local steps = cjson.decode(ARGV[1])

-- A script cannot roll back, so everything that can fail comes before the first real write.
for n, step in ipairs(steps) do
  local action, items, main, side = step[1], step[2], KEYS[2 * n], KEYS[2 * n + 1]
  if action == 'expect' then
    for i = 1, #items, 2 do
      if (redis.call('HGET', main, items[i]) or cjson.null) ~= items[i + 1] then return 0 end
    end
  elseif action == 'append' or action == 'keep' then
    redis.call('LLEN', main)
    if not string.find(redis.call('GET', side) or '1', '^[1-9]%d*$') then
      return redis.error_reply(side .. ' does not hold a number')
    end
  else
    redis.call('HLEN', main)
    redis.call('ZCARD', side)
  end
end
-- A full or read-only server refuses this. Once it has accepted one write, it accepts the rest.
redis.call('SET', KEYS[1], '1')

for n, step in ipairs(steps) do
  local action, items, main, side = step[1], step[2], KEYS[2 * n], KEYS[2 * n + 1]
  if action == 'put' then
    batches('HSET', main, items)
    index(side, items, 2)
  elseif action == 'delete' then
    batches('HDEL', main, items)
    batches('ZREM', side, items)
  elseif action == 'retire' then
    for i = 1, #items, 2 do
      if redis.call('HGET', main, items[i]) == items[i + 1] then
        redis.call('HDEL', main, items[i])
        redis.call('ZREM', side, items[i])
      end
    end
  elseif action == 'append' then
    batches('RPUSH', main, items)
    redis.call('INCRBY', side, #items)
  elseif action == 'keep' then
    if items > 0 then redis.call('LTRIM', main, -items, -1) else redis.call('DEL', main) end
  end
end
return 1
""",
)

# KEYS: the cells.
PEEK = Script("""
local held = {}
for i, key in ipairs(KEYS) do held[i] = redis.call('GET', key) or cjson.null end
return cjson.encode(held)
""")

# KEYS: the cells. ARGV, for each: '=' and the old value (or nothing), the new one, milliseconds.
# Returns 1 if every swap was made, which is the usual case and the cheapest reply to read.
SWAP = Script("""
local held, all = {}, true
for i, key in ipairs(KEYS) do
  local value = redis.call('GET', key)
  if (value and '=' .. value or '') == ARGV[3 * i - 2] then
    value = ARGV[3 * i - 1]
    redis.call('SET', key, value, 'PX', ARGV[3 * i])
  else
    all = false
  end
  held[i] = value or cjson.null
end
return all and 1 or cjson.encode(held)
""")
