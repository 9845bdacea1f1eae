"""What stands around a job on a test's own nodes: outsiders.py service FROM TO PORT... | flood PID..."""

import contextlib
import resource
import socket
import subprocess
import sys
import threading

FLOOD = 300


def copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def forward(listener, target):
    """Like a container engine's proxy, it accepts a connection before it knows whether there is a server."""
    while True:
        client, _ = listener.accept()
        try:
            server = socket.create_connection(target)
        except OSError:
            client.close()
            print("no server", flush=True)
            continue
        for ends in ((client, server), (server, client)):
            threading.Thread(target=copy, args=ends).start()


def service(own, target, *ports):
    for port in map(int, ports):
        threading.Thread(target=forward, args=(socket.create_server((own, port)), (target, port))).start()


def listeners_of(pids):
    for line in subprocess.check_output(["ss", "-Hlnptx"], text=True).splitlines():
        if any(f"pid={pid}," in line for pid in pids):
            kind, _, _, _, name, *_ = line.split()
            host, _, port = name.rpartition(":")
            yield (socket.AF_INET, (host, int(port))) if kind == "tcp" else (socket.AF_UNIX, "\0" + name[1:])


def flood(*pids):
    """Says how many listeners there were, and holds the connections until its input ends. Half start a greeting."""
    held, targets = [], list(listeners_of(pids))
    for family, address in targets:
        for number in range(FLOOD):
            held.append(link := socket.socket(family))
            with contextlib.suppress(OSError):
                link.connect(address)
                link.send(b"\xff" * (number % 2))
    print(len(targets), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    {"service": service, "flood": flood}[sys.argv[1]](*sys.argv[2:])
