"""The slots after a robot's prompt: the state, and then blocks that see the prompt and the state but not each other."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stillhouse.data.robots.motion import Motion, Values
from stillhouse.data.sample import Sample
from stillhouse.models.policy.expert import Design
from stillhouse.models.rendering import Renderer
from stillhouse.models.sequence import Indices, Sequence

LAST_TIME = 0.999
NO_TARGET = -100


def _none() -> Indices:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class Noisy:
    """Draws by steps by dimensions. NaN is what the robot lacks. Steps past the episode's end have no slot."""

    actions: Values
    times: Values
    velocities: Values


@dataclass(frozen=True)
class Tokens:
    inputs: Indices = field(default_factory=_none)
    places: Indices = field(default_factory=_none)
    targets: Indices = field(default_factory=_none)
    is_causal: bool = False


@dataclass(frozen=True)
class Suffix:
    state: Values
    noisy: Noisy | None = None
    tokens: Tokens = Tokens()

    @property
    def lengths(self) -> list[int]:
        """Of the state and of each block."""
        draws, steps = self.noisy.actions.shape[:2] if self.noisy else (0, 0)
        return [1, *[steps] * draws, len(self.tokens.inputs)]

    @property
    def offsets(self) -> Indices:
        """From the state's position. Every block starts right after it."""
        return np.concatenate([np.arange(length) + (number > 0) for number, length in enumerate(self.lengths)])

    def visible(self) -> NDArray[np.bool_]:
        blocks, offsets = np.repeat(np.arange(len(self.lengths)), self.lengths), self.offsets
        is_causal = (blocks == len(self.lengths) - 1) & self.tokens.is_causal
        return (blocks == 0) | ((blocks[:, None] == blocks) & (~is_causal | (offsets <= offsets[:, None])))


def prompt_of(renderer: Renderer, sample: Sample, max_length: int | None = None) -> Sequence:
    return renderer.render_prompt(sample.turns[0], every_position=False, max_length=max_length)


def followed_by(prompt: Sequence, suffix: Suffix) -> Sequence:
    """It is read at every slot."""
    count = sum(suffix.lengths)
    return replace(prompt, ids=np.pad(prompt.ids[:-1], (0, count + 1)), scored=len(prompt) + np.arange(count))


def hidden_windows(time: float, windows: int) -> int:
    return min(windows, max(0, math.ceil((1 - time) * (windows + 1)) - 1))


def lesson(design: Design, motion: Motion, numbers: np.random.RandomState | None) -> Suffix:
    """What training shows. Without random numbers there is no flow, and every code is hidden."""
    settings, suffix = design.settings, Suffix(design.fleet.normalised(motion, "state"))
    if "action_ce" in settings.weights and (design.fleet.present(motion.robot) & design.fleet.tokenised).any():
        tokens = _codes(design, motion, numbers) if settings.decoder == "diffusion" else _words(design, motion)
        suffix = replace(suffix, tokens=tokens)
    if "flow" in settings.weights and numbers:
        actions, times = (
            design.fleet.normalised(motion, "action")[: settings.horizon],
            _times(numbers, settings.noise_draws),
        )
        noise = numbers.standard_normal((len(actions), len(times), actions.shape[1])).astype(np.float32).swapaxes(0, 1)
        suffix = replace(suffix, noisy=Noisy(noise + times[:, None, None] * (actions - noise), times, actions - noise))
    return suffix


def _times(numbers: np.random.RandomState, count: int) -> Values:
    """0 is pure noise."""
    return (LAST_TIME * (1 - numbers.beta(1.5, 1, count))).astype(np.float32)


def _words(design: Design, motion: Motion) -> Tokens:
    fast = design.fleet.fast
    assert fast
    targets = fast.encode(design.fleet.for_fast(motion, fast.horizon))
    places = np.cumsum([0, *(len(fast.words[token]) for token in targets[:-1])])
    return Tokens(np.array([-1, *targets[:-1]]), places, np.array(targets), is_causal=True)


def _codes(design: Design, motion: Motion, numbers: np.random.RandomState | None) -> Tokens:
    assert design.fleet.quantiser
    codes = design.fleet.quantiser.encode(design.fleet.for_quantiser(motion, design.settings.discrete_horizon))
    is_hidden = np.ones(len(codes), bool)
    if numbers:
        is_hidden = numbers.permutation(len(codes)) < hidden_windows(_times(numbers, 1)[0], len(codes))
    inputs, targets = np.where(is_hidden[:, None], -1, codes), np.where(is_hidden[:, None], codes, NO_TARGET)
    return Tokens(inputs.ravel(), np.arange(codes.size), targets.ravel())


def token_hits(logits: Tensor, targets: Tensor, levels: int) -> NDArray[np.int64]:
    """For each quantiser, the targets that were predicted and all targets."""
    return torch.stack([logits.argmax(-1) == targets, targets != NO_TARGET]).view(2, -1, levels).sum(1).cpu().numpy()


def token_accuracies(hits: np.ndarray) -> dict[str, tuple[float, int]]:
    each = {f"token_accuracy/{level + 1}": pair for level, pair in enumerate(hits.T) if hits.shape[1] > 1}
    pairs = {"token_accuracy": hits.sum(axis=1), **each} if hits.size else {}
    return {name: (float(right), int(count)) for name, (right, count) in pairs.items()}
