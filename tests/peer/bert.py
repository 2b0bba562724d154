"""Hugging Face's BERT and RoBERTa, scikit-learn and SciPy, as a second opinion for kiln's tests.

bert.py ACTION ARGUMENTS    calls the function ACTION with a JSON object, and prints its result
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from scipy import stats
from sklearn import metrics
from steps import adamw_losses
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer

Texts = list[tuple[str, str | None]]


def make(folder: str, texts: list[str], config: dict[str, Any], head: str, form: str) -> None:
    """A random model with the older tokenizer files. `form` is how its weights are stored."""
    torch.manual_seed(0)
    is_bert = config["model_type"] == "bert"
    trainer = BertWordPieceTokenizer() if is_bert else ByteLevelBPETokenizer()
    special = {} if is_bert else {"special_tokens": ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]}
    trainer.train_from_iterator(texts, vocab_size=300, min_frequency=1, **special)
    Path(folder).mkdir()
    trainer.save_model(folder)

    own = transformers.AutoConfig.for_model(vocab_size=trainer.get_vocab_size(), **config)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(own)
    with torch.no_grad():
        # New weights are too small, and new biases too even, for a mistake to move the loss.
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.to({"f16": torch.float16, "bf16": torch.bfloat16}.get(form, torch.float32))
    if "bin" not in form:
        model.save_pretrained(folder, max_shard_size="9KB" if form == "shards" else "1GB")
        return
    # transformers no longer writes these files, but reads them.
    own.save_pretrained(folder)
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in model.state_dict().items()
    }
    places = {name: f"part-{number % 2}.bin" for number, name in enumerate(tensors)}
    if form == "bin shards":
        index = json.dumps({"metadata": {}, "weight_map": places})
        Path(folder, "pytorch_model.bin.index.json").write_text(index)
    else:
        places = dict.fromkeys(tensors, "pytorch_model.bin")
    for file in set(places.values()):
        part = {name: tensor for name, tensor in tensors.items() if places[name] == file}
        torch.save(part, Path(folder, file))


def encode(tokenizer: str, texts: Texts, seq_len: int) -> list[dict[str, list[int]]]:
    own = transformers.AutoTokenizer.from_pretrained(tokenizer)
    options = {"truncation": True, "max_length": seq_len, "return_token_type_ids": True}
    # A list of one, because an empty second text would otherwise count as none.
    rows = [own([(a, b)] if b is not None else [a], **options) for a, b in texts]
    return [{key: values[0] for key, values in row.items()} for row in rows]


def load(model: str, head: str, tokenizer: str, texts: Texts, seq_len: int) -> tuple[Any, Any]:
    """A model that lacks no tensor and has none to spare, and a padded batch."""
    loader = getattr(transformers, f"AutoModelFor{head}")
    loaded, problems = loader.from_pretrained(model, output_loading_info=True, dtype=torch.float32)
    assert not any(problems.values()), problems
    own = transformers.AutoTokenizer.from_pretrained(tokenizer)
    return loaded.eval(), own.pad(encode(tokenizer, texts, seq_len), return_tensors="pt")


def classify(labels: list[Any], steps: int, lr: float, **inputs: Any) -> dict[str, Any]:
    """Logits and scores, and then the losses of some steps of AdamW without dropout."""
    model, batch = load(head="SequenceClassification", **inputs)
    with torch.no_grad():
        logits = model(**batch).logits.numpy()
    losses = adamw_losses(
        model, lambda: model(**batch, labels=torch.tensor(labels)).loss, steps, lr
    )
    return {"logits": logits.ravel().tolist(), "losses": losses, "scores": scores(logits, labels)}


def scores(logits: Any, labels: list[Any]) -> dict[str, float]:
    if logits.shape[1] == 1:
        pair = logits[:, 0].astype(float), labels
        return {"pearson": stats.pearsonr(*pair)[0], "spearman": stats.spearmanr(*pair)[0]}
    if np.ndim(labels) == 2:
        pair = np.array(labels) > 0.5, logits > 0
        return {
            "accuracy": metrics.accuracy_score(*pair),
            "f1": metrics.f1_score(*pair, average="micro"),
        }
    pair = labels, logits.argmax(1)
    return {
        "accuracy": metrics.accuracy_score(*pair),
        "f1": metrics.f1_score(*pair, average="binary" if logits.shape[1] == 2 else "macro"),
        "matthews": metrics.matthews_corrcoef(*pair),
    }


def word_losses(**inputs: Any) -> list[float]:
    """The loss of each token as the word at its own place."""
    model, batch = load(head="MaskedLM", **inputs)
    with torch.no_grad():
        losses = -model(**batch).logits.log_softmax(2).gather(2, batch["input_ids"][..., None])
    return list(losses[batch["attention_mask"].bool()].ravel().tolist())


def shared_tensors(original: str, copy: str) -> int:
    """Asserts that `copy` has the encoder of `original`, and counts its tensors."""
    first, second = (
        transformers.AutoModel.from_pretrained(name, add_pooling_layer=False).state_dict()
        for name in (original, copy)
    )
    assert all(torch.equal(tensor, second[name]) for name, tensor in first.items())
    return len(first)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
