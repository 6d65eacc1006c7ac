"""What a site tells while the sites agree on an encoding. Any other answer cannot leave it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeclaredQuestion:
    """`words` say all that an answer holds, for the consent text, and may use `{min_count}`.

    The coordinator needs only the sum of the sites' answers to a `summed` question.
    """

    words: str
    summed: bool


QUESTIONS = {
    "columns": DeclaredQuestion(
        "the names of its input columns, or the shape of its arrays or images; and for images of "
        "more than 8 bits, the powers of two around their usual values",
        summed=False,
    ),
    "count": DeclaredQuestion(
        "for each column, whether it is an identifier, whether its numbers are all whole, all "
        "0 and 1, or all another such pair, and the count of each kind of cell (empty, number, "
        "date, yes or no, text) that at least {min_count} people have",
        summed=True,
    ),
    "variety": DeclaredQuestion(
        "for some columns, whether their values repeat, whether they are many, and whether they "
        "look like codes",
        summed=True,
    ),
    "target": DeclaredQuestion(
        "whether the target's values are many and whether they repeat, and a hash, which can be "
        "guessed, of each target value that at least {min_count} people have",
        summed=True,
    ),
    "rarity": DeclaredQuestion(
        "how many rows have a target; whether it has more values than there are classes, and "
        "whether most rows with a rare value would be left out; and if so, the count of those "
        "rows, where they are of at least {min_count} people",
        summed=True,
    ),
    "blind": DeclaredQuestion(
        "for each text column, an encrypted form of each value that at least {min_count} people "
        "have, which shows only how many such values there are",
        summed=False,
    ),
    "key": DeclaredQuestion(
        "the sites' encrypted text values, encrypted once more with this site's key", summed=False
    ),
    "tokens": DeclaredQuestion(
        "a keyed hash of each text value that at least {min_count} people have, which shows only "
        "which other sites have that value too",
        summed=False,
    ),
    "values": DeclaredQuestion(
        "the text values that at least {min_count} people have both here and at another site, "
        "and the name and row count of each class that at least {min_count} people have here",
        summed=False,
    ),
    "coverage": DeclaredQuestion(
        "for each text column, about how many of its cells hold one of the agreed values",
        summed=True,
    ),
    "sum": DeclaredQuestion(
        "for each column of numbers or dates, and for a numeric target, the sum of its values, "
        "the count of those that are not 0, the sums of their logarithms and of the squares "
        "of those, and figures that follow from these alone",
        summed=True,
    ),
    "spread": DeclaredQuestion(
        "for each column of numbers or dates, and for a numeric target, the sums of its distances "
        "from the mean of all sites and of their squares",
        summed=True,
    ),
}
