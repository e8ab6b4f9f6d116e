"""Works out from an ONNX graph whether each row of output depends on one row of input alone."""
