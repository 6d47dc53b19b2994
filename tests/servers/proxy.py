"""A TCP proxy that breaks on request."""

import socket
import threading
import time
from contextlib import suppress

from tests.servers.process import HOST, free_port


class Proxy:
    """Stands in front of one of our servers. Connect to `url`, or to `through(another_url)`."""

    host = HOST

    def __init__(self, server):
        self.port = free_port()
        self._server = server
        self._listener = None
        self._sockets = set()
        self._delay = 0
        self._flowing = threading.Event()

    def __enter__(self):
        self.restore()
        return self

    def __exit__(self, *_):
        self.refuse()

    @property
    def url(self):
        return self.through(self._server.url)

    def through(self, url):
        return url.replace(f"{HOST}:{self._server.port}", f"{HOST}:{self.port}")

    def refuse(self):
        """Cut every connection and close the port."""
        listener, self._listener = self._listener, None
        if listener is not None:
            self._hang_up(listener)
            self._acceptor.join()
        self.cut()
        self._flowing.set()

    def cut(self):
        """Cut every connection, and go on accepting new ones."""
        self._hang_up(*self._sockets.copy())

    def black_hole(self):
        """Accept connections and pass nothing on, not even a close, until `restore`."""
        self._flowing.clear()
        self._listen()

    def delay(self, seconds):
        """Hold back everything that the server sends."""
        self._delay = seconds

    def restore(self):
        """Work normally. What a black hole held back arrives late, as it can on a network."""
        self._delay = 0
        self._flowing.set()
        self._listen()

    def _listen(self):
        if self._listener is None:
            self._listener = socket.create_server((HOST, self.port))
            self._acceptor = _in_background(self._accept, self._listener)

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                try:
                    upstream = socket.create_connection((HOST, self._server.port))
                except OSError:
                    self._hang_up(client)
                    continue
                self._sockets |= {client, upstream}
                _in_background(self._pump, client, upstream, False)
                _in_background(self._pump, upstream, client, True)

    def _pump(self, source, target, is_reply):
        with suppress(OSError):
            source.settimeout(None)
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if is_reply and self._delay:
                    time.sleep(self._delay)
                self._flowing.wait()
                target.sendall(data)
        self._flowing.wait()
        self._hang_up(source, target)

    def _hang_up(self, *sockets):
        for each in sockets:
            self._sockets.discard(each)
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()


def _in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
