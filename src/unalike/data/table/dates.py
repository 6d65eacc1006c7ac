"""Dates in their common spellings, as days since 1970."""

import polars as pl

_DATED = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?<date>.{6,20}?)"
    r"(?:(?:[t:]|,? +)(?<hour>[01]?[0-9]|2[0-3])[:.h](?<minute>[0-5][0-9])"
    r"(?:[:.](?<second>[0-5][0-9](?:\.[0-9]+)?))? ?(?<half>[ap]m)?"
    r" ?(?:z|utc|gmt|(?<side>[-+])(?<hours>[0-9]{2}):?(?<minutes>[0-9]{2})?)?)?$"
)
_DAY, _YEAR, _NAME = "([0-9]{1,2})(?:st|nd|rd|th)?", "([0-9]{4})", r"([a-zäéû]{3,9})\.?"
_ANY_YEAR = "([0-9]{4}|[0-9]{2})"
_SPELLINGS = {
    f"{_YEAR}[-/.年]([0-9]{{1,2}})[-/.月]([0-9]{{1,2}})日?": "$1 $2 $3",
    rf"([0-9]{{1,2}})\. ?([0-9]{{1,2}})\. ?{_YEAR}": "$3 $2 $1",
    r"([0-9]{2})\.([0-9]{2})\.([0-9]{2})": "$3 $2 $1",
    rf"{_DAY}\.?[- /]?{_NAME},?[- /]?{_ANY_YEAR}": "$3 $2 $1",
    f"{_NAME}[- ]{_DAY},?[- ]{_ANY_YEAR}": "$3 $1 $2",
    f"{_NAME}[- ]{_YEAR}": "$2 $1 1",
}
_EITHER_ORDER = f"([0-9]{{1,2}})[-/]([0-9]{{1,2}})[-/]{_ANY_YEAR}"
_MONTHS = (
    "january february march april may june july august september october november december",
    "januar februar märz april mai juni juli august september oktober november dezember",
    "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
)
_NUMBERS = {"mrz": "3"} | {
    spelled: str(number)
    for months in _MONTHS
    for number, month in enumerate(months.split(), 1)
    for spelled in (month, month[:3], month[:4])
    if spelled != "jui"
}


def read_dates(words: pl.Series) -> pl.DataFrame:
    """Each word's value with the day first (`first`) and with the month first (`second`).

    A value is null where the word is no date in that order. Times with a zone are brought to UTC.
    `short` marks years of two digits, which are taken to lie from 1969 to 2068.
    """
    plain = words.str.to_lowercase().str.replace_all(r"\s", " ")
    parts = plain.str.extract_groups(_DATED).struct.unnest()
    parts = parts.with_columns(
        first=_ordered(_SPELLINGS | {_EITHER_ORDER: "$3 $2 $1"}),
        second_order=_ordered(_SPELLINGS | {_EITHER_ORDER: "$3 $1 $2"}),
    )
    return parts.select(
        first=_days("first") + _seconds() / 86400,
        second=_days("second_order") + _seconds() / 86400,
        short=pl.col("first").str.contains("^[0-9]{2} "),
    )


def _ordered(spellings: dict[str, str]) -> pl.Expr:
    """Year, month and day, parted by spaces."""
    date = pl.col("date")
    return pl.coalesce(
        pl.when(date.str.contains(f"^{form}$")).then(date.str.replace(f"^{form}$", order))
        for form, order in spellings.items()
    )


def _days(column: str) -> pl.Expr:
    year, month, day = (pl.col(column).str.split(" ").list.get(index) for index in range(3))
    century = (
        pl.when(year.str.len_bytes() > 2).then(pl.lit("")).when(year < "69").then(pl.lit("20"))
    )
    spelled = pl.concat_str(
        century.otherwise(pl.lit("19")) + year, month.replace(_NUMBERS), day, separator="-"
    )
    return spelled.str.to_date("%Y-%m-%d", strict=False).cast(pl.Float64)


def _seconds() -> pl.Expr:
    hour, minute, second, hours, minutes = (
        pl.col(name).cast(pl.Float64).fill_null(0)
        for name in ("hour", "minute", "second", "hours", "minutes")
    )
    half = pl.col("half")
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "pm"))
    ahead = pl.when(pl.col("side") == "-").then(-1).otherwise(1) * (hours * 60 + minutes)
    return (hour * 60 + minute - ahead) * 60 + second
