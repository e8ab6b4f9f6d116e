"""Puts all-MiniLM-L6-v2 (Apache-2.0, 90 MB) and its tokeniser in model/."""

from pathlib import Path

from huggingface_hub import hf_hub_download

for name in ("onnx/model.onnx", "tokenizer.json"):
    hf_hub_download("Xenova/all-MiniLM-L6-v2", name, local_dir=Path(__file__).with_name("model"))
