-- The operations of RedisStore that must be atomic. ARGV: the prefix, the operation, its arguments.
-- A job is a hash of JSON values. Each name and state has a sorted set of ids, by `updated`.
local prefix = ARGV[1]
local ACTIVE = { ['"PENDING"'] = true, ['"STARTED"'] = true, ['"RETRY"'] = true }
local FAR_AHEAD = 3600 -- a lease that outlasts a new one by this much was taken under a wrong clock
local call, find, sub, operations = redis.call, string.find, string.sub, {}

local function now()
  local time = call('TIME')
  return time[1] + time[2] / 1e6
end

local function unlist(id, group, seconds)
  local ids = prefix .. 'group:' .. group
  call('ZREM', ids, id)
  if call('EXISTS', ids) == 0 then
    call('HDEL', prefix .. 'seconds', group)
  elseif tonumber(seconds) then
    call('HINCRBYFLOAT', prefix .. 'seconds', group, -seconds)
  end
end

-- The lines from `first` have names, each followed by its allowed values between tabs.
-- Those from `middle` to `last` have names, each followed by its new value.
local function put(id, lines, first, middle, last)
  local job = prefix .. 'job:' .. id
  local names = { 'name', 'state', 'updated', 'seconds', 'alias' }
  local count = 5
  for i = first, middle - 1, 2 do
    count = count + 1
    names[count] = lines[i]
  end
  local old = call('HMGET', job, unpack(names, 1, count))
  for i = 6, count do
    local allowed = lines[first + 2 * (i - 6) + 1]
    if not find(allowed, '\t' .. (old[i] or 'null') .. '\t', 1, true) then return '0' end
  end
  local new = { name = false, state = false, updated = false, seconds = false, key = false, alias = false }
  for i = middle, last, 2 do
    if new[lines[i]] == false then new[lines[i]] = lines[i + 1] end
  end
  local holder = new.key and call('HGET', prefix .. 'keys', new.key)
  if holder and holder ~= id and ACTIVE[call('HGET', prefix .. 'job:' .. holder, 'state')] then
    return '0'
  end
  local name, state, updated, seconds, alias = unpack(old)
  -- A full Redis lets a script go on once it has deleted something. So a running job can always end.
  local is_running = state == '"STARTED"'
  if is_running then unlist(id, state .. name, seconds) end
  call('HSET', job, unpack(lines, middle, last))
  if name and not is_running then unlist(id, state .. name, seconds) end
  local group = (new.state or state) .. (new.name or name)
  call('ZADD', prefix .. 'group:' .. group, new.updated or updated, id)
  seconds = new.seconds or seconds
  if tonumber(seconds) then
    call('HINCRBYFLOAT', prefix .. 'seconds', group, seconds)
  else -- this hash is also the list of the groups
    call('HSETNX', prefix .. 'seconds', group, '0')
  end
  if new.alias and alias and call('HGET', prefix .. 'keys', alias) == id then
    call('HDEL', prefix .. 'keys', alias)
  end
  if new.key and new.key ~= 'null' then call('HSET', prefix .. 'keys', new.key, id) end
  if new.alias and new.alias ~= 'null' then call('HSET', prefix .. 'keys', new.alias, id) end
  return '1'
end

-- Takes the lines of all writes as one text, and then their ids. Returns a digit for each.
-- A write begins with the number of its expectations, and that of its fields.
function operations.put(text)
  local lines, count, from, size = {}, 0, 1, #text
  while from <= size do
    local to = find(text, '\n', from, true)
    count = count + 1
    lines[count], from = sub(text, from, to - 1), to + 1
  end
  local results, at = {}, 1
  for i = 4, #ARGV do
    local middle = at + 2 + 2 * lines[at]
    local last = middle + 2 * lines[at + 1] - 1
    results[i - 3], at = put(ARGV[i], lines, at + 2, middle, last), last + 1
  end
  return table.concat(results)
end

function operations.delete(group, before, limit)
  local ids = call('ZRANGEBYSCORE', prefix .. 'group:' .. group, '-inf', '(' .. before, 'LIMIT', 0, limit)
  for _, id in ipairs(ids) do
    local job = prefix .. 'job:' .. id
    for _, key in ipairs(call('HMGET', job, 'key', 'alias')) do
      if key and call('HGET', prefix .. 'keys', key) == id then call('HDEL', prefix .. 'keys', key) end
    end
    unlist(id, group, call('HGET', job, 'seconds'))
    call('DEL', job)
  end
  return #ids
end

function operations.holders(name)
  return call('ZRANGEBYSCORE', prefix .. 'leases:' .. name, now(), '+inf')
end

function operations.hold(name, token, seconds, limit)
  local leases, time = prefix .. 'leases:' .. name, now()
  call('ZREMRANGEBYSCORE', leases, '-inf', time)
  for _, holder in ipairs(call('ZRANGEBYSCORE', leases, time + seconds + FAR_AHEAD, '+inf')) do
    call('ZADD', leases, time + seconds, holder)
  end
  if not call('ZSCORE', leases, token) and call('ZCARD', leases) >= tonumber(limit) then return 0 end
  call('ZADD', leases, time + seconds, token)
  call('SADD', prefix .. 'leases', name)
  return call('ZCARD', leases)
end

function operations.hold_each(name, tokens, seconds, limit)
  local counts = {}
  for index, token in ipairs(cjson.decode(tokens)) do
    counts[index] = operations.hold(name, token, seconds, limit)
  end
  return counts
end

function operations.release_all(start)
  for _, name in ipairs(call('SMEMBERS', prefix .. 'leases')) do
    local leases = prefix .. 'leases:' .. name
    for _, token in ipairs(call('ZRANGE', leases, 0, -1)) do
      if token:sub(1, #start) == start then call('ZREM', leases, token) end
    end
    if call('EXISTS', leases) == 0 then call('SREM', prefix .. 'leases', name) end
  end
end

function operations.reserve(name, interval, longest)
  local key, time = prefix .. 'turn:' .. name, now()
  local wait = math.max((call('GET', key) or 0) - time, 0)
  if wait > longest + interval + 1 then -- no turn is given so far ahead, so the clock was set back
    wait = tonumber(interval)
    call('SET', key, time + wait, 'PX', math.ceil(wait * 1000) + 1)
  end
  if wait <= tonumber(longest) then
    call('SET', key, time + wait + interval, 'PX', math.ceil((wait + interval) * 1000) + 1)
  end
  return tostring(wait)
end

return operations[ARGV[2]](unpack(ARGV, 3, 6))
