import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan import report
from fedspan.report.conditions import in_words


@pytest.mark.parametrize(
    ("condition", "words", "opposite"),
    [
        ("age >= 18", "age was at least 18", "age was below 18"),
        ("-1 < `z score`", "z score was above -1", "z score was at most -1"),
        ("sex != 'male'", "sex was not “male”", "sex was “male”"),
        ("age between 18 and 65", "age was from 18 to 65", "age was outside 18 to 65"),
        ("stage %in% 1:3", "stage was 1, 2 or 3", "stage was not 1, 2 or 3"),
        ("!is.na(cd4)", "cd4 was known", "cd4 was missing"),
        (
            "a == 1 & (b < c | d is missing)",
            "a was 1 and (b was below c or d was missing)",
            "a was not 1 or (b was at least c and d was known)",
        ),
        ("kg / m^2 > 30", None, None),
    ],
)
def test_a_condition_is_put_in_words(condition, words, opposite):
    assert (in_words(condition), in_words(condition, holds=False)) == (words, opposite)


def test_the_methods_have_the_filter_and_its_losses_in_words(tmp_path):
    rows = pd.DataFrame({"age": [10, np.nan, 20, 30, 45, 50], "y": [1, 2, 3, 5, 4, 7]})
    rows.to_csv(path := tmp_path / "a.csv", index=False)
    model = fedspan.FederatedGLM().fit(fedspan.Sites(path, target="y", where="age >= 18"))
    methods = report.page(model._record).methods
    assert "4 rows from 1 site, in which age was at least 18, after leaving out 2 rows" in methods
