"""The Lua that runs in Redis, and the keys that it keeps after the namespace's prefix.

    rows:TABLE       a hash from each key to its body, which for a row in an index comes after
                     the byte 254, the instant, the index's name and the byte 254 again
    index:TABLE      a sorted set of the keys of an ordered table
    due:TABLE:INDEX  a sorted set with the instant and then the key of each row in an index
    indexes:TABLE    a sorted set of the names of the indexes that have rows
    terms:TABLE      a hash with the terms of a searchable table's rows, in up to 65,536 buckets

A bucket has a line for each of its rows: the terms, the byte 254, the key and the byte 255. UTF-8
has neither byte. Searching a million rows thus takes thousands of calls to `string.find`, where a
field for each row would take millions. The bucket is chosen by a digest of the key.

All scores are 0, so members sort by their bytes. An instant is stored in 8 bytes. It travels as 19
digits, since Lua's numbers are too coarse. Bulk data travels as one JSON text, which both ends read
in C; cjson passes bytes above 127 through as they are, so a garbled value stays inside its quotes.
"""

from hashlib import sha1
from typing import Any

import msgspec


def from_json(reply: bytes) -> Any:
    return msgspec.json.decode(reply.decode(errors="replace"))


class Script:
    def __init__(self, *parts: str) -> None:
        # Dragonfly refuses keys that a script was not given, unless the script has this comment.
        self.source = "".join(["--!df flags=allow-undeclared-keys\n", *parts]).encode()
        self.sha = sha1(self.source, usedforsecurity=False).hexdigest().encode()


# The first key that these scripts are given is `probe`. All share its prefix, and so its slot.
_SHARED = r"""
local root, null, sub = string.sub(KEYS[1], 1, -6), cjson.null, string.sub

-- Lua can unpack only a few thousand values at a time.
local function batches(command, key, items, call)
  for first = 1, #items, 2000 do
    (call or redis.call)(command, key, unpack(items, first, math.min(first + 1999, #items)))
  end
end

local function fetch(name, keys, kind)
  local values, hash = {}, root .. (kind or 'rows:') .. name
  for first = 1, #keys, 2000 do
    local reply = redis.call('HMGET', hash, unpack(keys, first, math.min(first + 1999, #keys)))
    if #keys <= 2000 then return reply end
    for i = 1, #reply do values[first + i - 1] = reply[i] end
  end
  return values
end

-- Returns the body of a stored value, and its index and instant if it has them.
local function parse(value)
  if not value then return null end
  local last = string.byte(value) == 254 and string.find(value, '\254', 10, true)
  if not last then return value end
  return sub(value, last + 1), sub(value, 10, last - 1), sub(value, 2, 9)
end

local function due_key(name, index)
  return root .. 'due:' .. string.gsub(name, '[:\\]', '\\%0') .. ':' .. index
end

local function with_scores(members)
  local scored = {}
  for i = 1, #members do scored[2 * i - 1], scored[2 * i] = '0', members[i] end
  return scored
end

local function unlist_if_empty(name, index, call)
  if call('ZCARD', due_key(name, index)) == 0 then
    call('ZREM', root .. 'indexes:' .. name, index)
  end
end
"""

# ARGV: the table, the key.
BODY = Script(_SHARED, "return (parse(fetch(ARGV[1], {ARGV[2]})[1] or ''))")

# ARGV: the table, from, to, limit. The hash is the truth: an index that was edited by hand is
# mended, if the server accepts writes.
SCAN = Script(
    _SHARED,
    """
local hash, order = root .. 'rows:' .. ARGV[1], root .. 'index:' .. ARGV[1]
if redis.call('HLEN', hash) > redis.call('ZCARD', order) then
  batches('ZADD', order, with_scores(redis.call('HKEYS', hash)), redis.pcall)
end
local from, limit, keys, bodies, size = ARGV[2], tonumber(ARGV[4]), {}, {}, 0
while size < limit do
  local found = redis.call('ZRANGEBYLEX', order, from, ARGV[3], 'LIMIT', 0, limit - size)
  if #found == 0 then break end
  for i, value in ipairs(fetch(ARGV[1], found)) do
    if value then
      size = size + 1
      keys[size], bodies[size] = found[i], parse(value)
    else
      redis.pcall('ZREM', order, found[i])
    end
  end
  from = '(' .. found[#found]
end
return cjson.encode({keys, bodies})
""",
)

