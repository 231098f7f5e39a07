"""Acting over a cached prompt equals the training pass, on every family that packs."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from stillhouse.models.policy.acting import act, noise_for
from stillhouse.models.policy.routing import router_of
from stillhouse.models.policy.slots import Noisy, Suffix, Tokens, followed_by, hidden_windows, prompt_of
from tests.support.families import BUILDERS, PADDED, TEXT_ONLY
from tests.support.robots import add_robots
from tests.support.training import samples_of


def by_flow(design, sample, run):
    present = design.fleet.present(sample.motion.robot)
    actions = np.where(present, noise_for(sample, 0, (4, len(present))), np.nan)[None]
    for time in 0.999 * np.arange(3, dtype=np.float32) / 3:
        actions = actions + 0.999 / 3 * run(noisy=Noisy(actions, time[None], actions)).velocities.numpy()
    return actions[0]


def by_words(design, sample, run):
    fast, present, tokens = design.fleet.fast, design.fleet.present(sample.motion.robot), []
    sizes, places = np.array(list(map(len, fast.words))), [0]
    while left := 4 * present.sum() - places[-1]:
        logits = run(tokens=Tokens(np.array([-1, *tokens]), np.array(places), is_causal=True)).logits[-1].numpy()
        tokens.append(np.where(sizes <= left, logits, -np.inf).argmax())
        places.append(places[-1] + sizes[tokens[-1]])
    chunk = np.zeros((4, len(present)))
    chunk[:, present] = fast.decode(tokens)
    return chunk


def by_codes(design, sample, run):
    codes = np.full((2, 2), -1)
    for step in range(1, 4):
        sureness, best = run(tokens=Tokens(codes.ravel(), np.arange(4))).logits.softmax(-1).view(2, 2, -1).max(-1)
        hidden = sorted(np.flatnonzero(codes[:, 0] < 0), key=lambda window: sureness[window].mean())
        for window in hidden[hidden_windows(step / 3, 2) :]:
            codes[window] = best[window].numpy()
    return design.fleet.quantiser.decode(codes)


RECOMPUTED = {"flow": by_flow, "autoregressive": by_words, "diffusion": by_codes}
CASES = [(family, "flow") for family in BUILDERS if family not in (*PADDED, *TEXT_ONLY)]
CASES += [(family, decoder) for family in ("idefics3", "qwen2_5_vl") for decoder in ("autoregressive", "diffusion")]


@pytest.mark.parametrize(("family", "decoder"), CASES)
@torch.no_grad()
def test_the_cached_prefix_equals_recomputing(case_of, family, decoder, project):
    settings = [f"objective.decoder={decoder}", "objective.denoising_steps=3", "objective.expert_attention=true"]
    (run := case_of(family).open(*add_robots(project), *settings)).robots.collect()
    model, samples = run.load(run.student), samples_of(run)[4:6]
    router = router_of(model)
    for sample, chunk in zip(samples, act(model, samples), strict=True):

        def once(sample=sample, **blocks):
            suffix = replace(Suffix(router.design.fleet.normalised(sample.motion, "state")), **blocks)
            return router.outputs(model.pack([followed_by(prompt_of(model.renderer, sample), suffix)]), [suffix])

        expected = router.design.fleet.raw(sample.motion.robot, RECOMPUTED[decoder](router.design, sample, once))
        np.testing.assert_allclose(chunk, expected, rtol=1e-3, atol=1e-3)
