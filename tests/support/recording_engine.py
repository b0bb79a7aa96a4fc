from fedspan.engines.local import LocalEngine


class Recording(LocalEngine):
    """Lists the exchanges that it runs, and stops as Ctrl-C does before the one numbered `stop`."""

    def __init__(self, stop=None):
        self.stop, self.seen = stop, []

    def exchange(self, request):
        if request.exchange == self.stop:
            raise KeyboardInterrupt
        self.seen.append(request.exchange)
        return super().exchange(request)
