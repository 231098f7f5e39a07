"""A flow policy in a plain padded loop on the stock model, with a dense mask and no cache.

The rows, the new weights and the noise come from the library, so that both sides start from the same loss.
"""

import argparse
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, inject_adapter_in_model
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText, AutoProcessor, get_cosine_schedule_with_warmup

from benchmarks.peers.common import DEVICE, DTYPE
from stillhouse.data.plan import Plan
from stillhouse.data.sample import Sample, Text
from stillhouse.digests import digest
from stillhouse.models.policy.slots import Noisy, Suffix, lesson
from stillhouse.recipe import load_recipe
from stillhouse.runs.run import Run


class _Routed(nn.Module):
    def __init__(self, stock: nn.Module, twin: nn.Module, policy: "PlainPolicy") -> None:
        super().__init__()
        self.stock, self._twin, self._policy = stock, twin.forward, policy

    def forward(self, hidden: Tensor) -> Tensor:
        is_slot = self._policy.is_slot
        theirs, own = self.stock(hidden[~is_slot]), self._twin(hidden[is_slot])
        output = theirs.new_empty(*is_slot.shape, theirs.shape[-1])
        output[~is_slot], output[is_slot] = theirs, own.to(theirs)
        return output


class PlainPolicy:
    """For SmolVLM."""

    def __init__(self, model: Any, processor: Any, expert: Any) -> None:
        self.model, self.processor, self.expert, self.is_slot = model, processor, expert, torch.zeros(0)
        twins, layers = iter(expert.twins), model.get_decoder().layers
        for layer in layers:
            layer.mlp = _Routed(layer.mlp, next(twins), self)
            for name in ("q_proj", "k_proj", "v_proj", "o_proj") if len(expert.twins) > len(layers) else ():
                setattr(layer.self_attn, name, _Routed(getattr(layer.self_attn, name), next(twins), self))

    def prompts(self, samples: list[Sample]) -> list[Tensor]:
        def content(sample: Sample) -> list[dict[str, str]]:
            parts = sample.turns[0].parts
            return [
                {"type": "text", "text": part.text} if isinstance(part, Text) else {"type": "image"} for part in parts
            ]

        chats = [[{"role": "user", "content": content(sample)}] for sample in samples]
        texts = self.processor.apply_chat_template(chats, add_generation_prompt=True)
        images = [[picture.decode() for picture in sample.pictures] for sample in samples]
        inputs = self.processor(text=texts, images=images, padding=True, return_tensors="pt").to(DEVICE)
        ids, inner = inputs["input_ids"], self.model.model
        features = inner.get_image_features(inputs["pixel_values"].to(self.model.dtype)).pooler_output
        is_image = (ids == self.processor.image_token_id)[..., None]
        embeddings = inner.get_input_embeddings()(ids).masked_scatter(is_image, torch.cat(list(features)))
        return [row[mask.bool()] for row, mask in zip(embeddings, inputs["attention_mask"], strict=True)]

    def blocks(self, prompts: list[Tensor], suffixes: list[Suffix]) -> list[list[Tensor]]:
        """Each row's final states at each block."""
        rows = [[prompt, *self._embedded(suffix)] for prompt, suffix in zip(prompts, suffixes, strict=True)]
        longest = max(sum(map(len, row)) for row in rows)
        visible, positions = (
            torch.ones(len(rows), longest, longest).tril().bool(),
            torch.zeros(len(rows), longest).long(),
        )
        self.is_slot = torch.zeros(len(rows), longest, dtype=torch.bool, device=DEVICE)
        for number, ((prompt, _, *blocks), suffix) in enumerate(zip(rows, suffixes, strict=True)):
            start = shared = len(prompt) + 1
            positions[number, :shared] = torch.arange(shared)
            for block in blocks:
                at = slice(start, start := start + len(block))
                positions[number, at], visible[number, at, shared : at.start] = shared + torch.arange(len(block)), False
                visible[number, at, at] |= not (block is blocks[-1] and suffix.tokens.is_causal)
            self.is_slot[number, len(prompt) : start] = True
        embeddings = pad_sequence([torch.cat([part.to(row[0]) for part in row]) for row in rows], batch_first=True)
        layout = {"attention_mask": visible[:, None].to(DEVICE), "position_ids": positions.to(DEVICE)}
        hidden = self.model.get_decoder()(inputs_embeds=embeddings, use_cache=False, **layout).last_hidden_state
        sizes = [list(map(len, row)) for row in rows]
        return [list(states[: sum(own)].split(own)[2:]) for states, own in zip(hidden, sizes, strict=True)]

    def flow_loss(self, samples: list[Sample], suffixes: list[Suffix]) -> Tensor:
        errors = []
        for suffix, blocks in zip(suffixes, self.blocks(self.prompts(samples), suffixes), strict=True):
            wanted = _tensor(suffix.noisy.velocities)
            predicted = self._velocities(blocks, suffix.noisy)
            errors.append(predicted[wanted.isfinite()] - wanted[wanted.isfinite()])
        return torch.cat(errors).square().mean()

    @torch.no_grad()
    def flow(self, sample: Sample, state: np.ndarray, noise: np.ndarray, steps: int = 10) -> np.ndarray:
        prompts, actions = self.prompts([sample]), noise[None]
        for step in range(steps):
            suffix = Suffix(state, Noisy(actions, np.array([0.999 * step / steps], np.float32), actions))
            actions = (
                actions
                + 0.999 / steps * self._velocities(self.blocks(prompts, [suffix])[0], suffix.noisy).cpu().numpy()
            )
        return actions[0]

    def _velocities(self, blocks: list[Tensor], noisy: Noisy) -> Tensor:
        hidden = torch.stack(blocks[: len(noisy.times)])
        return self.expert.velocities(hidden, _tensor(noisy.actions), _tensor(noisy.times[:, None]))

    def _embedded(self, suffix: Suffix) -> Iterator[Tensor]:
        yield self.expert.embed_state(_tensor(suffix.state[None]))
        for actions, moment in zip(suffix.noisy.actions, suffix.noisy.times, strict=True) if suffix.noisy else ():
            yield self.expert.embed_noisy(
                *map(_tensor, (actions, moment.repeat(len(actions)), np.arange(len(actions))))
            )
        if len(suffix.tokens.inputs):
            yield self.expert.embed_tokens(_tensor(suffix.tokens.inputs), _tensor(suffix.tokens.places))


