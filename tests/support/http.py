"""The world's remote over smart HTTP on loopback, with a password, counting connections."""

import http.server
import subprocess
import threading

from tests.support.machines import GIT


class Server:
    """`fault(handler, body)` may answer a request itself, and then returns True."""

    def __init__(self, world):
        self.connections, self.uploaded, self.fault, server = 0, 0, lambda handler, body: False, self
        self._askpass = world.folder / "askpass"
        self._askpass.write_text("#!/bin/sh\necho scratch\n", newline="\n")
        self._askpass.chmod(0o755)
        world.on_remote("config", "http.receivepack", "true")

        class Handler(http.server.BaseHTTPRequestHandler):
            def log_message(self, *_):
                pass

            def read_body(self):
                if "chunked" not in self.headers.get("Transfer-Encoding", ""):
                    return self.rfile.read(int(self.headers.get("Content-Length", 0)))
                parts = []
                while size := int(self.rfile.readline(), 16):
                    parts.append(self.rfile.read(size + 2)[:-2])
                self.rfile.readline()
                return b"".join(parts)

            def do_GET(self):
                body = self.read_body()
                if not self.headers.get("Authorization"):
                    self.wfile.write(b'HTTP/1.0 401 No\r\nWWW-Authenticate: Basic realm="x"\r\n\r\n')
                    return
                server.connections += "info/refs" in self.path
                server.uploaded += len(body)
                if server.fault(self, body):
                    return
                path, _, query = self.path.partition("?")
                env = {"GIT_PROJECT_ROOT": str(world.folder), "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "user"}
                env |= {
                    "PATH_INFO": path,
                    "QUERY_STRING": query,
                    "REQUEST_METHOD": self.command,
                    "PATH": "/usr/bin:/bin",
                }
                headers = {
                    "CONTENT_TYPE": "Content-Type",
                    "HTTP_CONTENT_ENCODING": "Content-Encoding",
                    "GIT_PROTOCOL": "Git-Protocol",
                }
                env |= {name: self.headers.get(header, "") for name, header in headers.items()}
                done = subprocess.run([GIT, "http-backend"], input=body, env=env, capture_output=True)
                self.wfile.write(b"HTTP/1.0 200 OK\r\n" + done.stdout)

            do_POST = do_GET

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.daemon_threads = True
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def serve(self, *machines):
        for machine in machines:
            machine.env["GIT_ASKPASS"] = str(self._askpass)
            machine.git("remote", "set-url", "origin", f"http://127.0.0.1:{self._server.server_port}/remote.git")
            machine.tool("sync")

    def count(self, machine, *args):
        """Run git, and return how many connections it made. Each one asks for the password."""
        self.connections = self.uploaded = 0
        machine.git(*args)
        return self.connections

    def close(self):
        self._server.shutdown()
        self._server.server_close()
