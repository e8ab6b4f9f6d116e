"""Runs the models of the Hugging Face Hub, and folders that hold the same files.

    repository      reads from a model's files what it does, and which of them are needed
    loading         builds the model for that task
    binding         reads requests in the form of Hugging Face's inference API

The tasks:

    embedding       texts to vectors, as sentence-transformers makes them
    classification  labels for texts, and a reranker's scores for pairs
    generation      chat, and the continuation of a text
    pipelines       entities, images and speech, with `audio` to decode sound

An *encoder* turns tokens into states or logits for the first two tasks:

    tokenizer       texts to tokens, cut to the model's length limit
    encoder         the interface, and an encoder that runs an ONNX export
    bert            builds an ONNX graph from the weights of BERT or one of its relatives
    pretrained      loads anything else with `transformers`, and is the way in to PyTorch
"""
