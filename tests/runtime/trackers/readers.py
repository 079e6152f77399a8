"""Reads back what the trackers hold, each as (step, value) by name."""

import json
import struct
import subprocess
import time
from collections import defaultdict
from contextlib import contextmanager

_BLOCK_BYTES, _HEADER = 2**15, struct.Struct("<IHB")


def tensorboard_values(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    reader = EventAccumulator(str(folder)).Reload()
    return {tag: [(one.step, one.value) for one in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


def served_values(reader):
    """What the accumulator of TensorBoard's Python server has, once it has read again."""
    reader.Reload()
    return {
        tag: [(one.step, one.tensor_proto.float_val[0]) for one in reader.Tensors(tag)]
        for tag in reader.Tags()["tensors"]
    }


@contextmanager
def data_server(folder, port_file):
    """Runs the reader that `tensorboard` uses by default, and gives a function for its values."""
    import grpc
    from tensorboard.context import RequestContext
    from tensorboard.data import grpc_provider
    from tensorboard_data_server import server_binary

    flags = [f"--logdir={folder}", "--host=127.0.0.1", "--port=0", f"--port-file={port_file}", "--reload=1"]
    with subprocess.Popen([server_binary(), *flags, "--die-after-stdin"], stdin=subprocess.PIPE) as server:
        while not (port_file.exists() and port_file.read_text().endswith("\n")):
            assert server.poll() is None
            time.sleep(0.05)
        address = f"127.0.0.1:{int(port_file.read_text())}"
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            provider = grpc_provider.GrpcDataProvider(address, grpc_provider.make_stub(channel))

            def values():
                runs = provider.read_scalars(
                    RequestContext(), experiment_id="", plugin_name="scalars", downsample=1000
                )
                tags = runs.get(".", {})
                return {tag: [(one.step, one.value) for one in points] for tag, points in tags.items()}

            yield values


def mlflow_runs(store):
    """The oldest first, each with its values. The caller allows the file store."""
    from mlflow import MlflowClient

    client = MlflowClient(store.as_uri())
    runs = client.search_runs([one.experiment_id for one in client.search_experiments()])
    return [
        (
            run,
            {
                key: [(one.step, one.value) for one in client.get_metric_history(run.info.run_id, key)]
                for key in run.data.metrics
            },
        )
        for run in sorted(runs, key=lambda run: run.info.start_time)
    ]


def wandb_runs(folder):
    """Each offline file that `wandb sync` would upload: its run's record, its values and its exit code."""
    runs = []
    for path in sorted(folder.glob("offline-run-*/*.wandb")):
        records, values = list(_wandb_records(path.read_bytes())), defaultdict(list)
        for record in filter(lambda record: record.HasField("history"), records):
            for item in record.history.item:
                if not (name := item.key or item.nested_key[0]).startswith("_"):
                    values[name].append((record.history.step.num, json.loads(item.value_json)))
        run = next(record.run for record in records if record.HasField("run"))
        codes = [record.exit.exit_code for record in records if record.HasField("exit")]
        runs.append((run, dict(values), codes))
    return runs


def _wandb_records(data):
    """The file is a LevelDB log after a header of 7 bytes. W&B's only reader of it is in its Go program."""
    from wandb.proto.wandb_internal_pb2 import Record

    position, parts = 7, b""
    while position + _HEADER.size <= len(data):
        if (room := -position % _BLOCK_BYTES) and room < _HEADER.size:
            position += room
            continue
        _, length, kind = _HEADER.unpack_from(data, position)
        position += _HEADER.size + length
        parts += data[position - length : position]
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(parts)
            parts = b""
