"""How long a prediction takes, with and without training, and what serving costs in memory.

A real agent, held to one core, scores six channels at 100 Hz from a real Mosquitto with the
default cnn. The delay runs from publishing a window's last reading to hearing its prediction.
"""

import argparse
import json
import os
import socket
import time

import numpy as np
from paho.mqtt import client as mqtt
from real_fleet import memory_mb, real_fleet

CHANNELS, RATE, WINDOW, STRIDE = list("abcdef"), 100, 128, 8
JOB = f"""\
name = "serving"
[data]
channels = {CHANNELS}
target = "state"
window = {WINDOW}
stride = {STRIDE}
[model]
task = "classify"
architecture = "cnn"
[release]
rule = "always"
every = 2
[train]
min_devices = 1
"""


def readings(count):
    states = np.arange(count) // 1000 % 2
    noise = np.random.default_rng(0).normal(size=(count, len(CHANNELS)))
    return np.c_[noise + states[:, None], states].round(4)


class Sensor:
    """Publishes readings over MQTT, and times the predictions that come back."""

    def __init__(self, port):
        self.sent, self.heard = [], []
        self.client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        self.client.on_message = lambda _, __, message: self.heard.append(
            (json.loads(message.payload), time.monotonic())
        )
        self.client.connect("127.0.0.1", port)
        self.client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.client.subscribe("predictions", 1)
        self.client.loop_start()

    def stream(self, name, seconds):
        first, start = len(self.heard), time.monotonic()
        for index, row in enumerate(readings(int(seconds * RATE)).tolist()):
            time.sleep(max(0, start + index / RATE - time.monotonic()))
            payload = {"time": len(self.sent) / RATE, **dict(zip(CHANNELS, row, strict=False))}
            self.sent.append(time.monotonic())
            self.client.publish("sensors", json.dumps(payload), 1)
        time.sleep(1)
        heard = self.heard[first:]
        delays = [1000 * (at - self.sent[each["row"] - 1]) for each, at in heard]
        due = set(range(WINDOW, len(self.sent) + 1, STRIDE))
        print(
            f"{name}: median {np.median(delays):.0f} ms, 99th percentile "
            f"{np.quantile(delays, 0.99):.0f} ms, worst {max(delays):.0f} ms; {len(heard)} windows "
            f"over {len({each['release'] for each, _ in heard})} release(s), "
            f"{len(due - {each['row'] for each, _ in self.heard})} missed"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    seconds = parser.parse_args().seconds
    with real_fleet() as processes:
        job, log = processes.folder / "job.toml", processes.folder / "log.csv"
        header = ",".join([*CHANNELS, "state"])
        np.savetxt(log, readings(50_000), "%g", ",", header=header, comments="")
        job.write_text(JOB + "rounds = 2\n")
        port = processes.mosquitto()
        broker = f"mqtt://127.0.0.1:{port}"
        token = processes.serve(job, "--broker", broker)
        agent = processes.agent("device", log, token)
        processes.until(lambda: processes.status.done)
        print(f"an agent that only trains peaks at {memory_mb(agent.pid, 'VmHWM'):.0f} MB")
        processes.kill("device")

        flags = "--sensors", f"{broker}/sensors", "--predictions", f"{broker}/predictions"
        agent = processes.agent("device", log, token, *flags)
        os.sched_setaffinity(agent.pid, sorted(os.sched_getaffinity(0))[-1:])  # Before its threads.
        processes.says("device", "serving release", times=2)
        sensor = Sensor(port)
        time.sleep(2)
        sensor.stream("idle", seconds)
        job.write_text(JOB + "rounds = 0\n")
        sensor.stream("training", seconds)
        print(f"{processes.status.round - 2} rounds ran meanwhile")
        print(f"an agent that also serves peaks at {memory_mb(agent.pid, 'VmHWM'):.0f} MB")


if __name__ == "__main__":
    main()
