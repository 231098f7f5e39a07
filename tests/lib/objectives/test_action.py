"""Policies against a plain padded pass, and what must not reach a prediction."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.peers.policy import PlainPolicy
from stillhouse.evaluation.actions import trajectory_errors
from stillhouse.evaluation.pointing import point_errors
from stillhouse.models.policy.acting import act
from stillhouse.models.policy.routing import router_of
from stillhouse.models.policy.slots import followed_by, lesson, prompt_of
from stillhouse.objectives import action
from tests.support.robots import add_robots
from tests.support.training import assert_same_gradients, load, one_step, samples_of

DECODERS = ["flow", "autoregressive", "diffusion"]
BOTH = ["objective.flow_weight=1", "objective.token_weight=0.5"]


@pytest.fixture
def opened(project):
    common = add_robots(project)

    def run_with(*settings):
        (run := project.open(*common, *settings)).robots.collect()
        return run

    return run_with


def lessons(model, samples):
    return [lesson(router_of(model).design, each.motion, np.random.RandomState(n)) for n, each in enumerate(samples)]


def outputs(model, samples, suffixes):
    sequences = [followed_by(prompt_of(model.renderer, s), each) for s, each in zip(samples, suffixes, strict=True)]
    return router_of(model).outputs(model.pack(sequences), suffixes)


@pytest.mark.parametrize("attention", [False, True])
@pytest.mark.parametrize("decoder", DECODERS[1:])
def test_losses_and_gradients_equal_a_padded_pass_with_a_dense_mask(opened, project, decoder, attention, monkeypatch):
    settings = [f"objective.decoder={decoder}", f"objective.expert_attention={attention}", "model.lora=false"]
    run = opened(*BOTH, *settings, "train.activation_checkpointing=true", "train.micro_batch_tokens=150")
    model, samples, drawn = load(run), samples_of(run), []
    monkeypatch.setattr(action, "lesson", lambda *given: drawn.append(lesson(*given)) or drawn[-1])
    losses, gradients = one_step(run, model)
    suffixes = drawn[len(samples) :]

    stock = AutoModelForImageTextToText.from_pretrained(project.model)
    expert = model.renderer.family.additions[0].build()
    expert.load_state_dict(model.network.policy.state_dict())
    weights = dict(stock.named_parameters()) | {f"policy.{name}": each for name, each in expert.named_parameters()}
    plain = PlainPolicy(stock, AutoProcessor.from_pretrained(project.model), expert)
    flow, rows = plain.flow_loss(samples, suffixes), plain.blocks(plain.prompts(samples), suffixes)
    logits = [
        expert.logits(row[-1], torch.tensor(each.tokens.places)) for row, each in zip(rows, suffixes, strict=True)
    ]
    tokens = cross_entropy(torch.cat(logits), torch.tensor(np.concatenate([each.tokens.targets for each in suffixes])))
    (flow + 0.5 * tokens).backward()
    assert [losses["flow"], losses["action_ce"]] == pytest.approx([flow.item(), tokens.item()], rel=1e-5)
    gradients = {name: gradient for name, gradient in gradients.items() if gradient is not None}
    assert_same_gradients(gradients, {name: weights[name].grad for name in gradients})


def test_the_noisy_actions_lie_on_the_line_from_noise_and_times_lean_towards_noise(opened):
    run = opened("objective.noise_draws=64")
    design, motion = run.robots.design(), samples_of(run)[0].motion
    drawn = [lesson(design, motion, np.random.RandomState(seed)).noisy for seed in range(50)]
    actions, times, velocities = (np.concatenate([getattr(each, name) for each in drawn]) for name in vars(drawn[0]))
    ends, starts = (actions + (end - times)[:, None, None] * velocities for end in (1, 0))
    np.testing.assert_allclose(ends, np.broadcast_to(design.fleet.normalised(motion, "action"), ends.shape), atol=1e-5)
    assert [np.nanmean(starts), np.nanstd(starts), times.mean()] == pytest.approx([0, 1, 0.4], abs=0.02)


@pytest.mark.parametrize("decoder", DECODERS[1:])
def test_no_block_sees_another_and_no_token_its_own_target(opened, decoder):
    run = opened(*BOTH, f"objective.decoder={decoder}")
    model, samples = load(run), samples_of(run)[5:6]
    [suffix] = lessons(model, samples)
    tokens, noisy, before = suffix.tokens, suffix.noisy, outputs(model, samples, [suffix])
    other_last = replace(tokens, inputs=np.append(tokens.inputs[:-1], int(tokens.inputs[-1] == 0)))
    after = outputs(model, samples, [replace(suffix, tokens=other_last)])
    assert torch.equal(after.velocities, before.velocities) and not torch.equal(after.logits, before.logits)
    assert torch.equal(after.logits[:-1], before.logits[:-1]) == (decoder == "autoregressive")
    after = outputs(
        model, samples, [replace(suffix, noisy=replace(noisy, actions=noisy.actions * np.float32([[[1]], [[2]]])))]
    )
    assert torch.equal(after.logits, before.logits) and torch.equal(after.velocities[:4], before.velocities[:4])
    assert not torch.equal(after.velocities[4:], before.velocities[4:])
    for seed in range(20):
        tokens = lesson(run.robots.design(), samples[0].motion, np.random.RandomState(seed)).tokens
        shifted = tokens.inputs.tolist() == [-1, *tokens.targets[:-1]]
        assert shifted if decoder == "autoregressive" else ((tokens.inputs < 0) == (tokens.targets >= 0)).all()


@pytest.mark.parametrize("decoder", DECODERS)
def test_acting_depends_neither_on_the_recorded_actions_nor_on_the_batch(opened, decoder):
    run = opened(f"objective.decoder={decoder}", "train.micro_batch_tokens=100")
    model, samples = run.load(run.student), samples_of(run)
    together = act(model, samples)
    assert [chunk.shape for chunk in together] == [(4, 3)] * 9
    for sample, chunk in list(zip(samples, together, strict=True))[::4]:
        blind = replace(sample, motion=replace(sample.motion, actions=sample.motion.actions[:1] * 0, previous=None))
        np.testing.assert_allclose(act(model, [blind])[0], chunk, rtol=1e-4, atol=1e-3)


def test_absent_dimensions_and_steps_past_an_episodes_end_change_nothing(opened):
    """No episode is longer than 4 steps."""
    short, long = opened(), opened("objective.horizon=8", "objective.discrete.horizon=4")
    model, longer = load(short), load(long)
    state = model.network.state_dict()
    state["policy.steps.weight"] = torch.cat([state["policy.steps.weight"], torch.full((4, 32), 1e3)])
    longer.network.load_state_dict(state)
    assert one_step(long, longer)[0] == one_step(short, model)[0]

    samples = samples_of(short)[:5]
    model.network.zero_grad()
    step = action.ActionObjective(model, 0).prepare(samples).roll_out([(1, place) for place in range(5)])
    sum(each["flow"].sum() for each in step.losses()).backward()
    expert = model.network.policy
    assert step.terms["flow"].counts == [2 * 3 * steps for steps in (3, 2, 1, 2, 1)]
    assert expert.end.weight.grad.any(1).tolist() == expert.noisy.weight.grad.any(0).tolist()[:5] == [1, 1, 1, 0, 0]


def test_trajectory_and_pointing_errors():
    late, early = np.array([[0.0], [0], [1], [5]]), np.array([[0.0], [1], [2], [2]])
    assert list(trajectory_errors(late, early).values()) == [1.25, 3, 4, 3]
    wanted = "<point>[10, 20]</point> and <point>[0, 0]</point>"
    assert point_errors("<point>[13,16]</point><point>[1, 0]</point>", wanted)["point_distance"] == (4, 1)
    assert point_errors("<point>[10, 20]</point>", wanted) == {"point_parse_rate": (0, 1)}
