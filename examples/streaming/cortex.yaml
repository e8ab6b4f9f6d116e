name: babble
predictor:
  path: predictor.py
  threads_per_process: 8   # a stream keeps its thread to its end
  config: {seconds_per_word: 0.05}
