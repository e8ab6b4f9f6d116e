from cortex.serve.head import Path, Route

PREDICT = Route("seldon.rest", "predict", "call")
FLATBUFFERS = Route("seldon.flatbuffers", "predict", "call")
PATHS: tuple[Path, ...] = ()
