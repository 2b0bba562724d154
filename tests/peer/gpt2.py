"""Hugging Face's GPT-2, as a second opinion for kiln's tests.

gpt2.py ACTION ARGUMENTS    calls the function ACTION with a JSON object, and prints its result
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from steps import adamw_losses
from tokenizers import ByteLevelBPETokenizer


def make(folder: str, file: str, config: dict[str, Any]) -> None:
    """A random model with the older tokenizer files."""
    torch.manual_seed(0)
    trainer = ByteLevelBPETokenizer()
    trainer.train([file], vocab_size=301, min_frequency=1, special_tokens=["<|endoftext|>"])
    Path(folder).mkdir()
    trainer.save_model(folder)
    own = transformers.AutoConfig.for_model(
        "gpt2", vocab_size=trainer.get_vocab_size(), bos_token_id=0, eos_token_id=0, **config
    )
    model = transformers.AutoModelForCausalLM.from_config(own)
    with torch.no_grad():
        # New weights are too small, and new biases too even, for a mistake to move the loss.
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder)


def load(model: str, file: str) -> tuple[Any, torch.Tensor]:
    """A model that lacks no tensor, and the ids of a whole file."""
    loaded, problems = transformers.AutoModelForCausalLM.from_pretrained(
        model, output_loading_info=True, dtype=torch.float32
    )
    assert not problems["missing_keys"] and not problems["mismatched_keys"], problems
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return loaded.eval(), torch.tensor(tokenizer(Path(file).read_text())["input_ids"])


def mean_loss(model: Any, ids: torch.Tensor, seq_len: int, stride: int) -> torch.Tensor:
    """Over every token but the first, each in the first window that predicts it."""
    total, scored, start = torch.zeros((), dtype=torch.float64), 1, 0
    while scored < len(ids):
        window = ids[start : start + seq_len + 1]
        logits = model(window[None, :-1]).logits[0]
        losses = torch.nn.functional.cross_entropy(logits, window[1:], reduction="none")
        total = total + losses[scored - start - 1 :].double().sum()
        scored, start = start + len(window), start + stride
    return total / (len(ids) - 1)


def score(model: str, file: str, seq_len: int, stride: int) -> dict[str, Any]:
    loaded, ids = load(model, file)
    loaded.requires_grad_(False)
    return {"loss": mean_loss(loaded, ids, seq_len, stride).item(), "tokens": len(ids) - 1}


def predict(model: str, file: str, tokens: int) -> dict[str, Any]:
    """A file's ids, their logits, and the likeliest tokens after them."""
    loaded, ids = load(model, file)
    following = loaded.generate(ids[None], max_new_tokens=tokens, do_sample=False)[0, len(ids) :]
    return {
        "ids": ids.tolist(),
        "logits": loaded(ids[None]).logits.ravel().tolist(),
        "following": following[following != loaded.config.eos_token_id].tolist(),
    }


def train(model: str, file: str, seq_len: int, steps: int, lr: float) -> list[float]:
    """Each step's batch is the whole file."""
    loaded, ids = load(model, file)
    return adamw_losses(loaded, lambda: mean_loss(loaded, ids, seq_len, seq_len), steps, lr)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
