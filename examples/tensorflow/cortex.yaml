name: temperature
predictor:
  path: predictor.py
  models:
    path: models   # train.py writes its versions
tracker: {model_type: regression, key: fahrenheit}
