import numpy as np
import polars as pl
import pytest
import torch
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.class_weight import compute_class_weight

from unalike.core.errors import InputError
from unalike.core.messages import encode
from unalike.data.agreement.client import EncodingClient

HELD_OUT = pl.col("part") != "train"


def changed(frame, column, row, value):
    return frame.with_columns(frame[column].cast(pl.String).scatter(row, value))


def test_the_encoding_is_scikit_learns_on_the_pooled_training_rows(ready, people, keys):
    rows = ready(people, dtype=torch.float64, disclosure_control=False, **keys).rows
    train, ordered = people.filter(~HELD_OUT), people[rows.origin]
    scaler = StandardScaler().fit(train["age", "income"].to_numpy())
    numbers = scaler.transform(ordered["age", "income"].to_numpy())
    jobs = OneHotEncoder().fit(train[["job"]].to_numpy()).transform(ordered[["job"]].to_numpy())
    expected = np.hstack([np.nan_to_num(numbers), np.isnan(numbers[:, 1:]), jobs.toarray()])
    np.testing.assert_allclose(rows.x, expected, atol=1e-12)
    assert rows.y.tolist() == (ordered["ill"] == "yes").to_list()


def test_a_small_spread_around_a_large_mean_survives(ready, people, keys):
    people = people.with_columns(pl.col("age") + 1e12, tenth=0.1)
    prepared = ready(people, **keys)
    age = prepared.encoding.features.columns[0]
    assert age.scale == pytest.approx(np.std(people.filter(~HELD_OUT)["age"].to_numpy() - 1e12))
    (notice,) = prepared.notices
    assert notice.startswith('Set aside "tenth": the same in every training row')


def test_held_out_rows_choose_nothing(ready, people, keys):
    other = people.with_columns(
        pl.when(HELD_OUT).then(value).otherwise(name).alias(name)
        for name, value in [("age", None), ("income", 1e9), ("job", pl.lit("spy"))]
    ).with_columns(ill=pl.when(HELD_OUT).then(pl.lit("maybe")).otherwise("ill"))
    before, after = ready(people, **keys), ready(other, **keys)
    train = int(before.rows.bounds[0, -1])
    assert after.encoding == before.encoding
    assert torch.equal(after.rows.x[:train], before.rows.x[:train])
    assert set(after.rows.y[train:].tolist()) == {-1}
    assert "count as wrong: 113, the first at" in after.notices[0]
    assert '"maybe"' in ready(other, disclosure_control=False, **keys).notices[0]


def test_numbers_and_identifiers_stay_home_and_bytes_are_counted(ready, people, keys, monkeypatch):
    sent, asked, answer = [], [], EncodingClient.answer

    def overheard(self, op, message):
        reply = answer(self, op, message)
        sent.append(encode(reply))
        asked.append(encode(message))
        return reply

    monkeypatch.setattr(EncodingClient, "answer", overheard)
    people = people.with_columns(who=pl.format("person-{}", pl.int_range(300)))
    prepared = ready(people, **keys)
    assert prepared.bytes_up == sum(map(len, sent))
    assert prepared.bytes_down == sum(map(len, asked))
    assert 'Set aside "who"' in prepared.notices[0]
    with pytest.raises(InputError):
        ready(changed(people, "income", people["part"].index_of("train"), "12k"), **keys)
    wire = b"".join(sent)
    assert b"nurse" in wire and b"person-" not in wire and b"12k" not in wire
    for income in people["income"].drop_nulls():
        assert str(income).encode() not in wire and np.float64(income).tobytes() not in wire


@pytest.mark.parametrize("part", ["train", "TEST"])
@pytest.mark.parametrize("word", ["12k", "1,5,", "inf", "1e300"])
def test_a_stray_cell_among_numbers_is_named(ready, people, keys, tmp_path, part, word):
    row = people["part"].index_of(part)
    changed(people, "income", row, word).write_csv(tmp_path / "p.csv")
    place = f'p.csv, line {row + 2}: "income" is "{word}"'
    with pytest.raises(InputError, match=f'{place}|"income" holds numbers too large'):
        ready(source=str(tmp_path / "p.csv"), **keys)
    ready(source=str(tmp_path / "p.csv"), missing=[word], **keys)


