"""Fetches the examples' models from Hugging Face, by name."""

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import CompiledTokenizer, Tokenizer


def load_weights(model: str) -> dict[str, np.ndarray]:
    return load_file(hf_hub_download(model, "model.safetensors"))


def load_tokenizer(model: str) -> CompiledTokenizer:
    return Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")).compile()
