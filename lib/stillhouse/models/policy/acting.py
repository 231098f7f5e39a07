"""From observations to chunks of actions. The prompt and the state are computed once, and then only the slots."""

import numpy as np
import torch
from torch import Tensor

from stillhouse.data.robots.motion import Motion, Values
from stillhouse.data.sample import Sample
from stillhouse.digests import digest
from stillhouse.errors import StillhouseError
from stillhouse.models.attention import Attend
from stillhouse.models.decoding import Prefill
from stillhouse.models.model import Carried, Model
from stillhouse.models.pack import Pack
from stillhouse.models.policy.routing import router_of
from stillhouse.models.policy.slots import LAST_TIME, Suffix, followed_by, hidden_windows, prompt_of


@torch.no_grad()
def act(model: Model, samples: list[Sample], seed: int = 0) -> list[Values]:
    """In each robot's own units. A row's noise follows from the seed and from what it observes."""
    actor = _Actor(model, samples)
    settings, fleet = actor.settings, actor.fleet
    steps, width = settings.discrete_horizon, actor.present.shape[1]
    if settings.acts_by_flow:
        chunks = actor.flow([noise_for(sample, seed, (settings.horizon, width)) for sample in samples])
    else:
        chunks = np.zeros((len(samples), steps, width), np.float32)
    if settings.decoder == "diffusion":
        chunks[:, :steps, fleet.tokenised] = actor.unmask()[:, :steps]
    if settings.decoder == "autoregressive":
        for chunk, active, values in zip(chunks, actor.present & fleet.tokenised, actor.spell(), strict=True):
            chunk[:steps, active] = values
    actions = [fleet.raw(motion.robot, chunk) for motion, chunk in zip(actor.motions, chunks, strict=True)]
    if not all(np.isfinite(each).all() for each in actions):
        raise StillhouseError("The policy's actions are not finite. Check the weights, or use float32.")
    return actions


def noise_for(sample: Sample, seed: int, shape: tuple[int, int]) -> Values:
    assert sample.motion
    key = digest(seed, sample.turns[0].text, sample.motion.state.tobytes().hex())
    return np.random.RandomState(int(key[:8], 16)).standard_normal(shape).astype(np.float32)


class _Actor:
    def __init__(self, model: Model, samples: list[Sample]) -> None:
        self._model, router = model, router_of(model)
        self._design, self._expert = router.design, router.expert
        self.settings, self.fleet = router.design.settings, router.design.fleet
        self.motions: list[Motion] = [sample.motion for sample in samples if sample.motion]
        self.present = np.stack([self.fleet.present(motion.robot) for motion in self.motions])
        states = [Suffix(self.fleet.normalised(motion, "state")) for motion in self.motions]
        prompts = [followed_by(prompt_of(model.renderer, s), state) for s, state in zip(samples, states, strict=True)]
        waiting = iter(states)

        def hidden(pack: Pack, attend: Attend, carried: Carried) -> Tensor:
            return router.hidden(pack, [next(waiting) for _ in pack.sequences], attend, carried)

        room = max(self.settings.horizon, router.design.windows * self.settings.discrete.quantisers)
        self._prefill = Prefill(model, prompts, hidden, room=room)

    def flow(self, noise: list[Values]) -> Values:
        model, count = self._model, self.settings.denoising_steps
        actions = model.put(torch.from_numpy(np.where(self.present[:, None], np.stack(noise), np.nan)))
        steps, attend = self._places(actions.shape[1]), self._prefill.cache.over_block(actions.shape[1])
        for number in range(count):
            times = torch.full(steps.shape, LAST_TIME * number / count, device=model.device)
            with model.arithmetic():
                embeddings = self._expert.embed_noisy(actions, times, steps)
            actions = actions + LAST_TIME / count * self._expert.velocities(
                self._read(embeddings, attend, 1), actions, times
            )
        return actions.cpu().numpy()

    def unmask(self) -> Values:
        """The surest windows are committed first, and none is hidden again."""
        windows, levels, count = self._design.windows, self._expert.levels, self.settings.denoising_steps
        places, attend = self._places(windows * levels), self._prefill.cache.over_block(windows * levels)
        codes, done = torch.full_like(places, -1).unflatten(1, (windows, levels)), 0
        for wanted in sorted({windows - hidden_windows((n + 1) / count, windows) for n in range(count)} - {0}):
            hidden = self._read(self._expert.embed_tokens(codes.flatten(1), places), attend, 1)
            sureness, best = self._expert.logits(hidden, places).softmax(-1).unflatten(1, (windows, levels)).max(-1)
            chosen = sureness.mean(-1).masked_fill(codes[..., 0] >= 0, -1).topk(wanted - done).indices
            codes, done = (
                best.where(torch.zeros_like(codes[..., 0]).scatter(1, chosen, 1).bool()[..., None], codes),
                wanted,
            )
        assert self.fleet.quantiser
        return np.stack(list(map(self.fleet.quantiser.decode, codes.cpu().numpy())))

    def spell(self) -> list[Values]:
        """Greedily among the tokens that still fit, so that every row ends with exactly a chunk's coefficients."""
        model, fast, cache = self._model, self.fleet.fast, self._prefill.cache
        assert fast
        sizes = model.put(torch.tensor(list(map(len, fast.words))))
        wanted = model.put(torch.from_numpy((self.present & self.fleet.tokenised).sum(axis=1) * fast.horizon))[:, None]
        tokens, written, columns = torch.full_like(wanted, -1), torch.zeros_like(wanted), []
        while (going_on := written < wanted).any():
            cache.advance()
            places = written * going_on
            logits = self._expert.logits(
                self._read(self._expert.embed_tokens(tokens, places), cache.extend(), 0), places
            )
            tokens = (
                logits.masked_fill(sizes > (wanted - written)[..., None], -torch.inf).argmax(-1).where(going_on, -1)
            )
            written = written + sizes[tokens] * going_on
            columns.append(tokens)
        rows = torch.cat([tokens[:, :0], *columns], dim=1).tolist()
        return [fast.decode(token for token in row if token >= 0) for row in rows]

    def _places(self, count: int) -> Tensor:
        return torch.arange(count, device=self._model.device).expand(len(self.motions), -1)

    def _read(self, embeddings: Tensor, attend: Attend, ahead: int) -> Tensor:
        model = self._model
        ids = torch.zeros(embeddings.shape[:2], dtype=torch.int64, device=model.device)
        inputs = self._prefill.inputs(embeddings.to(model.dtype), ids, ahead)
        return model.placement.run_pass(lambda: model.decode(inputs, attend, route=True))