def test_numbers_among_many_placeholders_are_not_taken_for_a_category(ready, people, keys):
    people = changed(people, "income", range(200), "-")
    with pytest.raises(InputError, match='"income" is "-", not a number'):
        ready(people, **keys)


def test_letters_that_are_not_yes_and_no_stay_apart(ready, people, keys):
    letters = pl.Series(["F", "N", "T"] * 100)
    encoding = ready(
        people.with_columns(job=letters, ill=letters), confirm=["job"], **keys
    ).encoding
    assert encoding.classes == encoding.features.columns[-1].values == ["F", "N", "T"]


def test_few_values_not_all_numbers_are_a_category(ready, people, keys):
    people = people.with_columns(kids=pl.Series(["0", "1", "1.0", "3+", "?"] * 60))
    kids = ready(people, **keys).encoding.features.columns[-1]
    assert (kids.values, kids.indicator) == (["0", "1", "3+"], True)


def test_codes_with_leading_zeros_are_categories(ready, people, keys):
    zips = people.with_columns(zip=pl.Series(["00701", "10001", "02134"] * 100))
    assert ready(zips, **keys).encoding.features.columns[-1].values == ["00701", "02134", "10001"]
    people = people.with_columns(zip=pl.Series(["007", "7", "10"] * 100))
    assert "leading zeros" in ready(people, **keys).notices[0]
    forced = ready(people, categories=["zip"], **keys)
    assert forced.encoding.features.columns[-1].values == ["007", "7", "10"]


def test_no_reply_depends_on_what_a_rare_value_is(ready, people, keys, monkeypatch):
    sent, answer = [], EncodingClient.answer

    def overheard(self, op, message):
        sent[-1].append(encode(reply := answer(self, op, message)))
        return reply

    monkeypatch.setattr(EncodingClient, "answer", overheard)
    rows = ((people["site"] == "2") & (people["part"] == "train")).arg_true()
    for job, count in [("spy", 4), ("astronaut", 4), ("spy", 5)]:
        sent.append([])
        ready(changed(people, "job", rows[:count], job), **keys)
    assert sent[0] == sent[1] != sent[2]


