"""The weights that a policy adds to a model."""

from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from stillhouse.data.robots.fleet import Fleet
from stillhouse.data.robots.motion import width_of
from stillhouse.errors import InputError
from stillhouse.models.addition import Addition
from stillhouse.models.family import Family, Network
from stillhouse.recipe.action import Action
from stillhouse.recipe.model import Group

_LEAST_TIME_LEFT = 0.1
_WIDTH_AT_FULL_GAIN = 16
"""Adam moves a linear layer's output in proportion to its width, which would make a wide head jitter."""


class Design(BaseModel, frozen=True):
    """All of a policy but its weights."""

    settings: Action
    fleet: Fleet

    @property
    def vocabulary(self) -> int:
        assert self.fleet.fast
        return self.settings.discrete.codes if self.settings.decoder == "diffusion" else len(self.fleet.fast.words)

    @property
    def windows(self) -> int:
        return -(-self.settings.discrete_horizon // self.settings.discrete.window)


class PolicyAddition(Addition):
    name = "policy"

    def __init__(self, design: Design, family: Family) -> None:
        if not family.packs:
            raise InputError("objective.kind action needs a model that is packed. docs/models.md lists those.")
        self.design, self._family = design, family

    def settings(self) -> dict[str, Any]:
        return self.design.model_dump(mode="json")

    def group_of(self, name: str) -> Group:
        return "expert"

    def build(self) -> nn.Module:
        modules = routed_modules(self._family, self._family.outline(), self.design.settings)
        return Expert(self.design, self._family.text_config.hidden_size, modules)

    def begin(self, network: Network) -> nn.Module:
        """Its attention starts as the model's own, so that it can read the model's keys at once."""
        expert: Any = self.build()
        for own, stock in zip(expert.twins, routed_modules(self._family, network, self.design.settings), strict=True):
            if isinstance(own, nn.Linear):
                own.load_state_dict(stock.state_dict())
        return expert


def routed_modules(family: Family, network: Network, settings: Action) -> list[Any]:
    """Those of the decoder for which the expert has a twin."""
    modules = []
    for layer in (layer for layer in family.layers(family.decoder(network)) if hasattr(layer, "self_attn")):
        projections = [
            each for name, each in layer.get_submodule("self_attn").named_children() if name.endswith("_proj")
        ]
        modules += [layer.mlp, *projections * settings.expert_attention]
    return modules


class _SwiGlu(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * inner, bias=False), nn.Linear(inner, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, values = self.up(hidden).chunk(2, dim=-1)
        return self.down(silu(gate) * values)


class Expert(nn.Module):
    def __init__(self, design: Design, width: int, routed: list[Any]) -> None:
        super().__init__()
        settings, dimensions = design.settings, width_of(design.fleet.action)
        self.twins = nn.ModuleList(
            nn.Linear(stock.in_features, stock.out_features, stock.bias is not None)
            if isinstance(stock, nn.Linear)
            else _SwiGlu(width, settings.expert_width or width)
            for stock in routed
        )
        # With the state and its mask goes a 1, for robots that report none.
        self.state = nn.Linear(2 * width_of(design.fleet.state) + 1, width, bias=False)
        if "flow" in settings.weights:
            self.noisy, self.steps = nn.Linear(2 * dimensions, width, bias=False), nn.Embedding(settings.horizon, width)
            self.mix = nn.Sequential(
                nn.Linear(2 * width, width, bias=False), nn.SiLU(), nn.Linear(width, width, bias=False)
            )
            self.end = nn.Linear(width, dimensions, bias=False)
        if "action_ce" in settings.weights:
            self.levels = settings.discrete.quantisers if settings.decoder == "diffusion" else 1
            # Each level has one more token, which hides a code or starts a chunk.
            self.tokens = nn.Embedding(self.levels * (design.vocabulary + 1), width)
            places = (
                design.windows * self.levels
                if settings.decoder == "diffusion"
                else settings.discrete_horizon * dimensions
            )
            self.places = nn.Embedding(places, width)
            self.scores = nn.Linear(width, self.levels * design.vocabulary, bias=False)
        for table in (module for module in self.modules() if isinstance(module, nn.Embedding)):
            nn.init.normal_(table.weight, std=0.2)

    def embed_state(self, state: Tensor) -> Tensor:
        return self.state(torch.cat([_with_mask(state), state.new_ones(len(state), 1)], 1).to(self.state.weight))

    def embed_noisy(self, actions: Tensor, times: Tensor, steps: Tensor) -> Tensor:
        half = self.noisy.out_features // 2
        angles = times[..., None] * 10000 ** (-torch.arange(half, device=times.device) / (half - 1))
        values = self.noisy(_with_mask(actions).to(self.noisy.weight))
        return self.mix(torch.cat([values, angles.sin().to(values), angles.cos().to(values)], -1)) + self.steps(steps)

    def embed_tokens(self, tokens: Tensor, places: Tensor) -> Tensor:
        """A token of -1 is the extra one. A place is that of a code, or for FAST the coefficients so far."""
        per_level = self.tokens.num_embeddings // self.levels
        return self.tokens(places % self.levels * per_level + tokens + 1) + self.places(places)

    def velocities(self, hidden: Tensor, actions: Tensor, times: Tensor) -> Tensor:
        """Towards where the head says that the noisy actions end.

        A head that gave the velocity itself would need the noise carried through every layer, which a
        pretrained decoder is slow to learn.
        """
        ends = linear(hidden.float(), self.end.weight.float()) * (_WIDTH_AT_FULL_GAIN / hidden.shape[-1]) ** 0.5
        return (ends - actions.nan_to_num()) / (1 - times[..., None]).clamp(min=_LEAST_TIME_LEFT)

    def logits(self, hidden: Tensor, places: Tensor) -> Tensor:
        every = linear(hidden.float(), self.scores.weight.float()).unflatten(-1, (self.levels, -1))
        return every.take_along_dim((places % self.levels)[..., None, None], dim=-2).squeeze(-2)


def _with_mask(values: Tensor) -> Tensor:
    return torch.cat([values.nan_to_num(), ~values.isnan()], dim=-1)
