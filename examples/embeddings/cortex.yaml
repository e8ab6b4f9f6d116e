name: embeddings
predictor:
  path: predictor.py
  models:
    path: model   # fetch.py writes it
