"""Runs a plan on stock onnxruntime."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial

import numpy as np
import onnxruntime

from covey.errors import CoveyError, did_you_mean
from covey.plan.features import FEATURES, FeatureCache, render_features
from covey.plan.feed import Feeder
from covey.plan.record import Plan, render_step

_CPU = "CPUExecutionProvider"
_DIVERGED = "Lower optimiser.rate or set optimiser.clip, and look for absurd values in the logs."


class Trainer:
    """A loaded plan. It keeps no weights between calls, so many devices can share one."""

    def __init__(self, plan: Plan, provider: str | None = None, threads: int = 1) -> None:
        self._plan, self._open = plan, partial(_open_session, plan, provider, threads)
        self._session = self._open(render_step(plan, plan.step or plan.forward))
        shapes = {x.name: x.shape for x in self._session.get_inputs()}
        outputs = {y.name for y in self._session.get_outputs()}
        self._state = {name: shape for name, shape in shapes.items() if f"next_{name}" in outputs}
        self._noise = {name: shape[1] for name, shape in shapes.items() if name.startswith("noise")}
        self._trained, self._feeder = shapes.get("weights", [0])[0], Feeder(self._session)
        self._on_cpu = self._session.get_providers() == [_CPU]
        self._fixed: FeatureCache | None = None
        # The first step runs with no memory plan, in blocks that no later step uses: free them.
        self._options: onnxruntime.RunOptions | None = onnxruntime.RunOptions()
        self._options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")

    def features(self, weights: np.ndarray) -> FeatureCache:
        """What a solved head reads, or else the front end gives. Fixed ones are kept."""
        features = self._fixed or FeatureCache(self._open(render_features(self._plan, weights)))
        self._fixed = features if self._plan.front_end else None
        return features

    def train(
        self,
        weights: np.ndarray,
        batches: Iterable[tuple[np.ndarray, np.ndarray | None]],
        rate: float,
        seed: int = 0,
        nudge: Callable[[np.ndarray], np.ndarray] | None = None,
        kept: np.ndarray | None = None,
        optimiser: dict[str, np.ndarray] | None = None,
        gradients: list[np.ndarray] | None = None,
    ) -> tuple[np.ndarray, float]:
        """Take one step for each batch. Returns the new weights and the mean loss of a window.

        `nudge` maps the trained weights before a step to what is added to them after it. `kept`
        is true for each of the flat weights that must stay as it is. The `optimiser`'s state is
        updated in place, for another call. The back of a split model adds to `gradients`.
        """
        result, loss = np.array(weights, np.float32), np.zeros((), np.float32)
        state, optimiser = self._parts(result), {} if optimiser is None else optimiser
        for name in self._state.keys() - state.keys():
            state[name] = optimiser.setdefault(name, np.zeros(self._state[name], np.float32))
        # Each step writes over its own state, which then stays in the CPU's cache. That is safe
        # because a next value depends on every read of the one before.
        binding = self._session.io_binding()
        _bind_output(binding, "loss", loss)
        for name in self._state:
            _bind_output(binding, f"next_{name}", state[name])
        carried = {"rate": np.array(rate, np.float32), **{k: state[k] for k in self._state}}
        feed = dict(carried)
        random = np.random.default_rng(seed % 2**64)
        total, seen = 0.0, 0
        for windows, targets in batches:
            feed |= self._feeder(windows)
            if self._plan.front_end:
                feed[FEATURES] = self.features(weights)(windows)
            if targets is not None:
                feed["targets"] = np.ascontiguousarray(targets)
            feed |= self._draw_noise(random, len(windows))
            if gradients is not None:
                gradients.append(np.empty_like(windows))
                _bind_output(binding, "gradient", gradients[-1])
            extra = nudge(state["weights"]) if nudge else None
            self._step(binding, feed)
            # The CPU reads bound arrays where they lie. Other providers copy them on binding.
            feed = {} if self._on_cpu else dict(carried)
            if extra is not None:
                state["weights"] += extra
            if kept is not None:
                np.copyto(result, weights, where=kept)
            if not math.isfinite(loss):
                kind = "NaN" if np.isnan(loss) else "infinite"
                raise CoveyError(f"the loss turned {kind}", _DIVERGED)
            total += float(loss) * len(windows)
            seen += len(windows)
        if not np.isfinite(result).all():
            raise CoveyError("the weights turned NaN or infinite", _DIVERGED)
        return result, total / max(seen, 1)

    def forward(
        self, weights: np.ndarray, batches: Iterable[np.ndarray], seed: int = 0
    ) -> Iterator[np.ndarray]:
        """For half of a split model. A front's dropout is that of `train` with the same seed."""
        random, names = np.random.default_rng(seed), {x.name for x in self._forward.get_inputs()}
        for windows in batches:
            feed = self._feeder(windows) | self._parts(weights)
            feed |= self._draw_noise(random, len(windows))
            yield self._forward.run(None, {name: feed[name] for name in names})[0]

    @property
    def width(self) -> int:
        """Of the result of a front."""
        return int(self._forward.get_outputs()[0].shape[1])

    @cached_property
    def _forward(self) -> onnxruntime.InferenceSession:
        return self._open(render_step(self._plan, self._plan.forward))

    def _parts(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        return {"weights": flat[: self._trained], "statistics": flat[self._trained :]}

    def _draw_noise(self, random: np.random.Generator, count: int) -> dict[str, np.ndarray]:
        return {k: random.random((count, width), np.float32) for k, width in self._noise.items()}

    def _step(self, binding: onnxruntime.IOBinding, feed: dict[str, np.ndarray]) -> None:
        try:
            for name, value in feed.items():
                binding.bind_cpu_input(name, value)
            self._session.run_with_iobinding(binding, self._options)
            self._options = None
        except Exception as error:  # onnxruntime's errors share no other base.
            raise CoveyError(
                f"onnxruntime failed in a training step: {_reason(error)}",
                "If it ran out of memory, lower optimiser.batch_size.",
            ) from None


def _bind_output(binding: onnxruntime.IOBinding, name: str, array: np.ndarray) -> None:
    binding.bind_output(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)


def _open_session(
    plan: Plan, provider: str | None, threads: int, model: bytes
) -> onnxruntime.InferenceSession:
    installed = onnxruntime.__version__
    if _version(installed) < _version(plan.min_onnxruntime):
        raise CoveyError(
            f"the plan needs onnxruntime {plan.min_onnxruntime} or later, and this is {installed}",
            "Upgrade it: pip install --upgrade onnxruntime",
        )
    chosen = find_provider(provider)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 4  # Failures are raised; the log would repeat them.
    # Threads that spin between steps would take the CPU from the device's real work.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        session = onnxruntime.InferenceSession(
            model, options, providers=list(dict.fromkeys([chosen, _CPU]))
        )
    except Exception as error:
        raise CoveyError(
            f"onnxruntime {installed} can't load the plan on {chosen}: {_reason(error)}",
            "Upgrade onnxruntime, or choose another --provider.",
        ) from None
    if chosen not in session.get_providers():
        raise CoveyError(
            f"{chosen} is installed but did not start",
            "Check its driver and libraries, or leave out --provider to train on the CPU.",
        )
    return session


def find_provider(name: str | None) -> str:
    """onnxruntime's name for an execution provider, given in full or as "cuda"."""
    if name is None:
        return _CPU
    available = {
        full.removesuffix("ExecutionProvider").lower(): full
        for full in onnxruntime.get_available_providers()
        if full != "AzureExecutionProvider"  # It calls remote endpoints, and computes nothing.
    }
    short = name.lower().removesuffix("executionprovider")
    if short not in available:
        raise CoveyError(
            f'this onnxruntime has no execution provider "{name}"',
            f"It has: {', '.join(available)}.{did_you_mean(short, available)} Others come with "
            "other builds, such as onnxruntime-gpu for cuda.",
        )
    return available[short]


def _version(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)[:2]]


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[-300:]
