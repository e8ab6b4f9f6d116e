-- For wrk: POSTs a body, and holds every element of each answer to its X-Model-Version.
-- Arguments: the body, and how many elements an answer has.
local threads = {}
local elements
local marks = {} -- by the answer's text; false if its elements differ

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  wrk.method = "POST"
  wrk.headers["Content-Type"] = "application/json"
  wrk.body, elements = args[1], tonumber(args[2])
  refused, mixed, mislabelled, seen = 0, 0, 0, {}
end

local function mark_of(body)
  local count, mark = 0, nil
  for word in (body:match("%b[]") or ""):gmatch("[^%[%],%s]+") do
    count, mark = count + 1, mark or tonumber(word)
    if not mark or tonumber(word) ~= mark then
      return false
    end
  end
  return count == elements and mark
end

function response(status, headers, body)
  if status ~= 200 then
    refused = refused + 1
    return
  end
  if marks[body] == nil then
    marks[body] = mark_of(body)
  end
  local mark = marks[body]
  if not mark then
    mixed = mixed + 1
  elseif mark ~= tonumber(headers["X-Model-Version"] or headers["x-model-version"] or "") then
    mislabelled = mislabelled + 1
  else
    seen[tostring(mark)] = 1
  end
end

function done(summary, latency)
  local errors, thread = summary.errors, threads[1]
  local lost = errors.connect + errors.read + errors.write + errors.timeout
  local figures = {
    summary.requests, summary.duration, latency:percentile(99), latency.max,
    lost + thread:get("refused"), thread:get("mixed"), thread:get("mislabelled"),
  }
  for version in pairs(thread:get("seen")) do
    table.insert(figures, version)
  end
  print(table.concat(figures, " "))
end
