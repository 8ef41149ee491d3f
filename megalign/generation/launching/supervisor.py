"""Run one vLLM or SGLang server on loopback, behind a proxy that checks the bearer token `MEGALIGN_TOKEN`.

The supervisor prints the proxy's port once the server is ready. A server that has died is started again by the next
request, and not before, since the trainer may be using its GPU memory until then. No process of the server outlives the
supervisor, however that ends.

This file imports only the standard library, because a job's script holds a copy of it for the server's own container.
"""

import argparse
import hmac
import json
import os
import resource
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"
SERVER_PORTS = range(30000, 32768)
"""The choices for a server's port. They lie below the ports that Linux gives to outgoing connections."""
GRACE_SECONDS = 3
"""The time that a server gets to free its shared memory, between SIGTERM and SIGKILL."""
WATCHDOG = f"trap '' INT TERM USR1; read -r _; kill -TERM 0; sleep {GRACE_SECONDS}; rm -rf \"$0\"; kill -KILL 0"
"""A shell script that waits until its standard input closes, which happens even if we are killed. It then removes the
folder $0 and ends its own process group."""
TRAINER_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_"),
    *("MEGALIGN_", "CUDA_DEVICE_MAX_CONNECTIONS"),
)
"""The prefixes of the variables that a server must not inherit: those of the trainer's ranks, and our token."""
LOOPBACK_VARIABLES = {"VLLM_HOST_IP": LOOPBACK, "SGLANG_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo"}
"""These keep the connections between a server's own processes on loopback too."""
TOKEN_SECONDS = 30
"""The time that a new connection gets to show the token."""


class ServerProcess:
    """One start of a server. It has a process group, a loopback port and an API key of its own."""

    def __init__(self, engine: str, command: list[str], environment: dict[str, str]) -> None:
        (self.port, self.reservation), self.key = _reserve_port(), secrets.token_hex(24)
        self.is_ready = False
        self.folder = tempfile.TemporaryDirectory(prefix="megalign-server-")
        command = [str(self.port) if word == "{port}" else word for word in command]
        command += ["--host", LOOPBACK, "--port", str(self.port)]
        if engine == "vllm":
            environment = environment | {"VLLM_API_KEY": self.key}
        else:
            # SGLang reads its keys from no variable, and any user of the machine can read a command line.
            config = Path(self.folder.name, "keys.yaml")
            # It takes only one such file, so the keys are added to a copy of the user's.
            text = ""
            if "--config" in command[:-1]:
                at = command.index("--config")
                text = Path(command[at + 1]).read_text()
                del command[at : at + 2]
            config.write_text(f'{text}\napi-key: "{self.key}"\nadmin-api-key: "{self.key}"\n')
            command += ["--config", str(config)]
            # Its ranks would otherwise meet at a TCP store, which listens on every address.
            environment = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self.folder.name}/store"} | environment
        # `process_group` would need Python 3.11, and a server's image may have 3.10.
        watch = ["/bin/sh", "-c", WATCHDOG, self.folder.name]
        self.watchdog = subprocess.Popen(watch, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, preexec_fn=os.setpgrp)
        self.process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=sys.stderr, preexec_fn=self._join_watchdog
        )

    def _join_watchdog(self) -> None:
        os.setpgid(0, self.watchdog.pid)
        # SLURM's warning reaches every process of a step, and the run may still need its server.
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)

    def wait_until_ready(self) -> None:
        """Raise `ChildProcessError` if the server exits first."""
        while not self.is_ready:
            with suppress(subprocess.TimeoutExpired):
                raise ChildProcessError(f"the server exited with status {self.process.wait(0.5)} before it was ready")
            with suppress(OSError, HTTPException):
                self.is_ready = self.call("GET", "/health")[0] == 200

    def call(self, method: str, path: str, body: bytes = b"", content_type: str = "") -> tuple[int, bytes]:
        """Send the server a request, and return the status and the body of its reply."""
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": content_type or "application/json"}
        with closing(HTTPConnection(LOOPBACK, self.port)) as connection:
            connection.request(method, path, body or None, headers)
            reply = connection.getresponse()
            return reply.status, reply.read()

    def kill_unless_listening(self) -> None:
        """Once its engine has died, vLLM closes its port, but then waits for ever for the requests that it has."""
        with suppress(OSError):
            try:
                socket.create_connection((LOOPBACK, self.port), timeout=1).close()
            except ConnectionRefusedError:
                os.killpg(self.watchdog.pid, signal.SIGKILL)

    def stop(self) -> None:
        os.killpg(self.watchdog.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(GRACE_SECONDS)
        os.killpg(self.watchdog.pid, signal.SIGKILL)
        self.process.wait()
        self.watchdog.communicate()
        self.folder.cleanup()
        self.reservation.close()


class Supervisor:
    """The owner of a server, which may be started several times."""

    def __init__(self, engine: str, command: list[str], environment: dict[str, str]) -> None:
        self.arguments = engine, command, environment
        self.server: ServerProcess | None = None
        self.starting, self.changing = threading.Lock(), threading.RLock()

    def start(self) -> None:
        """Start the server and wait until it is ready. If that fails, the supervisor exits with status 1."""
        try:
            with self.changing:
                if self.server:
                    self.server.stop()
                    self.server = None
                self.server = server = ServerProcess(*self.arguments)
            server.wait_until_ready()
        except OSError as error:
            print(f"cannot start {self.arguments[1][0]}: {error.strerror or error}", file=sys.stderr, flush=True)
            self.exit(1)

    def forward(self, method: str, path: str, body: bytes, content_type: str) -> tuple[int, bytes]:
        """Return the server's reply to a request, or status 503 if the server has died."""
        server = self.server
        if server and server.is_ready and server.process.poll() is None:
            try:
                return server.call(method, path, body, content_type)
            except (OSError, HTTPException):
                return _error(503, "the server has dropped the connection")
        with self.starting:
            if self.server and self.server.process.poll() is not None:
                print("the server has died, and is started again", file=sys.stderr, flush=True)
                self.start()
        # The request is not passed on. It may be a part of a refit, whose earlier parts the new server has not got.
        return _error(503, "the server died, and has been started again")

    def exit(self, status: int) -> None:
        with self.changing:
            try:
                if self.server:
                    self.server.stop()
            finally:
                os._exit(status)


class TokenProxy(ThreadingHTTPServer):
    """An HTTP server that passes a request on to the supervisor only if it has the token."""

    request_queue_size = socket.SOMAXCONN

    def __init__(self, address: tuple[str, int], supervisor: Supervisor, token: str) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self.supervisor, self.authorization = supervisor, f"Bearer {token}".encode()
        super().__init__(address, _ProxyHandler)

    def service_actions(self) -> None:
        """Kill a server that has stopped listening. `serve_forever` calls this at least twice a second."""
        with self.supervisor.changing:
            if (server := self.supervisor.server) and server.is_ready:
                server.kill_unless_listening()


class _ProxyHandler(BaseHTTPRequestHandler):
    server: TokenProxy
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = TOKEN_SECONDS

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "0")
        if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), self.server.authorization):
            self.close_connection = True
            status, body = _error(401, "the bearer token is missing or wrong")
        elif not length.isdecimal() or "Transfer-Encoding" in self.headers:
            self.close_connection = True
            status, body = _error(411, "a request needs a Content-Length")
        else:
            self.connection.settimeout(None)
            request = self.command, self.path, self.rfile.read(int(length)), self.headers.get("Content-Type", "")
            status, body = self.server.supervisor.forward(*request)
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            if self.close_connection:
                self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, format: str, *args: Any) -> None:
        """Print nothing, because the server logs its requests itself."""


