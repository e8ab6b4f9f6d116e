name: images
predictor:
  path: predictor.py
  config: {model: microsoft/resnet-50}   # on the Hugging Face Hub, or a local folder
batching: {max_batch_size: 8}
tracker: {model_type: classification, key: label, max_classes: 1000}
