"""Keeps what the gateway has been sent where its site can be served from it: the site's cache."""

from aggregator.context import Context
from aggregator.releases.rollout import Rollout
from covey.codec import Vector, apply_steps, weights_id
from covey.plan import seeded_weights
from edge_agent.core.holdings import Holdings


class Mirror:
    def __init__(self, context: Context, holdings: Holdings, rollout: Rollout) -> None:
        self._context, self._holdings, self._rollout = context, holdings, rollout
        self._grown = False
        holdings.on_steps = self._on_steps

    def _on_steps(self, weights: Vector, steps: list[bytes]) -> None:
        """The very same steps go down, so every device holds the broadcast copy bit for bit."""
        history = self._context.history
        parent, self._grown = history.store(weights_id(weights), weights), True
        for step in steps:
            weights = apply_steps(self._holdings.codec, weights, [step])
            parent = history.extend(parent, step, weights)
            self._prune(parent)

    def catch_up(self) -> None:
        context, kit = self._context, self._holdings.kit
        if kit and context.kit is None:
            packed = context.records.need_bytes("uplink/kit")
            context.load_kit(packed)
            context.records.put_bytes("kit", packed)
            for key in context.records.names("summary/"):
                context.records.delete(key)
            if (seeded := seeded_weights(kit.plan)) is not None:
                context.history.begin(seeded, seeded=True)
        if self._grown:
            self._grown = False
            self._prune()

    def _prune(self, *also: bytes) -> None:
        released = self._rollout.catalogue.weights_kept()
        self._context.keep_weights({*also, *self._holdings.ids, *released})
