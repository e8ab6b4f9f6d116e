"""Downloads all-MiniLM-L6-v2 (Apache-2.0, 90 MB), its tokeniser and its length limit to model/."""

from pathlib import Path

from huggingface_hub import hf_hub_download

folder = Path(__file__).with_name("model")
for name in ("onnx/model.onnx", "tokenizer.json"):
    hf_hub_download("Xenova/all-MiniLM-L6-v2", name, local_dir=folder)
hf_hub_download(
    "sentence-transformers/all-MiniLM-L6-v2", "sentence_bert_config.json", local_dir=folder
)
