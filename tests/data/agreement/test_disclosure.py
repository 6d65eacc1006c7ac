"""What a site's answers hold while the sites agree on an encoding."""

from itertools import combinations

import numpy as np
import polars as pl
import pytest
import torch

from unalike.core.errors import InputError
from unalike.core.messages import encode
from unalike.data.agreement.questions import SUMS, bucket, check_answer, pack, unpack
from unalike.disclosure.declarations import QUESTIONS, UNSUMMED

KEYS = {"target": "ill", "split": [1, 0, 0]}
NAMES = [f"{first} {last}" for first in ("Ada", "Bo") for last in ("Lund", "Roy", "Diaz", "Kaya")]


def table(rows=120, seed=0, **columns):
    draw = np.random.default_rng(seed)
    usual = {"x": draw.normal(size=rows).round(3), "job": np.resize(["cook", "nurse"], rows)}
    return pl.DataFrame(usual | {"ill": np.resize(["no", "yes", "no"], rows)} | columns)


def answer(sites, site, op, **question):
    reply = sites.broadcast(op, {"question": pack(question)}, [site])
    return {name: own.tolist() for name, own in reply.sum(op).items()} or unpack(
        reply.each(op)[site]
    )


def inputs(sites):
    return {column.name: column for column in sites.encoding.features.columns}


@pytest.mark.parametrize("column", ["patient", "who", "name"])
@pytest.mark.parametrize("listed", [False, True])
def test_repeated_names_stay_at_their_site(joined, column, listed):
    others = [f"Someone {n // 15}" for n in range(120)]
    sources = {"a": table(**{column: np.repeat(NAMES, 15)}), "b": table(**{column: others})}
    sites = joined(sources, categories=[column] * listed, **KEYS).agree()
    assert b"nurse" in sites.sent() and b"Someone" not in sites.sent()
    assert not any(name.encode() in sites.sent() for name in NAMES)
    assert column not in inputs(sites)


@pytest.mark.parametrize("column", ["patient_id", "MRN", "visit_id", "Last name"])
def test_identifiers_stay_even_where_two_sites_have_them(joined, column):
    ids = {column: [f"P{n // 5:03}" for n in range(120)]}
    sites = joined({"a": table(**ids), "b": table(**ids)}, **KEYS).agree()
    assert b"P0" not in sites.sent() and f'"{column}": an identifier' in sites.notices[0]
    assert answer(sites, "a", "blind", columns=[column]) == [[]]
    assert answer(sites, "a", "coverage", columns=[column], values=[["P001"]]) == {"covered": [0]}


@pytest.mark.parametrize("column", ["patient_id", "record_no", "ward_id"])
@pytest.mark.parametrize("listed", [False, True])
def test_a_numeric_identifier_is_never_summed(joined, column, listed):
    source = table(**{column: 7000 + 3 * np.arange(120)})
    sites = joined({"a": source}, categories=[column] * listed, **KEYS)
    assert not np.any(list(answer(sites, "a", "sum", columns=[column]).values()))


def test_free_text_stays_though_a_phrase_of_it_is_common(joined):
    notes = ["see the letter" if n < 10 else f"note {n}" for n in range(120)]
    sites = joined(dict.fromkeys("ab", table(note=notes)), **KEYS).agree()
    assert b"letter" not in sites.sent() and "free text" in sites.notices[0]


