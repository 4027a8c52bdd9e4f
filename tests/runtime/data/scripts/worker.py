"""Makes batches for each connection to the socket whose number it is given."""

import socket
import sys
import threading

from elastrain_runtime.core.link import Link
from elastrain_runtime.data.serving import serve

listener = socket.socket(fileno=int(sys.argv[1]))
while True:
    threading.Thread(target=serve, args=[Link(listener.accept()[0])], daemon=True).start()