# ARGV: the table. Returns the names of its buckets, which have four characters each.
BUCKETS = Script(_SHARED, "return table.concat(redis.call('HKEYS', root .. 'terms:' .. ARGV[1]))")

# ARGV: the table, the names of some buckets, the needles. Returns those buckets that have them all.
SEARCH = Script(
    _SHARED,
    """
local names, found = {}, {}
for i = 1, #ARGV[2] / 4 do names[i] = sub(ARGV[2], 4 * i - 3, 4 * i) end
for _, bucket in ipairs(fetch(ARGV[1], names, 'terms:')) do
  local has_all = bucket
  for i = 3, #ARGV do has_all = has_all and string.find(bucket, ARGV[i], 1, true) end
  if has_all then found[#found + 1] = bucket end
end
return table.concat(found)
""",
)

# ARGV: the table, the index, the command for the direction, from, to, limit.
SCAN_DUE = Script(
    _SHARED,
    """
local name, order, from, limit = ARGV[1], due_key(ARGV[1], ARGV[2]), ARGV[4], tonumber(ARGV[6])
local dues, keys, bodies, size, digits = {}, {}, {}, 0, {}
while size < limit do
  local members, found = redis.call(ARGV[3], order, from, ARGV[5], 'LIMIT', 0, limit - size), {}
  if #members == 0 then break end
  for i = 1, #members do found[i] = sub(members[i], 9) end
  for i, value in ipairs(fetch(name, found)) do
    local body, index, due = parse(value)
    if index == ARGV[2] and due == sub(members[i], 1, 8) then
      digits[due] = digits[due] or string.format('%010.0f%09.0f', struct.unpack('>I4I4', due))
      size = size + 1
      dues[size], keys[size], bodies[size] = digits[due], found[i], body
    else
      redis.pcall('ZREM', order, members[i])
      unlist_if_empty(name, ARGV[2], redis.pcall)
    end
  end
  from = '(' .. members[#members]
end
return cjson.encode({dues, keys, bodies})
""",
)

# ARGV: the table, the index, the edges.
COUNT_DUE = Script(
    _SHARED,
    """
local order, counts = due_key(ARGV[1], ARGV[2]), {}
for i = 3, #ARGV - 1 do
  counts[i - 2] = redis.call('ZLEXCOUNT', order, '[' .. ARGV[i], '(' .. ARGV[i + 1])
end
return cjson.encode(counts)
""",
)

# ARGV: pairs of a table and an index. EXISTS would do, but a user's permissions need not have it.
HAS_ROWS = Script(
    _SHARED,
    """
for i = 1, #ARGV, 2 do
  if redis.call('ZCARD', due_key(ARGV[i], ARGV[i + 1])) > 0 then return 'true' end
end
return 'false'
""",
)

# KEYS: the list that holds a log of format 1, the number of its last record. ARGV: after, limit.
TAIL = Script("""
local size = redis.call('LLEN', KEYS[1])
local head = math.max(tonumber(redis.call('GET', KEYS[2]) or 0), size)
local first = math.max(tonumber(ARGV[1]), head - size) + 1
local last, records = math.min(first + tonumber(ARGV[2]) - 1, head), {}
if first <= last then records = redis.call('LRANGE', KEYS[1], first - head - 1, last - head - 1) end
return cjson.encode({first, records})
""")