def _tensor(array: np.ndarray) -> Tensor:
    return torch.tensor(array, device=DEVICE)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("recipe", type=Path, help="Whose `collect` has run.")
    parser.add_argument("output", type=Path)
    parser.add_argument("--latency", action="store_true", help="Time one chunk, and train nothing.")
    options = parser.parse_args()
    run = Run(recipe := load_recipe(options.recipe))
    model = AutoModelForImageTextToText.from_pretrained(recipe.model.path, dtype=DTYPE).to(DEVICE).requires_grad_(False)
    [addition] = run.student.family.additions
    expert, design = addition.load(options.output, model).to(DEVICE), addition.design
    if not options.latency:
        inject_adapter_in_model(LoraConfig(r=16, lora_alpha=32, target_modules=r"model\.text_model\..*_proj"), model)
    policy = PlainPolicy(model, AutoProcessor.from_pretrained(recipe.model.path, **recipe.model.processor), expert)
    segments = [[sample for _, samples in segment.read() for sample in samples] for segment in run.train_data.segments]
    with torch.autocast(DEVICE, DTYPE, enabled=torch.float32 != DTYPE, cache_enabled=False):
        result = (
            _latency(policy, design, segments[0])
            if options.latency
            else _train(policy, design, segments, options.output)
        )
    (options.output / "result.json").write_text(json.dumps(result))


def _latency(policy: PlainPolicy, design: Any, samples: list[Sample]) -> dict[str, Any]:
    seconds = []
    for sample in samples[:4]:
        noise = np.random.standard_normal((design.settings.horizon, sample.motion.actions.shape[1])).astype(np.float32)
        sample.pictures[0].verify()
        start = time.perf_counter()
        policy.flow(sample, design.fleet.normalised(sample.motion, "state"), noise)
        seconds.append(time.perf_counter() - start)
    return {"seconds": statistics.median(seconds[1:])}


def _train(policy: PlainPolicy, design: Any, segments: list[list[Sample]], output: Path) -> dict[str, Any]:
    named = [*policy.model.named_parameters(), *policy.expert.named_parameters()]
    weights, plan = {name: each for name, each in named if each.requires_grad}, Plan(list(map(len, segments)), 8, 0)
    for weight in weights.values():
        weight.data = weight.data.float()
    optimizer = torch.optim.AdamW(weights.values(), 2e-4, (0.9, 0.95), weight_decay=0, fused=True)
    schedule, losses = get_cosine_schedule_with_warmup(optimizer, 0, 3 * plan.steps_per_epoch), []
    for step in range(1, 3 * plan.steps_per_epoch + 1):
        samples = [segments[segment][row] for segment, row in plan.picks(step)]
        seeds = (divmod(int(digest(0, (step, place))[:16], 16), 2**32) for place in range(len(samples)))
        suffixes = [
            lesson(design, s.motion, np.random.RandomState(seed)) for s, seed in zip(samples, seeds, strict=True)
        ]
        (loss := policy.flow_loss(samples, suffixes)).backward()
        nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    save_file(weights, output / "policy.safetensors")
    return {"losses": losses, "parameters": sum(weight.numel() for weight in weights.values())}


if __name__ == "__main__":
    main()
