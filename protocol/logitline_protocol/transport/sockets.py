"""What both ends need in order to wait on a ZeroMQ socket through its descriptor."""

import zmq

_POLLIN = int(zmq.POLLIN)


def readable(socket: zmq.Socket[bytes]) -> bool:
    """Whether a message waits. Once this is false, the socket's descriptor will signal the next one."""
    return bool(int(socket.get(zmq.EVENTS)) & _POLLIN)
