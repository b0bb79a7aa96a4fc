"""A TCP relay on loopback that is slow, or cuts connections."""

import socket
import threading
import time
from contextlib import suppress


class FlakyLink:
    """`rate` is in bytes a second each way. `cut(upwards, size)` says whether to drop the
    connection in place of passing on a piece."""

    def __init__(self, port, rate=None, cut=lambda upwards, size: False):
        self.rate, self.cut, self.cuts, self.sent_up = rate, cut, 0, 0
        self._target = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[near], daemon=True).start()

    def _relay(self, near):
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self._target)) as far:
            down = threading.Thread(target=self._pump, args=(far, near, False), daemon=True)
            down.start()
            self._pump(near, far, True)
            down.join()

    def _pump(self, source, target, upwards):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while piece := source.recv(65536):
                if self.cut(upwards, len(piece)):
                    self.cuts += 1
                    break
                time.sleep(len(piece) / self.rate if self.rate else 0)
                self.sent_up += upwards * len(piece)
                target.sendall(piece)
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