# ARGV: [changes, reads]. A change is [expectations, writes], each a list with an item for a table.
APPLY = Script(
    _SHARED,
    r"""
local function holds(expectations)
  for _, expected in ipairs(expectations) do
    for i, value in ipairs(fetch(expected[1], expected[2])) do
      if parse(value) ~= expected[3][i] then return false end
    end
  end
  return true
end

local places = {}
local function read_place(text)
  local due = struct.pack('>I4I4', tonumber(sub(text, 1, 10)), tonumber(sub(text, 11, 19)))
  local index = sub(text, 20)
  places[text] = {index, due, '\254' .. due .. index .. '\254'}
  return places[text]
end

local function push(lists, name, item)
  local list = lists[name]
  if list then list[#list + 1] = item else lists[name] = {item} end
end

-- Works out the buckets after some rows have got new terms or are gone. `written` numbers them.
-- Returns the arguments for HSET, and those for HDEL.
local function new_buckets(name, written, keys, terms)
  local ids, buckets, set, empty = {}, {}, {}, {}
  for n = 1, #written do ids[n] = sub(redis.sha1hex(keys[written[n]]), 1, 4) end
  for n, stored in ipairs(fetch(name, ids, 'terms:')) do
    local i, bucket = written[n], buckets[ids[n]] or stored or ''
    local ending = '\254' .. keys[i] .. '\255'
    local first, last = string.find(bucket, ending, 1, true)
    if first then
      bucket = (string.match(sub(bucket, 1, first), '^.*\255') or '') .. sub(bucket, last + 1)
    end
    buckets[ids[n]] = terms[i] == null and bucket or bucket .. terms[i] .. ending
  end
  local size = 0
  for id, bucket in pairs(buckets) do
    if bucket == '' then
      empty[#empty + 1] = id
    else
      set[size + 1], set[size + 2], size = id, bucket, size + 2
    end
  end
  return set, empty
end

-- Returns a function that writes to one table. The rows after the first `puts` are only added.
-- A script cannot roll back, so whatever can fail, as a key of the wrong type does, fails here.
local function prepare(name, is_ordered, puts, keys, bodies, texts, terms)
  local set, size, new, gone, entering, leaving, written = {}, 0, {}, {}, {}, {}, {}
  for i, value in ipairs(fetch(name, keys)) do
    if i <= puts or not value then
      local key, body, index, due = keys[i], bodies[i], nil, nil
      if texts[i] ~= null then
        local place = places[texts[i]] or read_place(texts[i])
        index, due, body = place[1], place[2], place[3] .. body
      end
      local _, old_index, old_due = parse(value)
      if index ~= old_index or due ~= old_due then
        if old_index then push(leaving, old_index, old_due .. key) end
        if index then push(entering, index, due .. key) end
      end
      if terms then written[#written + 1] = i end
      if body == null then
        gone[#gone + 1] = key
      else
        set[size + 1], set[size + 2], size = key, body, size + 2
        if is_ordered and not value then new[#new + 1] = key end
      end
    end
  end

  local hash, order = root .. 'rows:' .. name, root .. 'index:' .. name
  local names, searched = root .. 'indexes:' .. name, root .. 'terms:' .. name
  local buckets, empty_buckets = new_buckets(name, written, keys, terms)
  if #new + #gone > 0 then redis.call('ZCARD', order) end
  if next(entering) or next(leaving) then redis.call('ZCARD', names) end
  for index in pairs(entering) do redis.call('ZCARD', due_key(name, index)) end
  for index in pairs(leaving) do redis.call('ZCARD', due_key(name, index)) end

  return function()
    batches('HSET', hash, set)
    batches('HDEL', hash, gone)
    batches('ZADD', order, with_scores(new))
    batches('ZREM', order, gone)
    batches('HSET', searched, buckets)
    batches('HDEL', searched, empty_buckets)
    for index, members in pairs(entering) do
      batches('ZADD', due_key(name, index), with_scores(members))
      redis.call('ZADD', names, '0', index)
    end
    for index, members in pairs(leaving) do
      batches('ZREM', due_key(name, index), members)
      if not entering[index] then unlist_if_empty(name, index, redis.call) end
    end
  end
end

local request, committed, found, is_writable = cjson.decode(ARGV[1]), {}, {}, false
for n, change in ipairs(request[1]) do
  committed[n] = holds(change[1])
  if committed[n] and #change[2] > 0 then
    local writes = {}
    for i, rows in ipairs(change[2]) do writes[i] = prepare(unpack(rows)) end
    -- A full or read-only server refuses this. Once it has accepted one write, it accepts the rest.
    is_writable = is_writable or redis.call('SET', KEYS[1], '1')
    for _, write in ipairs(writes) do write() end
  end
end
for n, read in ipairs(request[2]) do
  local values = fetch(read[1], read[2])
  for i = 1, #values do values[i] = parse(values[i]) end
  found[n] = values
end
return cjson.encode({committed, found})
""",
)
