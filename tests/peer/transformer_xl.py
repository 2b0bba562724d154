"""Hugging Face's Transformer-XL, as a second opinion for kiln's tests.

transformer_xl.py make FOLDER WORDS FORM CONFIG    writes a random model and its pickled vocabulary
transformer_xl.py score FOLDER WORDS TEXT PROTOCOL prints the text's mean loss

WORDS has a word on each line. CONFIG and PROTOCOL are JSON objects.
"""

import json
import sys
from collections import Counter, OrderedDict
from pathlib import Path
from typing import Any

import torch
from transformers import TransfoXLConfig, TransfoXLLMHeadModel, TransfoXLTokenizer


def read_words(path: str) -> list[str]:
    return Path(path).read_text(encoding="utf-8").split()


def make(folder: str, words: str, form: str, config: str) -> None:
    """`form` is "saved" for what save_pretrained writes, "converted" for the files of
    transformers' conversion script, which made the public model, or "zipped" for the same
    files from a later PyTorch."""
    torch.manual_seed(0)
    vocabulary = read_words(words)
    model = TransfoXLLMHeadModel(TransfoXLConfig(vocab_size=len(vocabulary), **json.loads(config)))
    with torch.no_grad():
        # New weights are too small, and new biases too even, for a mistake to move the loss.
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))

    if form == "saved":
        model.save_pretrained(folder, safe_serialization=False)
        TransfoXLTokenizer(vocab_file=words).save_vocabulary(folder)
        return
    model.config.save_pretrained(folder)
    # The script reads a Python 2 pickle as Latin-1, and ran before torch.save made zip files.
    misread = [word.encode().decode("latin-1") for word in vocabulary]
    tokenizer = {
        "counter": Counter(misread),
        "special": ["<eos>"],
        "idx2sym": misread,
        "sym2idx": OrderedDict((word, index) for index, word in enumerate(misread)),
    }
    for name, value in [("pytorch_model.bin", model.state_dict()), ("vocab.bin", tokenizer)]:
        torch.save(value, Path(folder, name), _use_new_zipfile_serialization=form == "zipped")


def score(folder: str, words: str, text: str, protocol: str) -> None:
    reach: dict[str, Any] = json.loads(protocol)
    batch, seq_len = reach.pop("batch"), reach.pop("seq_len")
    model, problems = TransfoXLLMHeadModel.from_pretrained(
        folder, output_loading_info=True, **reach
    )
    ids = {word: index for index, word in enumerate(read_words(words))}
    lines = Path(text).read_text(encoding="utf-8").splitlines()
    tokens = torch.tensor([ids[word] for line in lines for word in [*line.split(), "<eos>"]])
    lanes = tokens[: len(tokens) // batch * batch].view(batch, -1)
    inputs, targets = lanes[:, :-1], lanes[:, 1:]

    # Left to itself, the model would start from a memory of zeros and lose a target a segment.
    memory = [torch.zeros(0, batch, model.config.d_model)] * model.config.n_layer
    total = 0.0
    with torch.no_grad():
        for segment, wanted in zip(
            inputs.split(seq_len, 1), targets.split(seq_len, 1), strict=True
        ):
            output = model(segment, mems=memory)
            memory = output.mems
            total -= output.prediction_scores.gather(2, wanted[..., None]).double().sum().item()
    print(json.dumps({"loss": total / targets.numel(), **problems}))


if __name__ == "__main__":
    {"make": make, "score": score}[sys.argv[1]](*sys.argv[2:])
