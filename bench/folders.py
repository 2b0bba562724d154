"""Hugging Face folders with random weights, whose tokenizers read each word as one token."""

import itertools
import json
import string
from pathlib import Path

import tokenizers
import transformers


def words(count: int) -> list[str]:
    """a to z, then aa to zz and so on, so that a word's prefixes come before it."""
    spellings = itertools.chain.from_iterable(
        itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1)
    )
    return ["".join(letters) for letters in itertools.islice(spellings, count)]


def write_model(model: transformers.PreTrainedModel, tokenizer_class: str, folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))


def write_bert(arch: dict[str, int], folder: Path) -> list[str]:
    """Returns the words."""
    config = transformers.BertConfig(**arch)
    transformers.set_seed(0)
    write_model(transformers.BertForSequenceClassification(config), "BertTokenizer", folder)
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    plain = words(config.vocab_size - len(special))
    (folder / "vocab.txt").write_text("\n".join(special + plain) + "\n")
    return plain


def write_gpt2(arch: dict[str, int], folder: Path) -> list[str]:
    """Returns the words. Each is one token together with the space before it."""
    config = transformers.GPT2Config(**arch)
    transformers.set_seed(0)
    write_model(transformers.GPT2LMHeadModel(config), "GPT2Tokenizer", folder)
    alphabet, end = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"
    plain = words(config.vocab_size - len(alphabet) - 1)
    spaced = [f"Ġ{word}" for word in plain]
    vocabulary = {token: n for n, token in enumerate([*alphabet, *spaced, end])}
    # Every merge starts at the space, so no other merge can split a word.
    merges = [(token[:-1], token[-1]) for token in spaced]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([end])
    tokenizer.save(str(folder / "tokenizer.json"))
    return plain
