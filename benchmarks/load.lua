-- For wrk: POSTs a file, and counts the replies whose values are not the expected ones.
-- Arguments: the file, the text before the reply's list, rtol, atol, then the expected values.
-- With no such text, the reply is checked whole, keys included.
local threads = {}
local marker, rtol, atol
local expected = {}
local verdicts = {} -- by the list's text, since the rest of a reply may hold an id

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  wrk.method = "POST"
  wrk.headers["Content-Type"] = "application/json"
  wrk.body = io.open(args[1], "rb"):read("*a")
  marker, rtol, atol = args[2], tonumber(args[3]), tonumber(args[4])
  for at = 5, #args do
    table.insert(expected, tonumber(args[at]) or args[at])
  end
  wrong = 0
end

local function agrees(word, wanted)
  local got = tonumber(word)
  if got and type(wanted) == "number" then
    return math.abs(got - wanted) <= atol + rtol * math.abs(wanted)
  end
  return word == wanted
end

local function is_right(list)
  local count = 0
  for word in list:gmatch('[^%[%]{}:",%s]+') do
    count = count + 1
    if not agrees(word, expected[count]) then
      return false
    end
  end
  return count == #expected
end

function response(status, headers, body)
  local start = status == 200 and body:find(marker, 1, true)
  local list = start and (marker == "" and body or body:match("%b[]", start)) or ""
  if verdicts[list] == nil then
    verdicts[list] = is_right(list)
  end
  if not verdicts[list] then
    wrong = wrong + 1
  end
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.timeout
  for _, thread in ipairs(threads) do
    failed = failed + thread:get("wrong")
  end
  local p50, p99 = latency:percentile(50), latency:percentile(99)
  io.write(string.format("%d %d %d %d %d\n", summary.requests, summary.duration, failed, p50, p99))
end
