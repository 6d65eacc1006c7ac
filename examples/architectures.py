"""ResNet-18, ResNet-34 and MobileNetV2 learn from each other, though none shares a weight.

    python examples/architectures.py

It runs on scikit-learn's digits, offline, with 60 training images a client. `share = false` is the
control: the same training, with nothing sent.
"""

from _common import Table, options

import unalike

# With the epochs a round. After so few steps as the others take, MobileNetV2 alone is at chance.
METHODS = {
    "alone": ("alone", 3),
    "pfedes, share = false": ({"name": "pfedes", "share": False}, 1),
    "pfedes": ("pfedes", 1),
}


def main(given):
    table = Table()
    for number, (name, (method, epochs)) in enumerate(METHODS.items()):
        if given.small and method == "alone":
            continue  # One round teaches these models nothing, so there is nothing to set against.
        for seed in given.seeds:
            results = unalike.run(
                "digits",
                given.out / f"{number}-{seed}",
                data={
                    "partition": {
                        "kind": "iid",
                        "clients": 3,
                        "samples": 10 if given.small else 300,
                    },
                    "split": [0.2, 0.2, 0.6],
                },
                model=["resnet-18", "resnet-34", "mobilenet-v2"],
                method=method,
                train={"lr": 0.02, "batch_size": 20, "epochs": epochs},
                rounds=1 if given.small else 20,
                schedule={"evaluate_every": 5},
                baselines=[],
                report={"html": False},
                seed=seed,
                workers=given.workers,
                progress=False,
            )
            for client in results["clients"].values():
                table.add(name, {client["model"]: client["score"]})
    table.show()


if __name__ == "__main__":
    with options(__doc__, small=True) as given:
        main(given)
