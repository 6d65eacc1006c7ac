"""What a secure sum adds to a round, with all the clients and the server in one process.

    python benchmarks/secure.py [--clients 100] [--parameters 100000]

Times are the process's CPU time on one thread, with every message encoded and decoded. Dropouts
leave after dealing their shares, which leaves the server the most to recover.
"""

import argparse
import time
from collections import Counter

import torch

from unalike.aggregation.secure.double_masking import Masker, secure_sum
from unalike.aggregation.secure.graph import graph_for
from unalike.core.channels import Channel, Inbox
from unalike.core.messages import decode, encode
from unalike.disclosure.declarations import STAGES


def measure(clients: int, parameters: int, dropping: int) -> str:
    channels = {"update": Channel({"w": torch.zeros(parameters)}, kind="update")}
    replies = {str(i): {"update": {"w": torch.randn(parameters) / 100}} for i in range(clients)}
    weights = {name: float(torch.randint(100, 10_000, ())) for name in replies}
    gone = set(list(replies)[:dropping])
    sent, answering = Counter(), Counter()

    def converse(stage, questions):
        for name, question in questions.items():
            if stage == STAGES[2] and name in gone:
                continue
            start = time.process_time()
            content = encode(maskers[name].answer(stage, decode(encode(question))))
            answering[name] += time.process_time() - start
            sent[name] += len(content)
            yield name, decode(content)

    start = time.process_time()
    maskers = {name: Masker(name, replies[name], weights[name], channels, 3) for name in replies}
    sums = secure_sum(converse, dict.fromkeys(replies, channels), 3)
    seconds = time.process_time() - start

    inbox = Inbox()
    for name in sums.clients:
        inbox.put(name, weights[name], replies[name], channels)
    error = (sums.reduced["update"]["w"] - inbox.mean("update")["w"]).abs().max()
    return (
        f"| {dropping} | {seconds:.1f} s | {answering.total() / clients * 1000:.0f} ms "
        f"| {seconds - answering.total():.1f} s | {max(sent.values()) / 1e6:.2f} MB | {error:.0e} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--parameters", type=int, default=100_000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(graph_for(arguments.clients))
    print("| Dropping | In all | A client | Server | Sent by a client | Largest error |")
    print("|---|---|---|---|---|---|")
    for dropping in (0, arguments.clients * 3 // 10):
        print(measure(arguments.clients, arguments.parameters, dropping))


if __name__ == "__main__":
    main()
