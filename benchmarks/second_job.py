"""What a second job adds to a real agent's memory. Both train the `cnn`, and serve."""

from hapt import WATCH_JOB
from real_fleet import memory_mb, real_fleet, settings
from support.processes import covey

from simulations.demo import smartwatch

if __name__ == "__main__":
    with real_fleet() as fleet:
        folder, url = fleet.folder, f"mqtt://127.0.0.1:{fleet.mosquitto()}"
        smartwatch.write_logs(folder)
        (job := folder / "job.toml").write_text(WATCH_JOB)
        short = settings("train.rounds=10", "train.min_devices=1", "release.rule=always")
        token = fleet.serve(job, "--broker", url, *short)
        served = "--predictions", folder / "predictions.jsonl"
        agent = fleet.agent("agent", folder / "fleet" / "wearer-01", token, *served)
        fleet.says("aggregator", "the job is done")
        one = memory_mb(agent.pid), memory_mb(agent.pid, "VmHWM")
        other = settings("name=second", "data.window=96", "model.options.width=48")
        covey("apply", job, *short, *other, "--state", fleet.state)
        fleet.says("aggregator", "second: the job is done")
        two = memory_mb(agent.pid), memory_mb(agent.pid, "VmHWM")
    for name, before, after in zip(("Resident", "Peak"), one, two, strict=True):
        print(f"{name}: {before:.1f} MB with one job, {after:.1f} with two: {after - before:+.1f}")
