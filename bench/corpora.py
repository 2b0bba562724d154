"""Generated data with the statistics that decide what a training step costs."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# The share of WikiText-103's tokens in each cluster, which decides what the softmax costs.
CLUSTER_SHARES = [0.935, 0.0305, 0.032, 0.0025]


class Lengths(NamedTuple):
    """Tokens in an example, with its special ones."""

    mean: float
    deviation: float
    shortest: int
    longest: int
    is_long_tailed: bool = False

    def draw(self, random: np.random.Generator, count: int) -> NDArray[np.int64]:
        if self.is_long_tailed:
            excess = self.mean - self.shortest
            scale = self.deviation**2 / excess
            lengths = self.shortest + random.gamma(excess / scale, scale, count)
        else:
            lengths = random.normal(self.mean, self.deviation, count)
        return np.clip(np.rint(lengths), self.shortest, self.longest).astype(np.int64)


def zipf(size: int) -> NDArray[np.float64]:
    return 1.0 / np.arange(1, size + 1, dtype=np.float64)


def draw_words(words: list[str], weights: NDArray[np.float64], count: int) -> list[str]:
    ids = np.random.default_rng(0).choice(len(words), count, p=weights / weights.sum())
    return [words[n] for n in ids]


def write_clustered(size: int, cutoffs: list[int], count: int, folder: Path) -> tuple[Path, Path]:
    """Words by Zipf's law within each cluster. Returns the text and the word list."""
    weights = zipf(size)
    for cluster, share in zip(np.split(weights, cutoffs), CLUSTER_SHARES, strict=True):
        cluster *= share / cluster.sum()
    words = ["<eos>", "<unk>", *(f"w{n}" for n in range(2, size))]
    text, vocabulary = folder / "text.txt", folder / "vocab.txt"
    text.write_text(" ".join(draw_words(words, weights, count)).replace("<eos>", "\n") + "\n")
    vocabulary.write_text("\n".join(words) + "\n")
    return text, vocabulary


def write_ids(text: Path, vocabulary: Path, ids: Path) -> None:
    """The words of `text` as little-endian u32."""
    index = {word: n for n, word in enumerate(vocabulary.read_text(encoding="utf-8").split())}
    with text.open(encoding="utf-8") as lines:
        words = (word for line in lines for word in [*line.split(), "<eos>"])
        np.fromiter((index.get(word, index["<unk>"]) for word in words), "<u4").tofile(ids)


def write_text(words: list[str], count: int, path: Path) -> None:
    """Lines in which every word follows a space."""
    drawn, line = draw_words(words, zipf(len(words)), count), 100
    path.write_text(
        "".join(f" {' '.join(drawn[at : at + line])}\n" for at in range(0, count, line))
    )


def write_table(
    words: list[str], lengths: Lengths, is_paired: bool, count: int, path: Path
) -> None:
    columns = ["text", "text_pair"] if is_paired else ["text"]
    random = np.random.default_rng(1)
    # BERT adds [CLS], and a [SEP] after each text.
    sizes = lengths.draw(random, count) - 1 - len(columns)
    drawn = np.array(draw_words(words, zipf(len(words)), int(sizes.sum())))
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow([*columns, "label"])
        for example in np.split(drawn, sizes.cumsum()[:-1]):
            texts = [" ".join(part) for part in np.array_split(example, len(columns))]
            table.writerow([*texts, random.integers(2)])
