"""The one grammar of formulas, row filters and derived variables: from a tree to an `Expression`.

It knows columns, numbers, texts, R's operators and the functions below. Nothing else has a meaning,
and no part of the text is ever given to Python.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

import numpy as np

from fedspan.core.errors import SettingError
from fedspan.data import cells, dates, syntax
from fedspan.data.expressions import ARITHMETIC, COMPARE, OF_ONE_NUMBER, Expression, leaves
from fedspan.data.syntax import Node

OUTSIDE_THE_GRAMMAR = "is not made of columns, numbers and the listed functions"
MAX_DEPTH, MAX_PARTS, MAX_LEVELS = 200, 20_000, 1_000

#: Each function's arguments, under R's names: those that it needs, and those that it may have.
_ARGUMENTS: dict[str, tuple[Sequence[str], Sequence[str]]] = {
    **dict.fromkeys((*OF_ONE_NUMBER, "I", "is.na", "as.Date", "as.character"), (["x"], [])),
    "log": (["x"], ["base"]),
    "round": (["x"], ["digits"]),
    "ifelse": (["test", "yes", "no"], []),
    "cut": (["x", "breaks"], ["labels", "include.lowest", "right", "dig.lab"]),
    "factor": (["x"], ["levels", "labels"]),
    "difftime": (["time1", "time2"], ["units"]),
}
_DAYS_IN = {"secs": 1 / 86_400, "mins": 1 / 1_440, "hours": 1 / 24, "days": 1.0, "weeks": 7.0}
_NA: Expression = ("number", np.nan)


def function_of(node: Node) -> str | None:
    return node.text.removeprefix("np.") if node.kind == "call" else None


class Reader:
    """Gives a tree its meaning. Its leaves are ("column", name) and ("date", name) for numbers,
    ("label", name) for text, and ("missing", name). A subclass says how a column is compared.

    Args:
        subject: Begins each message, such as "where has 'age >'".
    """

    functions: Sequence[str] = (*_ARGUMENTS, "pmin", "pmax")

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._depth = self._parts = 0

    def invalid(self, problem: str) -> SettingError:
        return SettingError(f"{self._subject}, {problem}")

    def value(self, node: Node) -> Expression:
        return self.text(node) if self.gives_text(node) else self.number(node)

    def variable(self, expression: Expression) -> Expression:
        if not any(leaves(expression)):
            raise self.invalid("which uses no column")
        return expression

    def gives_text(self, node: Node) -> bool:
        """Whether its form shows that its values are levels. A column's name does not."""
        node = node.bare
        if node.kind == "text":
            return dates.parse(node.text) is None
        if (function := function_of(node)) not in ("as.character", "cut", "factor", "ifelse", "I"):
            return False
        given = self._given(node)
        if function == "cut":
            return "labels" not in given or given["labels"].text not in ("FALSE", "F")
        if function in ("ifelse", "I"):
            return any(self.gives_text(given[name]) for name in given if name != "test")
        return True

    def may_be_na(self, node: Node) -> bool:
        """Whether it is an ifelse that gives NA on purpose."""
        return function_of(node) == "ifelse" and any(map(_is_na, _branches(self._given(node))))

    def number(self, node: Node) -> Expression:
        """The node as numbers. A condition is 1 or 0, and a date counts days from 1970."""
        self._depth, self._parts = self._depth + 1, self._parts + 1
        if self._depth > MAX_DEPTH or self._parts > MAX_PARTS:
            raise self.invalid("which has more parts than the limit")
        expression = self._number(node.bare)
        self._depth -= 1
        return expression

    def text(self, node: Node) -> Expression:
        """The node as levels."""
        node, function = node.bare, function_of(node.bare)
        if _is_na(node):
            return _NA
        if node.kind == "name":
            return ("label", node.text)
        if function not in ("ifelse", "I") and not (function and self.gives_text(node)):
            return ("text", self.level(node))
        given = self._given(node)
        if function == "ifelse":
            return ("ifelse", self.number(given["test"]), *map(self.text, _branches(given)))
        if function == "cut":
            place, labels = self._cut(given)
        elif function == "factor" and len(given) > 1:
            place, labels = self._factor(given)
        else:
            return self.text(given["x"])
        return ("levels", place, *(("text", label) for label in labels))

    def comparison(self, left: Node, sign: str, right: Node) -> Expression:
        if not (self.gives_text(left) or self.gives_text(right)):
            return (sign, self.number(left), self.number(right))
        if sign not in ("==", "!="):
            raise self.invalid("which puts text in order: list the levels with %in%")
        return (sign, self.text(left), self.text(right))

    def membership(self, value: Node, listed: Node) -> list[Expression]:
        """A test for each member of a list."""
        if not (members := syntax.members_of(listed)):
            raise self.invalid("but %in% takes a list of numbers or texts, as in c(1, 2)")
        return [self.comparison(value, "==", member) for member in members]

    def _number(self, node: Node) -> Expression:
        kind, parts = node.kind, node.parts
        if self.gives_text(node):
            raise self.invalid("which computes with text or levels, where a number belongs")
        if kind == "truth":
            return ("number", float(node.text == "TRUE"))
        if kind == "name":
            return ("column", node.text)
        if kind == "number":
            return ("number", self.constant(node))
        if kind == "text":
            return ("as.Date", ("number", dates.parse(node.text)))
        if kind == "call":
            return self._call(node)
        if kind == "%in%":
            return (kind, *self.membership(*parts))
        if kind in COMPARE:
            return self.comparison(parts[0], kind, parts[1])
        if kind in ("+", "-") and len(parts) == 1:
            return ("*", ("number", -1.0 if kind == "-" else 1.0), self.number(parts[0]))
        if kind in (*ARITHMETIC, "&", "|", "!"):
            return (kind, *map(self.number, parts))
        raise self.invalid(f"which {OUTSIDE_THE_GRAMMAR}")

    def _call(self, node: Node) -> Expression:
        if (function := function_of(node)) in ("pmin", "pmax"):
            return self._extreme(node)
        if function not in _ARGUMENTS:
            where = "inside another" if function in self.functions else "that it does not know"
            raise self.invalid(f"with a function {where}; it knows {', '.join(self.functions)}")
        given = self._given(node)
        if function == "ifelse":
            branches = (_NA if _is_na(each) else self.number(each) for each in _branches(given))
            return (function, self.number(given["test"]), *branches)
        if function == "cut":
            return ("+", self._cut(given)[0], ("number", 1.0))
        if function == "difftime":
            if (unit := given["units"].text if "units" in given else "days") not in _DAYS_IN:
                raise self.invalid(f"but the units of difftime are {', '.join(_DAYS_IN)}")
            days = ("-", self._date(given["time1"]), self._date(given["time2"]))
            return ("/", days, ("number", _DAYS_IN[unit]))
        x = given["x"]
        if function == "is.na":
            return ("missing", x.text) if x.kind == "name" else (function, self.value(x))
        if function == "as.Date":
            return (function, ("floor", self._date(x)))
        if function == "round":
            digits = self._whole(given["digits"], -15, 15) if "digits" in given else 0
            return (function, self.number(x), ("number", digits))
        if "base" in given:
            return ("logb", self.number(x), self.number(given["base"]))
        return self.number(x) if function == "I" else (function, self.number(x))

    def _date(self, node: Node) -> Expression:
        return ("date", node.text) if node.kind == "name" else self.number(node)

    def _extreme(self, node: Node) -> Expression:
        named = {part.text: part.parts[0] for part in node.parts if part.kind == "argument"}
        values = [self.number(part) for part in node.parts if part.kind != "argument"]
        if not 1 < len(values) < MAX_DEPTH or named.keys() - {"na.rm"}:
            raise self.invalid(f"but {function_of(node)} takes 2 or more values, and na.rm")
        operation = f"{function_of(node)}{'.known' * self._flag(named, 'na.rm', False)}"
        return reduce(lambda first, second: (operation, first, second), values)

    def _cut(self, given: dict[str, Node]) -> tuple[Expression, list[str]]:
        """Each row's interval, counted from 0, and the intervals' labels."""
        breaks = sorted(self._breaks(given["breaks"]))
        if not 1 < len(set(breaks)) == len(breaks) <= MAX_LEVELS:
            # A number of intervals would be laid over each site's own range.
            raise self.invalid("but cut takes its breaks, each once, as in c(0, 50, 65, Inf)")
        right, closed = self._flag(given, "right", True), self._flag(given, "include.lowest", False)
        digits = self._whole(given["dig.lab"], 1, 15) if "dig.lab" in given else 3
        labels = _interval_labels(breaks, right, closed, digits)
        if "labels" in given and given["labels"].text not in ("FALSE", "F"):
            labels = self._labels(given["labels"], len(labels))
        numbers = (("number", float(number)) for number in (right, closed, *breaks))
        return ("interval", self.number(given["x"]), *numbers), labels

    def _breaks(self, node: Node) -> list[float]:
        breaks = []
        for member in syntax.members_of(node):
            if function_of(member) != "seq":
                breaks.append(self._limit(member))
                continue
            given = self.arguments(member, ["from", "to", "by"])
            low, high, step = (self.constant(given[name]) for name in ("from", "to", "by"))
            if not (step > 0 and 0 <= (high - low) / step <= MAX_LEVELS):
                raise self.invalid(f"but seq must rise from `from` to `to` in {MAX_LEVELS:,} steps")
            steps = np.arange(int((high - low) / step + 1e-10) + 1)
            breaks += np.minimum(low + step * steps, high).tolist()
        return breaks

    def _limit(self, node: Node) -> float:
        unsigned = node.parts[0] if node.kind in ("-", "+") and len(node.parts) == 1 else node
        if unsigned.text in ("Inf", "inf"):
            return -np.inf if node.kind == "-" else np.inf
        return self.constant(node)

    def _factor(self, given: dict[str, Node]) -> tuple[Expression, list[str]]:
        """Each row's place among the levels, and their labels. Equal labels merge their levels."""
        if "levels" not in given:
            raise self.invalid("but labels need their levels, as a site may not hold them all")
        levels = list(map(self.level, syntax.members_of(given["levels"])))
        labels = self._labels(given["labels"], len(levels)) if "labels" in given else levels
        if len(set(levels)) < len(levels):
            raise self.invalid("which lists a level twice")
        return ("which", *self.membership(given["x"], given["levels"])), labels

    def _labels(self, node: Node, count: int) -> list[str]:
        if len(labels := list(map(self.level, syntax.members_of(node)))) != count:
            raise self.invalid(f"which needs {count} labels, and has {len(labels)}")
        return labels

    def _given(self, node: Node) -> dict[str, Node]:
        return self.arguments(node, *_ARGUMENTS[str(function_of(node))])

    def arguments(
        self, node: Node, needed: Sequence[str], optional: Sequence[str] = ()
    ) -> dict[str, Node]:
        """A call's arguments by name. As in R, those without one fill the places that are left."""
        names = [*needed, *optional]
        given = {part.text: part.parts[0].bare for part in node.parts if part.kind == "argument"}
        unnamed = [part.bare for part in node.parts if part.kind != "argument"]
        given |= dict(zip([name for name in names if name not in given], unnamed, strict=False))
        if not node.parts:
            raise self.invalid("which uses no column")
        if len(given) != len(node.parts) or not set(needed) <= given.keys() <= set(names):
            raise self.invalid(f"but {function_of(node)} takes {', '.join(names)}")
        return given

    def level(self, node: Node) -> str:
        is_word = node.bare.kind in ("text", "truth")
        return cells.label(node.bare.text if is_word else self.constant(node))

    def constant(self, node: Node) -> float:
        if (text := syntax.signed_number(node)) is None:
            raise self.invalid("where a number, or a level in quotes, belongs")
        return float(np.nan_to_num(float(text)))

    def _whole(self, node: Node, lowest: int, highest: int) -> int:
        if not ((number := self.constant(node)).is_integer() and lowest <= number <= highest):
            raise self.invalid(f"which needs a whole number from {lowest} to {highest}")
        return int(number)

    def _flag(self, given: dict[str, Node], name: str, default: bool) -> bool:
        if name in given and given[name].text not in ("TRUE", "T", "FALSE", "F"):
            raise self.invalid(f"but {name} is TRUE or FALSE")
        return given[name].text.startswith("T") if name in given else default


def _branches(given: dict[str, Node]) -> tuple[Node, Node]:
    return given["yes"], given["no"]


def _is_na(node: Node) -> bool:
    """Whether it is R's NA, and no column of that name in backticks."""
    is_bare = node.kind == "name" and node.end - node.start == len(node.text)
    return is_bare and node.text in ("NA", "NA_real_", "NA_character_")


def _interval_labels(breaks: list[float], right: bool, closed: bool, digits: int) -> list[str]:
    """The labels that R gives, with the fewest digits that tell the breaks apart."""
    for shown in range(digits, 18):
        ends = [f"{number + 0.0:.{shown}g}".replace("inf", "Inf") for number in breaks]
        if len(set(ends)) == len(ends):
            break
    if (ends[0], ends[-1]) == ("-Inf", "Inf"):
        ends[-1] = " Inf"  # R pads the two to one width.
    labels = [f"({low},{high}]" if right else f"[{low},{high})" for low, high in pairwise(ends)]
    if closed:
        outermost = 0 if right else -1
        labels[outermost] = f"[{labels[outermost][1:-1]}]"
    return labels
