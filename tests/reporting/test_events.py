import sys

import pytest

from unalike.core.errors import InputError
from unalike.reporting import write_report


def test_tensorboard_reads_the_curves_and_earlier_ones_are_replaced(made_up):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = made_up(word="../FedAvg")
    run.write("results.json", run.results)
    run.write("tensorboard/fedavg/events.out.tfevents.1.unalike", "earlier")
    run.write("tensorboard/mine/events.out.tfevents.1.laptop", "the user's")
    write_report(run.directory, html=False, tensorboard=True)
    folders = sorted(file.parent.name for file in run.directory.tensorboard.glob("*/*"))
    assert folders == ["alone", "fedavg", "fedavg_", "mine", "pooled"]
    assert not run.directory.report.exists()

    read = reading.EventAccumulator(str(run.directory.tensorboard / "fedavg")).Reload()
    scores = [line["validation"]["score"] for line in run.lines("methods/0.jsonl")]
    assert [event.value for event in read.Scalars("validation/auc")] == pytest.approx(scores)
    assert [event.step for event in read.Scalars("train/loss")] == [1, 2, 4, 6, 8, 12]


def test_without_the_extra_the_page_is_written_and_the_command_named(made_up, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    run = made_up()
    with pytest.raises(InputError, match=r"pip install 'unalike\[tensorboard\]'"):
        run.report(tensorboard=True)
    assert run.directory.report.exists()
