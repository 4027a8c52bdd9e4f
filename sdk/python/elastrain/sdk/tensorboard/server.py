"""TensorBoard's process. It reads its settings, and then rows of metrics, as lines of JSON from its input.

It prints its address, and ends with its input.
"""

import json
import os
import sys
import types


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    # This module's presence tells TensorBoard to do without TensorFlow, which takes many seconds to import.
    sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")
    from tensorboard import program
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    board = program.TensorBoard()
    # Its fast loader would serve the data on another port, to everyone on this machine.
    settings |= {"host": "127.0.0.1", "load_fast": "false", "reload_interval": 2}
    settings |= {"reload_multifile": "true", "reload_multifile_inactive_secs": -1}
    board.configure(["tensorboard", *(f"--{name}={value}" for name, value in settings.items())])
    try:
        print(json.dumps({"url": board.launch()}), flush=True)
    except program.TensorBoardServerException as error:
        print(json.dumps({"error": error.msg}), flush=True)
        return
    for line in sys.stdin:
        told = json.loads(line)
        folder, (time, step, values) = told["folder"], told["row"]
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        event = Event(wall_time=time, step=step, summary={"value": scalars})
        os.makedirs(folder, exist_ok=True)
        with open(os.path.join(folder, "events.out.tfevents.0"), "ab") as file:
            RecordWriter(file).write(event.SerializeToString())


if __name__ == "__main__":
    main()
    os._exit(0)