def test_a_value_of_one_patient_is_rare_however_many_rows_it_has(ready, people):
    people = people.drop("part").with_columns(patient=pl.int_range(300) // 5)
    people = people.with_columns(
        job=pl.when(pl.col("patient") < 4).then(pl.lit("spy")).otherwise("job")
    )
    sites = dict.fromkeys("ab", people.drop("site"))
    keys = {"target": "ill", "group": "patient", "split": [1, 0, 0]}
    jobs = ready(sites, **keys).encoding.features.columns[-1]
    assert jobs.values == ["cook", "nurse", "pilot"]


def test_na_is_a_category_among_codes_and_missing_among_words(ready, people, keys):
    people = people.with_columns(
        zone=pl.Series(["EU", "NA", "APAC", ""] * 75), town=pl.Series(["Rome", "NA", "Oslo"] * 100)
    )
    prepared = ready(people, **keys)
    *_, town, zone = prepared.encoding.features.columns
    assert (town.values, town.indicator) == (["Oslo", "Rome"], True)
    assert zone.values == ["APAC", "EU", "NA"]
    assert prepared.rows.x[:, -4:].argmax(1).tolist() == [
        [1, 2, 0, 3][r % 4] for r in prepared.rows.origin
    ]


def test_identifiers_are_set_aside_and_measurements_are_not(ready, people, keys):
    serial = pl.int_range(300) * 7
    people = people.with_columns(PatientID=serial, case_no=serial, paid=serial)
    prepared = ready(people, **keys)
    assert [c.name for c in prepared.encoding.features.columns] == ["age", "income", "job", "paid"]
    assert '"case_no", "PatientID": an identifier' in prepared.notices[-1]


def test_other_words_for_both_labels_are_refused_until_they_are_matched(ready, people, keys):
    words = pl.col("ill").replace({"no": "gesund", "yes": "krank"})
    other = people.with_columns(ill=pl.when(pl.col("site") == "2").then(words).otherwise("ill"))
    with pytest.raises(InputError, match=r'"gesund", "krank" at "2".*sites\.2\.recode'):
        ready(other, **keys)
    matched = ready(other, labels={"gesund": "no", "krank": "yes"}, **keys)
    assert torch.equal(matched.rows.y, ready(people, **keys).rows.y)


@pytest.mark.parametrize("control", [True, False])
def test_a_class_may_be_at_one_client_only(ready, people, keys, control):
    there = (pl.col("site") == "2") & (pl.col("age") > 50)
    people = people.with_columns(
        pl.when(there).then(pl.lit(word)).otherwise(name).alias(name)
        for name, word in [("ill", "very"), ("job", "judge")]
    )
    prepared = ready(people, disclosure_control=control, **keys)
    assert prepared.encoding.classes == ["no", "very", "yes"]
    assert ("judge" in prepared.encoding.features.columns[-1].values) != control
    assert 'only one client has: "very"' in prepared.notices[0]


def test_class_weights_are_scikit_learns_and_weigh_the_loss(ready, people, keys):
    assert ready(people, **keys).encoding.task.weights is None
    task = ready(people, balance=True, **keys).encoding.task
    labels = people.filter(~HELD_OUT)["ill"].to_numpy()
    expected = compute_class_weight("balanced", classes=np.unique(labels), y=labels)
    assert task.weights == pytest.approx(expected)
    scores, y = torch.randn(3, 4, 2, dtype=torch.float64), torch.arange(12).view(3, 4) % 2
    weight = torch.tensor(expected)
    losses = torch.nn.functional.cross_entropy(scores.mT, y, weight, reduction="none")
    torch.testing.assert_close(torch.vmap(task.loss)(scores, y), losses)


@pytest.mark.parametrize(
    ("labels", "more", "classes"),
    [
        (["a", "b", "b"], {}, ["b", "a"]),
        (["a", "b", "b"], {"positive": "b"}, ["a", "b"]),
        (["0", "0", "0", "1", "1.0"], {}, ["0", "1"]),
        (["0.0", "1.0", "1.0"], {"positive": 1}, ["0.0", "1.0"]),
        (["no", "no", "N", "yes", "Yes.", "0"], {}, ["no", "yes"]),
        (["well", "ok", "ill"], {"labels": {"OK": "well"}}, ["well", "ill"]),
        (["a", "A", "A"], {"labels": {"a": "small", "A": "big"}}, ["big", "small"]),
        (["EU", "NA", "AS"], {}, ["AS", "EU", "NA"]),
        (["10", "-1", "2"], {}, ["-1", "2", "10"]),
        (["1", "2", "3"], {"task": "regression"}, None),
        (["0.5", "1", "2"], {}, None),
        ([str(score) for score in range(50)], {}, None),
    ],
)
def test_the_task_and_the_order_of_classes(ready, people, keys, labels, more, classes):
    people = people.with_columns(ill=pl.Series(labels * (300 // len(labels))))
    assert ready(people, **keys, **more).encoding.classes == classes


def test_a_numeric_target_is_standardised_on_training_rows(ready, people, keys):
    prepared = ready(people, dtype=torch.float64, **keys | {"target": "age"})
    encoding, ages = prepared.encoding, people.filter(~HELD_OUT)["age"].to_numpy()
    assert (encoding.target.mean, encoding.target.scale) == pytest.approx((ages.mean(), ages.std()))
    restored = prepared.rows.y.numpy() * encoding.target.scale + encoding.target.mean
    np.testing.assert_allclose(restored, people["age"][prepared.rows.origin])


@pytest.mark.parametrize(
    ("labels", "more", "words"),
    [
        (["a"], {}, "nothing to learn"),
        (["0.5"], {}, "nothing to learn"),
        (["well", "not well", "not_well"], {}, "Spell them alike"),
        (["no", "yes"], {"positive": "yess"}, 'Did you mean "yes"'),
        (["a", "b", "c"], {"positive": "a"}, "is for two classes"),
        (["no", "yes"], {"task": "regression"}, "not a number"),
        ([*map(str, range(49)), "absent"], {}, '"absent", not a number'),
        ([f"id{row}" for row in range(300)], {}, "nearly every row"),
    ],
)
def test_a_faulty_target_is_refused(ready, people, keys, labels, more, words):
    people = people.with_columns(ill=pl.Series(labels * (300 // len(labels))))
    with pytest.raises(InputError, match=words):
        ready(people, **keys, **more)
