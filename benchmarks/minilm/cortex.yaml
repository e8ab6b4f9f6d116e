# The benchmark puts the model and its tokeniser in model/, in a copy of this folder.
predictor:
  path: predictor.py
  model: model
