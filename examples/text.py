"""Reviews at three sites, with 100 training sentences each, and a pretrained encoder.

With --data it reads FOLDER/sentiment/*_labelled.txt, and fetches the encoder from Hugging Face.
"""

import numpy as np
import polars as pl
from _common import Table, options

import unalike
from unalike.core.forms.pretrained import find_pretrained

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ROWS = {"train": 100, "validation": 50, "test": 400}
PFEDES = {"name": "pfedes", "private": "head", "width": 32}
# The method, the models and Adam's rate, which did best on the validation rows of seed 9.
RUNS = {
    "alone": ("alone", "hf", 0.003),
    "fedavg": ("fedavg", "hf", 0.001),
    "fedlora, ranks 2, 4 and 8": ("fedlora", ["hf:rank-2", "hf:rank-4", "hf:rank-8"], 0.003),
    "pfedes, unlike heads": (PFEDES, ["linear", "mlp-32", "mlp-64-16"], 0.003),
}


def reviews(folder):
    # A quote there is part of the text.
    form = {"separator": "\t", "quote_char": None, "has_header": False}
    return pl.concat(
        pl.read_csv(file, new_columns=["review", "liked"], **form).with_columns(
            site=pl.lit(file.name.partition("_")[0])
        )
        for file in sorted(folder.glob("*_labelled.txt"))
    )


def made_up(encoder):
    """Two kinds of sentence, and a tiny encoder with random weights that knows their words."""
    from transformers import BertConfig, BertModel, set_seed

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "bad", "good", "the", "food", "film"]
    set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    BertModel(config).save_pretrained(encoder)
    (encoder / "vocab.txt").write_text("\n".join(words))
    draw, liked = np.random.default_rng(0), np.arange(480) % 2
    texts = [" ".join([*draw.choice(words[7:], 3), words[5 + own]]) for own in liked]
    return pl.DataFrame({"review": texts, "liked": liked, "site": np.arange(480) % 3})


def dealt(rows, seed):
    parts = pl.Series(np.repeat(list(ROWS), list(ROWS.values())))
    rows = rows.sample(fraction=1, shuffle=True, seed=seed).group_by("site", maintain_order=True)
    rows = rows.head(len(parts)).with_columns(place=pl.int_range(pl.len()).over("site"))
    return rows.with_columns(split=parts.gather(rows["place"])).drop("place")


def train(rows, out, encoder, method, model, lr, **more):
    text = {"column": "review", "encoder": encoder, "tokens": 64}
    return unalike.run(
        rows,
        out,
        data={"target": "liked", "client": "site", "split": "split", "text": text},
        model=model,
        method=method,
        metric="accuracy",
        train={"optimizer": "adam", "lr": lr, "batch_size": 16},
        baselines=[],
        report={"html": False},
        progress=False,
        **more,
    )


def main():
    with options(__doc__) as given:
        encoder = ENCODER if given.data else str(given.out.absolute() / "encoder")
        every = reviews(given.data / "sentiment") if given.data else made_up(given.out / "encoder")
        size = (find_pretrained(encoder).folder / "model.safetensors").stat().st_size
        table = Table()
        for seed in given.seeds:
            for number, (name, settings) in enumerate(RUNS.items()):
                more = {"seed": seed, "workers": given.workers, "rounds": 6}
                out = given.out / f"{seed}-{number}"
                results = train(dealt(every, seed), out, encoder, *settings, **more)
                clients, summary = results["clients"], results["summary"]
                sent = max(own["bytes_up"] / own["rounds"] for own in clients.values())
                table.add(name, {site: own["score"] for site, own in clients.items()})
                table.add(
                    name, {"all": summary["weighted"], "reply, % of encoder": 100 * sent / size}
                )
        table.show()


if __name__ == "__main__":
    main()
