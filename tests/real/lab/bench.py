"""What every driver shares: the loopback model server and the way an agent is started.

A driver module has three functions:
  respond(bench, path, request) -> (content type, body)   the model's answer; sets bench.last_turn
  chat(bench, resume_id) -> session id
  listed(bench) -> session ids
"""

import json
import os
import shutil
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TOOLS = Path(os.environ.get("AGENTSYNC_TEST_AGENTS") or Path(__file__).parent)
MODULES = TOOLS / "node_modules"
NODE = shutil.which("node")
# One for each worker: workers have separate PID namespaces, so file names that contain a PID could collide.
CACHE_DIRECTORY = MODULES / ".cache" / os.environ.get("PYTEST_XDIST_WORKER", "main")


def require_isolation():
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "real agents run only with loopback alone: start the suite with tests/real/run"


def sse(events):
    """An event stream of JSON objects, each named by its "type" if it has one."""
    frames = ((f"event: {e['type']}\n" if "type" in e else "") + f"data: {json.dumps(e)}\n\n" for e in events)
    return "text/event-stream", "".join(frames)


class Bench:
    def __init__(self, home, cwd, prompt, shell, respond):
        self.home, self.cwd, self.prompt, self.shell = home, cwd, prompt, shell
        self.last_turn = None
        bench = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                raw = self.rfile.read(int(self.headers.get("Content-Length") or 0))
                content_type, body = respond(bench, self.path, json.loads(raw) if raw else {})
                self.send_response(200)
                self.send_header("Content-Type", content_type)
                self.send_header("Content-Length", str(len(body.encode())))
                self.end_headers()
                self.wfile.write(body.encode())

            do_GET = do_POST = answer

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}"

    def __enter__(self):
        require_isolation()
        self.home.mkdir(parents=True, exist_ok=True)
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()

    def env(self, **extra):
        caches = dict.fromkeys(("TMPDIR", "NODE_COMPILE_CACHE"), str(CACHE_DIRECTORY))
        return {"HOME": str(self.home), "PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", **caches, **extra}

    def run(self, argv, stdin="", **env):
        """Run the agent to its end and return what it printed."""
        done = subprocess.run(
            argv, cwd=self.cwd, env=self.env(**env), input=stdin, capture_output=True, text=True, timeout=120
        )
        if done.returncode:
            raise AssertionError(f"the agent exited with {done.returncode}:\n{done.stdout}\n{done.stderr}")
        return done.stdout
