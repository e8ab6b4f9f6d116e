name: iris
predictor:
  path: predictor.py
  models:
    path: model.onnx
  config:
    digits: 3
tracker:
  model_type: classification
  key: species