@pytest.mark.parametrize(
    "small", [table(1), table(4), table(60, patient_id=np.arange(60) // 15)], ids=len
)
def test_a_site_of_too_few_people_says_nothing(joined, small):
    sites = joined({"a": table(), "b": table(seed=1), "small": small}, **KEYS).agree()
    nothing = [None, [[]], {"categories": {"job": []}, "labels": {}}]
    for name, op, _, reply in sites.log:
        if name == "small" and reply:
            summed = op not in UNSUMMED
            assert not any(map(torch.any, reply[op].values())) if summed else True
            assert summed or unpack(reply[op]) in nothing
    assert sites.encoding == joined({"a": table(), "b": table(seed=1)}, **KEYS).agree().encoding
    assert sites.holdings["small"].prepared(sites.encoding).rows.counts("train") == len(small)


@pytest.mark.parametrize("few", [1, 4])
@pytest.mark.parametrize("usual", [None, 0.0, 36.6])
def test_a_few_peoples_numbers_leave_no_trace(joined, usual, few):
    def sent(values):
        column = pl.Series([*values, *[usual] * (120 - len(values))], dtype=pl.Float64)
        return joined({"a": table(z=column), "b": table(z=np.arange(120))}, **KEYS).agree().sent()

    assert sent([41.5, 17, 3, 8][:few]) == sent([]) != sent([41.5] * 5)


def test_a_rare_label_stays_and_its_row_is_left_out(joined, ready):
    odd = table().with_columns(table()["ill"].scatter(7, "told Ada Lund on Monday"))
    sources = {"a": odd, "b": table(seed=1)}
    sites = joined(sources, **KEYS).agree()
    assert b"Lund" not in sites.sent() and sites.encoding.classes == ["no", "yes"]
    assert sum(answer(sites, "a", "values", columns=[], labels=True)["labels"].values()) == 120
    assert np.flatnonzero(answer(sites, "a", "target")["words"]).tolist() == sorted(
        map(bucket, ["no", "yes"])
    )
    for prepared in (sites.holdings["a"].prepared(sites.encoding), ready(sources, **KEYS)):
        rows, (notice,) = prepared.rows, prepared.notices
        assert rows.left_out[0] == 1 and 7 not in rows.origin[rows.span(0, "train")]
        assert len(rows.x) == rows.bounds[-1, -1] and rows.counts("train")[0] == 119
        assert "Left out" in notice and "row 7" in notice and "Lund" not in notice


def test_a_rare_label_trains_if_it_is_a_class_elsewhere(joined):
    here = table().with_columns(table()["ill"].scatter(7, "very"))
    sites = joined({"a": here, "b": table(ill=["no", "yes", "very"] * 40)}, **KEYS).agree()
    assert b"very" not in sites.sent("a")
    rows = sites.holdings["a"].prepared(sites.encoding).rows
    assert rows.left_out is None and rows.y[7] == sites.encoding.classes.index("very")


def test_rows_are_left_out_of_periods_groups_and_strata_alike(ready):
    source = table(t=np.arange(120), patient=np.arange(120) // 2)
    odd = source.with_columns(source["ill"].scatter([3, 70], "odd"))
    more = {"periods": {"column": "t", "starts": [0, 60], "rounds": 2}, "report_by": ["job"]}
    data = ready({"a": source, "b": odd}, **KEYS, **more)
    rows = data.rows
    assert rows.left_out.tolist() == [0, 2] and (rows.periods == rows.origin // 60).all()
    assert (data.strata["job"][1] == rows.origin % 2).all() and len(rows.groups) == 238


def test_a_latecomers_common_label_is_refused_and_not_left_out(joined):
    encoding = joined(dict.fromkeys("ab", table()), **KEYS).agree().encoding
    late = joined({"c": table(ill=["no", "no", "krank"] * 40)}, **KEYS).holdings["c"]
    with pytest.raises(InputError, match='"krank", which is not among the classes'):
        late.prepared(encoding)


@pytest.mark.parametrize("rows", [12, 60, 600])
def test_a_whole_numbered_target_is_a_number_and_no_value_of_it_leaves(joined, rows):
    scores = [np.random.default_rng(seed).integers(0, 70, rows) for seed in range(3)]
    sources = {str(n): table(rows, ill=own) for n, own in enumerate(scores)}
    sites = joined(sources, **KEYS).agree()
    assert sites.encoding.classes is None and not any(answer(sites, "0", "target")["numerals"])


@pytest.mark.parametrize(
    ("columns", "keys", "people"),
    [
        ({"patient_id": np.arange(120) // 15}, {}, 8),
        ({"Patient ID": np.arange(120) // 15}, {"ignore": ["Patient ID"]}, 8),
        ({"visit_id": np.arange(120) // 2, "MRN": np.arange(120) // 4}, {}, 30),
        ({"patient_id": np.arange(120), "doctor_id": np.arange(120) // 4}, {}, 120),
        ({"ward_id": np.arange(120) % 3, "hospital_id": ["H"] * 120}, {}, 120),
        ({"patient": np.arange(120) % 2, "customer": ["shop", "firm"] * 60}, {}, 120),
        ({"family": np.arange(120) // 6}, {"group": "family"}, 20),
        ({"patient_id": np.arange(120) // 15}, {"disclosure_control": False}, 8),
    ],
)
def test_people_are_counted_by_their_identifier(joined, ready, columns, keys, people):
    sources = dict.fromkeys("ab", table(**columns))
    assert joined(sources, **KEYS, **keys).holdings["a"].people == (people, 0, 0)
    rows = ready(sources, **KEYS, **keys).rows
    assert rows.count_people(rows.span(1, "train")) == people
    assert rows.min_count == (1 if "disclosure_control" in keys else 5)


@pytest.mark.parametrize("keys", [{"group": "patient_id"}, {"ignore": ["patient_id"]}])
def test_windows_of_one_person_count_once(joined, keys):
    source = table(t=np.arange(120), patient_id=np.arange(120) // 40).drop("job")
    site = joined({"a": source}, **KEYS, **keys, windows={"length": 4, "time": "t"}).holdings["a"]
    assert site.counts[0] == 30 and site.people[0] == 3


@pytest.mark.parametrize(("client", "min_count", "people"), [("user", 1, 1), ("shop", 5, 6)])
def test_a_ratings_person_is_its_user(ready, client, min_count, people):
    n = np.arange(240)
    source = pl.DataFrame({"user": n // 20, "shop": n // 120, "film": n % 20, "stars": n % 7 + 0.5})
    keys = {"target": "stars", "client": client, "ratings": {"user": "user", "item": "film"}}
    rows = ready(source, **keys).rows
    assert (rows.min_count, rows.count_people(rows.span(0, "train"))) == (min_count, people)


def test_a_row_is_not_sent_as_the_header(joined, tmp_path):
    lines = [f"{NAMES[n % 8]} {n},{40 + n},{['well', 'ill'][n % 2]}" for n in range(40)]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match="seems to have no header"):
        joined({"a": tmp_path / "a.csv"}, **KEYS)
    (tmp_path / "a.csv").write_text("\n".join(["who,age,ill", *lines]))
    joined({"a": tmp_path / "a.csv"}, **KEYS)


@pytest.mark.parametrize("source", [table(3), table(9), table(5, ill=[0.5, 1, 2, 3, 4])], ids=len)
def test_tiny_tables_are_refused_with_both_remedies(ready, source):
    sources = dict.fromkeys("ab", source)
    with pytest.raises(InputError, match=r"lower data\.min_count.*disclosure_control = false"):
        ready(sources, **KEYS)
    ready(sources, **KEYS, min_count=1), ready(sources, **KEYS, disclosure_control=False)


def test_a_wild_value_that_had_no_say_in_the_spread_is_reported(ready):
    sources = {"a": table(z=[1, 2, 3] * 39 + [1, 2, 9999]), "b": table(z=[1, 2, 3] * 40)}
    assert 'row 119: "z" is over 100 spreads' in ready(sources, **KEYS).notices[0]


def test_a_mark_that_most_clients_withhold_is_not_scaled_up(ready):
    sources = {str(n): table(z=np.arange(120) < (5 if n == 0 else 4)) for n in range(10)}
    z = ready(sources, **KEYS).encoding.features.columns[-1]
    assert z.scale == pytest.approx(np.std(np.arange(120) < 4))


def test_a_preview_lists_the_values_that_may_leave(joined):
    source = table(patient=np.repeat(NAMES, 15))
    source = source.with_columns(source["job"].scatter(3, "spy"), source["ill"].scatter(4, "odd"))
    encoding, notices, values = joined({"a": source}, **KEYS).holdings["a"].preview()
    assert [column.name for column in encoding.features.columns] == ["job", "x"]
    assert values == {"job": ["cook", "nurse"], "patient": [], "ill": ["no", "yes"]}
    assert any("Left out" in notice for notice in notices)


def test_every_answer_is_declared(joined):
    sites = joined(
        dict.fromkeys("ab", table(smoker=["yes", "no"] * 60, ill=[1, 2, 2] * 40)), **KEYS
    )
    sites.agree()
    assert {op for _, op, _, reply in sites.log if reply} == QUESTIONS.keys()
    assert all("{" not in words.format(min_count=5) for words in QUESTIONS.values())


def test_a_malformed_answer_is_refused(joined):
    sites = joined(dict.fromkeys("ab", table()), **KEYS).agree()
    for _, op, message, reply in sites.log:
        faulty = [{}] if reply else [{"adopt": pack(1)}]
        if op in ("count", "variety", "coverage", "target"):
            faulty.append({op: {name: own + 121 for name, own in reply[op].items()}})
        elif reply and op in UNSUMMED:
            faulty += [{op: pack(said)} for said in (3, {}, [], [["ff" * 32]], ["ff" * 32] * 4)]
        for wrong in faulty:
            with pytest.raises(InputError, match="malformed"):
                check_answer(op, message, wrong, 120, sites.settings)


POOLS = [
    [None, "NA"],
    ["0", "1"],
    ["2", "3", "007"],
    ["yes", "no"],
    ["2020-01-05", "2021-03-04"],
    ["red", "green", "blue", "Red"],
    [str(n / 4) for n in range(-40, 40)],
    [f"word{n}" for n in range(30)],
]


def drawn(draw, people, pools):
    """A cell for each person, from a few pools, of which most are rare."""
    pool = [cell for at in draw.choice(len(pools), draw.integers(1, 4)) for cell in pools[at]]
    chances = draw.dirichlet(np.full(len(pool), draw.choice([0.1, 0.5, 3])))
    return [pool[at] for at in draw.choice(len(pool), people, p=chances)]


@pytest.mark.parametrize("seed", range(60))
def test_no_count_and_no_difference_is_of_a_few_people(joined, seed):
    draw = np.random.default_rng(seed)
    people, each = int(draw.choice([3, 5, 7, 12, 25, 60, 300])), int(draw.choice([1, 6]))
    cells = {name: drawn(draw, people, POOLS) for name in "abcdef"}
    cells["coded"] = drawn(draw, people, [["1", "2", "3"]])
    cells["ill"], cells["patient_id"] = (
        drawn(draw, people, POOLS[1:6]),
        list(map(str, range(people))),
    )
    source = pl.DataFrame(cells, dict.fromkeys(cells, pl.String))[np.arange(people).repeat(each)]
    sites = joined({"a": source}, task="classification", **KEYS)
    rows, columns = len(source), [*"abcdef", "coded"]

    def check(*counts):
        assert all(count == 0 or count >= 5 * each for count in counts), counts

    def check_nested(*counts):
        check(*counts, *(larger - smaller for larger, smaller in combinations(counts, 2)))

    counts = answer(sites, "a", "count", columns=[*columns, "ill"])
    sums = answer(sites, "a", "sum", columns=[*columns, "ill"])
    for at, name in enumerate([*columns, "ill"]):
        own = {key: counts[key][at] for key in SUMS["count"]}
        measured = own["numbers"] + own["dates"] + own["yes_no"]
        check(*own.values())
        check_nested(own["rows"], own["filled"] + own["na"], own["filled"], measured)
        check_nested(measured, sums["nonzero"][at])
        for part in ("whole", "binary", "padded"):
            check_nested(own["numbers"], own[part])
        assert own["rows"] in (0, rows)
        if name == "ill":
            continue
        held = [cell for cell in dict.fromkeys(cells[name]) if cell not in (None, "NA")]
        guesses = [held[:size] for size in range(min(len(held), 8) + 1)]
        asked = {"columns": [name] * len(guesses), "values": guesses}
        check_nested(own["filled"], *answer(sites, "a", "coverage", **asked)["covered"][::-1])

    # The number of cells, their sum and their squares give the count of each of three values.
    spread = answer(sites, "a", "spread", columns=["coded"], means=[0], magnitudes=[[0]] * 9)
    moments = [counts["filled"][6], *spread["first"], *spread["second"]]
    check(*np.linalg.solve(np.vander([1, 2, 3], increasing=True).T, moments).round(6))

    labels = answer(sites, "a", "values", columns=[], labels=True)["labels"]
    check(*labels.values())
    if labels:
        check_nested(rows, sum(labels.values()))
    spelled = [cell.lower() for cell in cells["ill"]]
    words = labels.keys() - {*POOLS[1], *POOLS[3]}
    assert all(spelled.count(word.lower()) >= 5 for word in words)


def test_a_guess_at_a_rare_value_changes_no_answer(joined):
    source = table(job=["spy", "monk", "poet"] * 3 + ["cook"] * 111)
    sites = joined({"a": source}, **KEYS)
    guesses = {"columns": ["job"] * 2, "values": [["cook", "spy"], ["cook", "pilot"]]}
    right, wrong = answer(sites, "a", "coverage", **guesses)["covered"]
    assert right == wrong


def jobs(*held):
    return {str(n): table(job=np.resize(own, 120), seed=n) for n, own in enumerate(held)}


HELD = [["cook", "spy"], ["Cook", "nurse", "monk"], ["nurse", "poet"], ["pilot"], ["PILOT", "cook"]]


@pytest.mark.parametrize("count", [2, 3, 5])
def test_sites_find_the_shared_values_that_a_simulation_does(joined, ready, count):
    sources = jobs(*HELD[:count])
    sites, simulated = joined(sources, **KEYS).agree(), ready(sources, **KEYS)
    assert sites.encoding == simulated.encoding
    shared = {2: ["cook"], 3: ["cook", "nurse"], 5: ["cook", "nurse", "pilot"]}[count]
    assert [value.lower() for value in inputs(sites)["job"].values] == shared
    assert not any(lone in sites.sent() for lone in (b"spy", b"monk", b"poet"))
    assert sum(op == "key" for _, op, *_ in sites.log) == min(count, 3)
    assert simulated.bytes_up == len(sites.sent())


def test_a_value_is_shared_within_one_column_only(joined):
    sources = {"a": table(town=["Rome"] * 120), "b": table(town=["Oslo"] * 120, job=["Rome"] * 120)}
    assert b"Rome" not in joined(sources, **KEYS).agree().sent()


@pytest.mark.parametrize("honest", ["0", "1", "2"])
def test_a_guess_cannot_be_matched_without_every_key(joined, honest):
    """Whoever lacks one secret runs the protocol on the right guess, and meets nothing it saw."""

    def said(sites, op):
        return next(unpack(reply[op]) for name, _, _, reply in sites.log if op in reply)

    real, guessed = (joined(jobs(*HELD[:3]), **KEYS) for _ in range(2))
    guessed.secrets[honest] = bytes(32)
    assert not set(said(real.agree(), "tokens")) & set(said(guessed.agree(), "tokens"))
    assert (said(real, "blind") == said(guessed, "blind")) == (honest != "0")


def test_a_site_that_restarts_answers_alike(joined):
    first, again = joined(jobs(*HELD), **KEYS).agree(), joined(jobs(*HELD), **KEYS)
    for name, op, message, reply in reversed(first.log):
        assert encode(again.holdings[name].answer(op, message, again.secrets[name])) == encode(
            reply
        )


def test_without_control_the_fingerprint_is_the_released_one(ready, joined):
    """Runs and site directories that are already stored hold such fingerprints."""
    n = np.arange(40)
    source = pl.DataFrame(
        {
            "x": pl.Series([None, *(n[1:] % 8)]),
            "patient_id": n // 4,
            "job": ["cook"] * 30 + ["spy"] * 8 + ["monk"] * 2,
            "ill": ["no", "yes"] * 19 + ["no", "odd"],
        }
    )
    sources = {"a": source, "b": source[:1]}
    data = ready(sources, disclosure_control=False, edition=1, **KEYS)
    assert data.fingerprint.startswith("b19e18ae07ef9f32")
    site = joined(sources, **KEYS).holdings["a"]
    assert site.prepared(data.encoding).fingerprint.startswith("df701bdd8a6ae0ed")
