"""From a model's files to its renderer, and on to a loaded `Model`."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from huggingface_hub.utils import disable_progress_bars
from safetensors import SafetensorError, safe_open
from tqdm import tqdm
from transformers.utils import logging

from stillhouse.background import parallel
from stillhouse.errors import InputError, gist, suggest
from stillhouse.models.cache import FeatureCache
from stillhouse.models.ears.attached import Attached, Layout
from stillhouse.models.families import open_family
from stillhouse.models.family import Network
from stillhouse.models.files import ModelFiles
from stillhouse.models.hardware import pick_device
from stillhouse.models.model import Model
from stillhouse.models.padded import PaddedModel
from stillhouse.models.placement import Placement
from stillhouse.models.policy.expert import Design, PolicyAddition
from stillhouse.models.rendering import Renderer
from stillhouse.models.senses import BLANK
from stillhouse.models.tuning import freeze_head, make_trainable
from stillhouse.models.weights import WeightsError
from stillhouse.recipe.model import NewEars, Precision
from stillhouse.recipe.objectives import Contrastive
from stillhouse.recipe.schema import Recipe
from stillhouse.telemetry import log, warn

_STORED_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def quieten_libraries() -> None:
    """Leave the terminal to our own messages."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    disable_progress_bars()
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which Python reports as leaked when a rank ends.


class Pretrained:
    """A model whose processor is open and whose weights are not loaded yet."""

    def __init__(
        self,
        files: ModelFiles,
        processor: dict[str, Any],
        ears: NewEars | None = None,
        teaches: bool = False,
        design: Design | None = None,
    ) -> None:
        """One that `teaches` and has no ears does without the student's audio."""
        self.files = files
        folder = files.folder(weights=False)
        with self._explained():
            self.family = open_family(folder, processor)
            known = self.family.processor_keys()
            for key in processor.keys() - known:
                section = files.key.removesuffix(".path")
                raise InputError(f"{section}.processor: unknown key {key!r}. {suggest(key, known)}")
            if self.family.packs and self.family.marker:
                self.family.pixels(BLANK)  # A wrong setting shows only when the processor runs.
            self._add_ears(folder, ears)
            stored = PolicyAddition.stored_settings(folder)
            self.design = design or (Design.model_validate(stored) if stored else None)
            self.family.additions += [PolicyAddition(self.design, self.family)] if self.design else []
            self.renderer = Renderer(self.family, skips_audio=teaches and not self.family.ears)
        if self.family.chat.is_improvised:
            warn(f"{files.key}: {files.path} has no chat template, so rows take MIMIC-IT's format: User:… GPT:…")
        self._model_class = Model if self.family.packs else PaddedModel

    def __str__(self) -> str:
        """Which path it takes."""
        name = type(self.family).__name__
        path = "packed" if self.family.packs else "in padded batches of similar length, without the feature cache"
        return f"It runs through the {name} adapter, {path}"

    @property
    def channels(self) -> int:
        """Of audio."""
        return self.family.ears.channels if self.family.ears else 0

    @property
    def all_files(self) -> list[ModelFiles]:
        return [self.files, *(addition.borrowed for addition in self.family.additions if addition.borrowed)]

    def load(self, precision: Precision, cache: FeatureCache, pack_tokens: int | None = None) -> Model:
        """For scoring and generating."""
        dtype, placement = getattr(torch, precision), Placement(pick_device())
        network = self._network(dtype, dtype).to(placement.device)
        return self._model_class(self.renderer, network, dtype, cache, placement, pack_tokens=pack_tokens)

    def load_trainable(
        self,
        precision: Precision,
        cache: FeatureCache,
        recipe: Recipe,
        choose: Callable[[Network, torch.dtype], Placement] = lambda *_: Placement(pick_device()),
    ) -> Model:
        """`choose` is shown the network before any of it is in memory or on a device."""
        dtype = getattr(torch, precision)
        # In the files' own type, the weights are only mapped, and master weights start from all their bits.
        network = self._network(self._stored_type(), torch.float32)
        adapters = self.prepare(network, recipe)
        placement = choose(network, dtype)
        placement.place(network.train(), self.family, dtype)
        pack_tokens = recipe.train.micro_batch_tokens
        return self._model_class(self.renderer, network, dtype, cache, placement, adapters, pack_tokens)

    def prepare(self, network: Network, recipe: Recipe) -> Any:
        """Choose what trains and what is recomputed. Returns peft's wrapper, if there are adapters."""
        train = recipe.train
        adapters = make_trainable(network, self.family, recipe.model, train.seed)
        if isinstance(recipe.objective, Contrastive):
            freeze_head(network)
        if train.activation_checkpointing:
            with self._explained():
                network.activation_checkpointing_enable(every_n_layers=int(train.activation_checkpointing))
        return adapters

    def outline(self) -> Network:
        """The network's structure, without weights."""
        with self._explained():
            network = self.family.outline()
            for addition in self.family.additions:
                addition.attach(network, addition.build_empty())
            return network.requires_grad_(False)

    def require_matching_weights(self) -> int:
        """Compare the files' headers with the model. Returns the number of tensors."""
        with self._explained():
            headers = parallel(self.files.shapes, self.family.weight_files(self.files.weight_files()))
            shapes = {name: shape for header in headers for name, shape in header.items()}
            self.family.require_shapes(shapes)
        return len(shapes)

    def _add_ears(self, folder: Path, new: NewEars | None) -> None:
        family, stored = self.family, Attached.stored_settings(folder)
        if new and (stored or family.ears):
            raise InputError(f"model.audio: {self.files.path} hears already. Remove model.audio.")
        width = family.text_config.hidden_size
        if ears := Attached.new(new, width) if new else stored and Attached(Layout.model_validate(stored), width):
            family.ears = ears
            family.additions.append(ears)

    def _stored_type(self) -> torch.dtype:
        """The narrowest that holds every weight exactly."""
        types, folder = set(), self.files.folder(weights=True)
        for file in self.family.weight_files([file.name for file in folder.glob("*.safetensors")]):
            with self._explained(), safe_open(folder / file, "pt") as weights:
                names = weights.keys()
                types |= {_STORED_TYPES.get(weights.get_slice(name).get_dtype()) for name in names}
        floats = [kind for kind in types if kind]
        return floats[0] if len(floats) == 1 else torch.float32

    def _network(self, dtype: torch.dtype, of_additions: torch.dtype) -> Network:
        gc.collect()  # An earlier model may hang on reference cycles, and this one needs its memory.
        folder = self.files.folder(weights=True)
        log(f"Loading {self.files.path}. {self}.")
        with self._explained():
            network = self.family.load(folder, dtype)
            for addition in self.family.additions:
                addition.attach(network, addition.load(folder, network).to(of_additions).eval())
            return network.requires_grad_(False)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except WeightsError as error:
            raise InputError(
                f"{self.files.key}: in {self.files.path}, {error}. Fetch or save the model again."
            ) from error
        except (OSError, ValueError, TypeError, KeyError, ImportError, StrictDataclassError, SafetensorError) as error:
            raise InputError(
                f"{self.files.key}: cannot load {self.files.path}: {gist(error)} "
                "Check the processor's settings, and that the model was saved whole with its processor."
            ) from error
