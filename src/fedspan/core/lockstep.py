"""The scheduler that lets many fits share their exchanges with the sites.

A fit is ordinary code that asks the sites something and waits for the answer. To wait in the
middle of a call, each fit runs in a greenlet: a stack of its own, without a thread. Only one runs
at a time, always in the same order, so a run can be repeated exactly.
"""

from collections.abc import Callable, Mapping
from contextvars import copy_context
from functools import partial
from typing import TypeVar

from greenlet import getcurrent, greenlet

Key = TypeVar("Key")
Question = TypeVar("Question")
Answer = TypeVar("Answer")
Value = TypeVar("Value")


def in_lockstep(
    programs: Mapping[Key, Callable[[Callable[[Question], Answer]], Value]],
    exchange: Callable[[dict[Key, Question]], Mapping[Key, Answer]],
) -> dict[Key, Value]:
    """Run each program to its next question, answer all questions at once, and repeat.

    Args:
        programs: Each is called with a function that takes a question and returns its answer.
            Each has its own copy of the context variables.
        exchange: Takes the questions of the programs that are not done, and returns the answers.
            A question that it leaves unanswered comes again.

    Returns:
        What each program returned. An exception in any of them, or in `exchange`, ends them all.
    """
    ask = getcurrent().switch
    running = {key: greenlet(partial(program, ask)) for key, program in programs.items()}
    for each in running.values():
        each.gr_context = copy_context()
    try:
        # A switch returns a program's next question or, if the program has ended, its result.
        latest = {key: each.switch() for key, each in running.items()}
        while questions := {key: latest[key] for key in running if not running[key].dead}:
            answers = exchange(questions)
            latest |= {key: running[key].switch(answers[key]) for key in answers}
    finally:
        for each in running.values():
            each.throw()  # unwinds a program that still waits, so that it releases what it holds
    return latest
