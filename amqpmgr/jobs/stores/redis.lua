-- The operations of RedisStore that must be atomic. ARGV: the prefix, the operation, its arguments.
-- A job is a hash of JSON values. Each name and state has a sorted set of ids, by `updated`.
local prefix = ARGV[1]
local ACTIVE = { ['"PENDING"'] = true, ['"STARTED"'] = true, ['"RETRY"'] = true }
local FAR_AHEAD = 3600 -- a lease that outlasts a new one by this much was taken under a wrong clock
local call, operations = redis.call, {}

local function now()
  local time = call('TIME')
  return time[1] + time[2] / 1e6
end

local function place(job)
  local found = call('HMGET', job, 'name', 'state', 'updated', 'seconds')
  return found[1] and found[2] .. found[1], found[3], tonumber(found[4]) or 0
end

local function unlist(id, group, seconds)
  call('ZREM', prefix .. 'group:' .. group, id)
  if call('EXISTS', prefix .. 'group:' .. group) == 0 then
    call('HDEL', prefix .. 'seconds', group)
  elseif seconds ~= 0 then
    call('HINCRBYFLOAT', prefix .. 'seconds', group, -seconds)
  end
end

function operations.put(id, fields, expected)
  local job, flat = prefix .. 'job:' .. id, {}
  fields = cjson.decode(fields)
  for name, allowed in pairs(cjson.decode(expected)) do
    if not allowed[call('HGET', job, name) or 'null'] then return 0 end
  end
  local holder = fields.key and call('HGET', prefix .. 'keys', fields.key)
  if holder and holder ~= id and ACTIVE[call('HGET', prefix .. 'job:' .. holder, 'state')] then
    return 0
  end
  for name, value in pairs(fields) do
    flat[#flat + 1], flat[#flat + 2] = name, value
  end
  local former_alias = fields.alias and call('HGET', job, 'alias')
  local old_group, _, old_seconds = place(job)
  -- A full Redis lets a script go on once it has deleted something. So a running job can always end.
  if call('HGET', job, 'state') == '"STARTED"' then call('ZREM', prefix .. 'group:' .. old_group, id) end
  call('HSET', job, unpack(flat))
  if old_group then unlist(id, old_group, old_seconds) end
  local group, updated, seconds = place(job)
  call('ZADD', prefix .. 'group:' .. group, updated, id)
  call('HINCRBYFLOAT', prefix .. 'seconds', group, seconds)
  if former_alias and call('HGET', prefix .. 'keys', former_alias) == id then
    call('HDEL', prefix .. 'keys', former_alias)
  end
  for _, key in pairs({ fields.key, fields.alias }) do
    if key ~= 'null' then call('HSET', prefix .. 'keys', key, id) end
  end
  return 1
end

function operations.delete(group, before, limit)
  local ids = call('ZRANGEBYSCORE', prefix .. 'group:' .. group, '-inf', '(' .. before, 'LIMIT', 0, limit)
  for _, id in ipairs(ids) do
    local job = prefix .. 'job:' .. id
    for _, key in ipairs(call('HMGET', job, 'key', 'alias')) do
      if key and call('HGET', prefix .. 'keys', key) == id then call('HDEL', prefix .. 'keys', key) end
    end
    unlist(id, group, select(3, place(job)))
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

return operations[ARGV[2]](unpack(ARGV, 3))
