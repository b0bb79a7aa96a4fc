"""Toy sites for tests of a transport."""

import os

from fedspan.protocol.transport import Message


def doubling(request):
    return Message({}, {name: 2 * values for name, values in request.arrays.items()})


def reporting_process():
    return lambda request: Message({"process": os.getpid()})
