import numpy as np
import polars as pl
import pytest
from outcome_tables import KEYS, draw_table

from unalike.core.errors import InputError
from unalike.core.outcomes import outcomes_of
from unalike.core.settings import validated
from unalike.data.agreement.client import EncodingClient
from unalike.data.agreement.questions import pack
from unalike.data.config.settings import DataSettings
from unalike.data.encoding.encoding import Encoding, Target
from unalike.data.prepare import prepare, read_site


def read(frame, kind, **keys):
    return prepare(validated(DataSettings, {"client": "site", **KEYS[kind], **keys}), 0, frame)


def with_cell(kind, column, text, rows=120):
    frame = draw_table(kind, rows)
    return frame.with_columns(frame[column].cast(pl.String).scatter(7, text))


def test_outcomes_reach_the_rows_exactly_and_are_no_inputs():
    frame = draw_table("count", 120)
    data = read(frame, "count")
    found, source = outcomes_of(data.rows.y.numpy()), frame[data.rows.origin]
    assert np.array_equal(np.c_[found[:3]], source.select("claims", "w", "cover").to_numpy())
    task, train = data.encoding.task, source[: int(data.rows.bounds[0, -1])]
    assert [column.name for column in task.columns] == ["a", "b"]
    assert task.mean_weight == pytest.approx(train["w"].mean())
    assert Encoding.from_json(data.encoding.to_json()).task == task


def test_a_plain_target_is_stored_as_it_always_was():
    assert list(Target(name="y").model_dump()) == ["name", "classes", "weights", "mean", "scale"]


@pytest.mark.parametrize(
    ("yes", "no", "keys"),
    [("TRUE", "false", {}), ("1.0", "0", {}), ("Dead", "Alive", {}), ("2", "1", {"positive": 2})],
)
def test_an_event_may_be_spelled_in_any_usual_way(yes, no, keys):
    frame = draw_table("survival", 120)
    data = read(
        frame.with_columns(pl.col("died").replace({"yes": yes, "no": no})), "survival", **keys
    )
    found, source = outcomes_of(data.rows.y.numpy()), frame[data.rows.origin]
    assert np.array_equal(found.event, source["died"] == "yes")
    assert np.array_equal(found.target, source["days"])


@pytest.mark.parametrize(
    ("kind", "column", "text", "words"),
    [
        ("count", "claims", "-1", "a count cannot be negative"),
        ("count", "claims", "1.5", "a count is a whole number"),
        ("count", "cover", "0", "an exposure must be above 0"),
        ("count", "cover", "long", "not a number"),
        ("count", "w", "-2", "a weight cannot be negative"),
        ("count", "w", "1e200", "a weight must lie between"),
        ("survival", "days", "-3", "a time cannot be negative"),
        ("survival", "days", "2024-01-31", "a date"),
        ("survival", "died", "2", "does not say whether the event was seen"),
    ],
)
def test_a_bad_cell_is_refused_with_its_place(kind, column, text, words):
    with pytest.raises(InputError, match=f'row \\d: "{column}" is "{text}".*{words}'):
        read(with_cell(kind, column, text), kind)


@pytest.mark.parametrize(
    ("kind", "column", "text"),
    [("count", "cover", ""), ("count", "w", "0"), ("survival", "died", "NA")],
)
def test_a_row_that_cannot_count_is_left_out_with_a_notice(kind, column, text):
    data = read(with_cell(kind, column, text), kind)
    assert sorted(data.rows.origin) == [row for row in range(120) if row != 7]
    assert any(column in notice and "1 of 120" in notice for notice in data.notices)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"task": "survival"}, "needs event"),
        ({"event": "e", "exposure": "x"}, "Remove one"),
        ({"exposure": "x", "task": "regression"}, 'exposure is for task = "count"'),
        ({"event": "e", "balance": True}, "balance does not go with event"),
        ({"weight": "w", "source": "digits"}, "weight is for a table"),
        ({"weight": "w", "schema": {"range": [0, 1], "shape": [1]}}, "schema.mean_weight"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(keys, words):
    with pytest.raises(InputError, match=words):
        validated(DataSettings, keys)


def test_nothing_that_clients_say_of_the_encoding_depends_on_a_time(monkeypatch):
    answers, answer = [], EncodingClient.answer

    def note(client, op, message):
        reply = answer(client, op, message)
        answers.append({name: own.tolist() for name, own in reply.get(op, {}).items()})
        return reply

    monkeypatch.setattr(EncodingClient, "answer", note)
    frame = draw_table("survival", 120)
    for days in (frame["days"], 3 * frame["days"].reverse()):
        read(frame.with_columns(days=days), "survival")
    assert len(answers) > 10
    assert answers[: len(answers) // 2] == answers[len(answers) // 2 :]


def test_a_site_refuses_every_question_about_times_and_events():
    site = read_site(
        DataSettings(**KEYS["survival"]), 0, "p", draw_table("survival", 60).drop("site")
    )
    questions = [(op, {"columns": [name]}) for op in ("count", "sum") for name in ("days", "died")]
    for op, question in [*questions, ("target", {}), ("values", {"labels": True})]:
        with pytest.raises(InputError, match=r"asked for as an input|not one that|asks for the"):
            site.answer(op, {"question": pack(question)}, bytes(32))
