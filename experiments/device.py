"""Measure a device's round and the exported model: python -m experiments.device [--preset paper]"""

import argparse
import os
import selectors
import socket
import statistics
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from fedpriv.deploy.certificates import read_public_key
from fedpriv.deploy.device.folder import DeviceFolder
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.deploy.server.running import run_on_devices
from fedpriv.deploy.services import ending, free_port
from fedpriv.runs.export.folder import export_model
from fedpriv.runs.store.documents import write_document
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.records import read_records

ROUNDS = 7  # the first is a warm-up


def relay(listener: socket.socket, port: int, traffic: Counter[str]) -> None:
    """Pass the device's connections on to the proxy, counting the bytes each way."""
    ready = selectors.DefaultSelector()
    ready.register(listener, selectors.EVENT_READ)
    while True:
        for key, _ in ready.select():
            if key.data is None:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                ready.register(near, selectors.EVENT_READ, (near, far, "sent"))
                ready.register(far, selectors.EVENT_READ, (far, near, "received"))
                continue
            source, target, way = key.data
            try:
                target.sendall(content := source.recv(1 << 16))
            except OSError:
                content = b""
            traffic[way] += len(content)
            for end in () if content or source.fileno() < 0 else (source, target):
                ready.unregister(end)
                end.close()


def measure_rounds(root: Path, preset: str) -> RunFolder:
    server, device = ServerFolder(root / "server"), DeviceFolder(root / "device")
    server.create("127.0.0.1", port := free_port(), None)
    device.create(server.invitation)
    with server.changing_roster() as roster:
        roster.enrol("one", read_public_key(device.public_key))
    listener, traffic = socket.create_server(("127.0.0.1", 0)), Counter[str]()
    address = f"127.0.0.1:{listener.getsockname()[1]}"
    write_document(device.index, replace(device.read(), address=address))
    threading.Thread(target=relay, args=(listener, port, traffic), daemon=True).start()
    (root / "generated.txt").write_text("what do you want to do today my friend\n" * 200)
    run, marks = RunFolder(root / "run"), []

    def watch(processes: psutil.Process) -> None:
        for done in (1, ROUNDS):
            while len(read_records(run.metrics)) < done:
                time.sleep(0.05)
            both = [processes, *processes.children()]
            cpu = sum(sum(process.cpu_times()[:2]) for process in both)
            marks.append(np.array([time.monotonic(), cpu, traffic["sent"], traffic["received"]]))

    with ExitStack() as stack:
        commands = {
            server.server: ["server", str(server.path)],
            device.device: ["device", str(device.path), f"--data={root / 'generated.txt'}"],
        }
        for service, arguments in commands.items():
            process = stack.enter_context(
                ending(service.launch(["deploy", *arguments], detached=False))
            )
            service.await_ready(process)
        watcher = threading.Thread(target=watch, args=(own := psutil.Process(process.pid),))
        watcher.start()
        settings = {"preset": preset, "rounds": ROUNDS, "users_per_round": 1, "noise_multiplier": 0}
        settings |= {"out": str(run.path), "eval_tokens": 1, "quiet": True}
        run_on_devices(server, settings, 60, close_early=True)
        watcher.join()
        peak = peak_megabytes(own.pid)
    seconds, cpu, sent, received = (marks[1] - marks[0]) / (ROUNDS - 1)
    print(f"A round: {seconds:.1f} s, {cpu:.2f} s of the device's processor")
    print(f"  {sent / 1e6:.2f} MB sent, {received / 1e6:.2f} MB received")
    print(f"Starting, and the first round: {marks[0][1]:.1f} s of its processor")
    print(f"Peak memory: {peak:.0f} MB")
    return run


def peak_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def measure_export(run: RunFolder, out: Path) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    export_model(run, out, measure=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for name in ("model.onnx", "model.int8.onnx"):
        session, times = onnxruntime.InferenceSession(out / name, options), []
        state = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
        for _ in range(2000):
            began = time.perf_counter()
            session.run(None, {"word": np.array([5]), "hidden": state, "cell": state})
            times.append(time.perf_counter() - began)
        megabytes = (out / name).stat().st_size / 1e6
        print(f"{name}: {megabytes:.2f} MB, {statistics.median(times) * 1e3:.3f} ms a word")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=["quick", "paper"], default="quick")
    preset = parser.parse_args().preset
    with tempfile.TemporaryDirectory() as root:
        measure_export(measure_rounds(Path(root), preset), Path(root, "export"))


if __name__ == "__main__":
    main()
