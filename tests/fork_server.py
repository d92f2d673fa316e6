"""Runs the command in forks of one process, since importing JAX takes longer than most commands.

`serving` gives a program that stands in for `stablehlo-passes`. It hands its arguments, folder,
environment and standard streams to a fork, and exits as that does. Only the variables that JAX
reads as it is imported come too late.
"""

import contextlib
import json
import os
import socket
import socketserver
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path


@contextlib.contextmanager
def serving():
    """Gives the words that start the stand-in."""
    # Not pytest's folder, whose path may be too long for a socket's.
    with tempfile.TemporaryDirectory() as folder:
        address = os.path.join(folder, "socket")
        command = [sys.executable, "-m", __name__, "serve", address]
        root = Path(__file__).parents[1]
        with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout.readline(), "the server did not start"
                yield [sys.executable, "-I", "-S", __file__, "request", address]
            finally:
                server.terminate()


def serve(address):
    from stablehlo_passes.cli.main import main

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            _, streams, _, _ = socket.recv_fds(self.connection, 1, 3)
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            arguments, folder, environment = json.loads(self.rfile.readline())
            os.chdir(folder)
            os.environ.clear()
            os.environ.update(environment)
            self.wfile.write(b"%d" % status_of(main, arguments))

    class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
        pass

    # Forking is safe until JAX starts its devices, which happens in each fork.
    with Server(address, Handler) as server:
        print("ready", flush=True)
        server.serve_forever()


def status_of(main, arguments):
    try:
        return main(arguments)
    except SystemExit as request:
        return request.code or 0
    except Exception:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()


def request(address, *arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b" "], [0, 1, 2])
        connection.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")
        status = connection.recv(16)
    if not status:
        # lit's `not` accepts a status other than zero, but no signal.
        print("error: the command crashed", file=sys.stderr, flush=True)
        os.abort()
    return int(status)


if __name__ == "__main__":
    sys.exit({"serve": serve, "request": request}[sys.argv[1]](*sys.argv[2:]))
