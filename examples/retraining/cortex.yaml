name: iris
predictor:
  path: predictor.py
  models:
    path: models
    poll_interval: 1s
rollout: {mode: shadow, share: 1, min_requests: 150, min_agreement: 0.97}
capture: {to: captures, share: 1}
