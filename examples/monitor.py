"""A monitoring actor of your own, with only pyzmq and msgpack: python monitor.py ENDPOINT"""

import hashlib
import os
import sys

import msgpack
import zmq
from zmq.utils import z85


def secret(role: str) -> bytes:
    return z85.encode(hashlib.sha256(f"zerocast {role} {os.environ['ZEROCAST_JOB_KEY']}".encode()).digest())


socket = zmq.Context().socket(zmq.DEALER)
socket.linger = 0
if sys.argv[1].startswith("tcp://"):
    socket.curve_serverkey = zmq.curve_public(secret("server"))
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_public(secret("client")), secret("client")
socket.connect(sys.argv[1])
socket.send(msgpack.packb([1, "subscribe"]))

while socket.poll(15_000):
    event = msgpack.unpackb(socket.recv())
    if event["type"] == "step":
        print(f"step {event['step']}  loss {event['loss']}  ({event['lost']} events lost so far)", flush=True)
    elif event["type"] == "notice":
        print(event["text"], flush=True)
    elif event["type"] == "end":
        sys.exit(event["failure"])
sys.exit("the job does not answer")