def _error(status: int, message: str) -> tuple[int, bytes]:
    return status, json.dumps({"error": message}).encode()


def _reserve_port() -> tuple[int, socket.socket]:
    """Return a free port, and a socket that keeps the machine's other supervisors from choosing it while it is open.

    All the servers of a machine start at once, and take their ports only much later.
    """
    while True:
        port, reservation = secrets.choice(SERVER_PORTS), socket.socket(socket.AF_UNIX)
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            reservation.bind(f"\0megalign-server-{port}")
            return port, reservation
        reservation.close()


def _server_environment(index: int, gpus: int) -> dict[str, str]:
    """Return the environment of the machine's server number `index`, where each server has `gpus` GPUs."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(TRAINER_VARIABLES)}
    if gpus:
        visible, indices = os.environ.get("CUDA_VISIBLE_DEVICES"), range(index * gpus, (index + 1) * gpus)
        own = [visible.split(",")[each] if visible else str(each) for each in indices]
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(own)
    return LOOPBACK_VARIABLES | environment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("--host", default=os.environ.get("SLURMD_NODENAME", LOOPBACK), help="the proxy's address")
    parser.add_argument("--port", type=int, default=0, help="the proxy's port for the machine's first server")
    parser.add_argument("--gpus", type=int, default=0, help="how many of the visible GPUs each server takes")
    parser.add_argument("--colocated", action="store_true", help="stop when standard input closes, not on a signal")
    separator = sys.argv.index("--")
    options, command = parser.parse_args(sys.argv[1:separator]), sys.argv[separator + 1 :]
    if not (token := os.environ.get("MEGALIGN_TOKEN", "").strip()):
        parser.error("MEGALIGN_TOKEN is not set")
    # Each request in flight takes two sockets.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    index = 0 if options.colocated else int(os.environ["SLURM_LOCALID"])
    supervisor = Supervisor(options.engine, command, _server_environment(index, options.gpus))

    def exit_after_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        supervisor.exit(0)

    def on_signal(*_: object) -> None:
        if not options.colocated:
            threading.Thread(target=supervisor.exit, args=[0]).start()

    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, on_signal)
    if options.colocated:
        threading.Thread(target=exit_after_input, daemon=True).start()
    supervisor.start()
    proxy = TokenProxy((options.host, options.port + index), supervisor, token)
    print(proxy.server_port, flush=True)
    proxy.serve_forever()


if __name__ == "__main__":
    main()
