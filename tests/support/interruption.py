"""Stopping a fit partway, as a user's Ctrl-C would."""

from contextlib import contextmanager

import pytest

from fedspan.engines.local import LocalEngine


@contextmanager
def interrupted_after(exchanges):
    """Inside, every round is checkpointed, and the local engine stops after so many exchanges."""
    exchange = LocalEngine.exchange

    def failing(engine, request):
        if request.exchange >= exchanges:
            raise KeyboardInterrupt
        return exchange(engine, request)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDSPAN_CHECKPOINT_SECONDS", "0")
        patch.setattr(LocalEngine, "exchange", failing)
        yield
