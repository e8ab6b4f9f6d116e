name: scoring
kind: BatchAPI
predictor:
  path: predictor.py
  models:
    path: ../iris/model.onnx
  config: {sure_from: 0.9}
