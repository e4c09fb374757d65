"""Trains a byte-level BPE tokenizer on an even sample of several datasets."""

from collections.abc import Iterator, Sequence
from itertools import chain

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from marin_dagster.core import Artifact, Context, Output, UserError
from marin_dagster.data.documents import read_rows
from marin_dagster.data.splitting import split_text
from marin_dagster.data.tokenizer import TextTokenizer

EOS = "<|endoftext|>"
# The unit of sampling. It also bounds the length of a word, in which merging takes quadratic time.
_PIECE_BYTES = 4096


def train_bpe(ctx: Context, datasets: Sequence[Artifact], *, vocab_size: int, sample_bytes: int) -> Output:
    if not any(dataset.result["documents"] for dataset in datasets):
        names = ", ".join(dataset.name for dataset in datasets)
        raise UserError(f"There are no documents in {names}. `marin-dagster show` says what removed them.")
    datasets = sorted(datasets, key=lambda dataset: dataset.digest)
    shares = even_shares([dataset.result["bytes"] for dataset in datasets], sample_bytes)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[EOS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    sampled = 0

    def sample() -> Iterator[str]:
        nonlocal sampled
        for piece in chain.from_iterable(map(_sample, datasets, shares)):
            sampled += len(piece)
            yield piece.decode()

    backend.train_from_iterator(sample(), trainer)
    tokenizer = TextTokenizer(backend.to_str(), eos_token=EOS)
    if tokenizer.vocab_size < vocab_size:
        print(f"The text has only enough variety for {tokenizer.vocab_size:,} of the {vocab_size:,} tokens asked for.")
    tokenizer.save(ctx.out / "tokenizer")
    return Output(
        content=tokenizer.digest,
        result=tokenizer.summary(),
        metrics={"sampled_bytes": sampled},
        preview=f"{tokenizer.vocab_size:,} tokens, trained on {sampled:,} bytes.",
    )


def even_shares(sizes: Sequence[int], budget: int) -> list[int]:
    """Equal shares of `budget`, where what a small dataset cannot use goes to the others."""
    shares = [0] * len(sizes)
    for served, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[index] = min(sizes[index], budget // (len(sizes) - served))
        budget -= shares[index]
    return shares


def _sample(dataset: Artifact, share: int) -> Iterator[bytes]:
    """Pieces at even intervals through the whole dataset, which pass `share` bytes by less than one piece."""
    seen = taken = 0
    total = dataset.result["bytes"]
    for row in read_rows(dataset):
        for piece in split_text([row.text], _PIECE_BYTES):
            encoded = piece.encode()
            seen += len(encoded)
            if taken * total < seen * share:
                taken += len(encoded)
                yield encoded
