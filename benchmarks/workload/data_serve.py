"""data_serve.py SOCKET DISPATCHER: both a data worker, on that descriptor, and a tf.data service worker."""

import socket
import sys
import threading

import tensorflow as tf

from elastrain_runtime.core.link import Link
from elastrain_runtime.data.serving import serve

service = tf.data.experimental.service
theirs = service.WorkerServer(service.WorkerConfig(sys.argv[2]))
ours = threading.Thread(target=serve, args=[Link(socket.socket(fileno=int(sys.argv[1])))])
ours.start()
print("ready", flush=True)
ours.join()
