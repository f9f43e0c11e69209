"""ZeroMQ CURVE from one shared secret: both sides derive both key pairs, and admit only each other."""

import hashlib
import hmac
import threading
from functools import lru_cache
from typing import NamedTuple

import zmq
from zmq.utils import z85

KEY_VARIABLE = "LOGITLINE_WORKER_KEY"


class KeyPair(NamedTuple):
    public: bytes  # both in Z85
    secret: bytes


@lru_cache(maxsize=8)
def key_pair(key: str, role: str) -> KeyPair:
    # A recorded handshake lets guesses be tried offline, so each is made to cost something.
    raw = hashlib.pbkdf2_hmac("sha256", key.encode(), f"logitline {role}".encode(), 100_000)
    secret = z85.encode(raw)
    return KeyPair(zmq.curve_public(secret), secret)


def secure_router(socket: zmq.Socket[bytes], key: str) -> None:
    socket.curve_publickey, socket.curve_secretkey = key_pair(key, "router")
    socket.curve_serverkey = key_pair(key, "engine").public


def secure_engine(socket: zmq.Socket[bytes], key: str) -> None:
    socket.curve_secretkey = key_pair(key, "engine").secret
    socket.curve_server = True
    # CURVE alone admits any client that knows the engine's public key. ZAP checks the client's own.
    requests = socket.context.socket(zmq.REP)
    requests.bind("inproc://zeromq.zap.01")
    router = z85.decode(key_pair(key, "router").public)
    threading.Thread(target=_admit_only, args=(requests, router), name="zap", daemon=True).start()


def _admit_only(requests: zmq.Socket[bytes], public_key: bytes) -> None:
    try:
        while True:
            version, request_id, *_, credential = requests.recv_multipart()
            status = b"200" if hmac.compare_digest(credential, public_key) else b"400"
            requests.send_multipart([version, request_id, status, b"", b"", b""])
    except zmq.ContextTerminated:
        requests.close(linger=0)
