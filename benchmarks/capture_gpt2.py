"""Captures distilgpt2's attention. It needs transformers: python benchmarks/capture_gpt2.py DIR"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import difftest

MODEL = "distilbert/distilgpt2"


def main(folder: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="sdpa", use_safetensors=True)
    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    prompt = AutoTokenizer.from_pretrained(MODEL)(
        " ".join(text.split()), truncation=True, max_length=700, return_tensors="pt"
    )
    with torch.no_grad(), difftest.capture(folder):
        model.generate(**prompt, max_new_tokens=3, do_sample=False)


if __name__ == "__main__":
    main(sys.argv[1])
