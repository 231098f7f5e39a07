"""From a model's files to its renderer, and on to a loaded `Model`."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from huggingface_hub.utils import disable_progress_bars
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.utils import logging

from stillhouse.errors import InputError, gist, suggest
from stillhouse.models.attention import IMPLEMENTATION
from stillhouse.models.cache import FeatureCache
from stillhouse.models.family import Family, Network
from stillhouse.models.features import BLANK
from stillhouse.models.files import ModelFiles
from stillhouse.models.hardware import pick_device
from stillhouse.models.idefics3 import Idefics3
from stillhouse.models.model import Model
from stillhouse.models.placement import Placement
from stillhouse.models.rendering import Renderer
from stillhouse.models.tuning import make_trainable
from stillhouse.recipe.schema import Precision, Student, Train

FAMILIES: dict[str, type[Family]] = {"idefics3": Idefics3}
_STORED_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def quieten_libraries() -> None:
    """Leave the terminal to our own messages."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    disable_progress_bars()


class Pretrained:
    """A model whose processor is open and whose weights are not loaded yet."""

    def __init__(self, files: ModelFiles, processor: dict[str, Any]) -> None:
        self.files = files
        folder = files.folder(weights=False)
        with self._explained():
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            if config.model_type not in FAMILIES:
                raise InputError(
                    f"{files.key}: {files.path} is of type {config.model_type!r}. "
                    f"The supported types are: {', '.join(FAMILIES)}."
                )
            self.family = FAMILIES[config.model_type](folder, config, processor)
            known = self.family.processor_keys()
            for key in processor.keys() - known:
                section = files.key.removesuffix(".path")
                raise InputError(f"{section}.processor: unknown key {key!r}. {suggest(key, known)}")
            self.family.pixels(BLANK)  # A wrong setting shows only when the processor runs.
        if not self.family.processor.chat_template:
            raise InputError(f"{files.key}: {files.path} has no chat template. Add its chat_template.jinja.")
        self.renderer = Renderer(self.family)

    def load(self, precision: Precision, cache: FeatureCache, pack_tokens: int | None = None) -> Model:
        """For scoring and generating."""
        dtype, placement = getattr(torch, precision), Placement(pick_device())
        network = self._network(dtype).to(placement.device)
        return Model(self.renderer, network, dtype, cache, placement, pack_tokens=pack_tokens)

    def load_trainable(
        self,
        precision: Precision,
        cache: FeatureCache,
        student: Student,
        train: Train,
        choose: Callable[[Network, torch.dtype], Placement] = lambda *_: Placement(pick_device()),
    ) -> Model:
        """`choose` is shown the network before any of it is in memory or on a device."""
        dtype = getattr(torch, precision)
        # In the files' own type, the weights are only mapped, and master weights start from all their bits.
        network = self._network(self._stored_type())
        adapters = make_trainable(network, self.family, student, train.seed)
        if train.activation_checkpointing:
            network.activation_checkpointing_enable(every_n_layers=int(train.activation_checkpointing))
        placement = choose(network, dtype)
        placement.place(network.train(), self.family, dtype)
        return Model(self.renderer, network, dtype, cache, placement, adapters, train.micro_batch_tokens)

    def outline(self) -> Network:
        """The network's structure, without weights."""
        with torch.device("meta"):
            return AutoModelForImageTextToText.from_config(self.family.config).requires_grad_(False)

    def _stored_type(self) -> torch.dtype:
        """The narrowest that holds every weight exactly."""
        types = set()
        for file in self.files.folder(weights=True).glob("*.safetensors"):
            with self._explained(), safe_open(file, "pt") as weights:
                names = weights.keys()
                types |= {_STORED_TYPES.get(weights.get_slice(name).get_dtype()) for name in names}
        floats = [kind for kind in types if kind]
        return floats[0] if len(floats) == 1 else torch.float32

    def _network(self, dtype: torch.dtype) -> Network:
        gc.collect()  # An earlier model may hang on reference cycles, and this one needs its memory.
        folder = self.files.folder(weights=True)
        with self._explained():
            network, report = AutoModelForImageTextToText.from_pretrained(
                folder,
                dtype=dtype,
                attn_implementation=IMPLEMENTATION,
                use_safetensors=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        if wrong := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
            raise InputError(
                f"{self.files.key}: {len(wrong)} tensors of {self.files.path} are missing or have the wrong "
                f"shape, such as {wrong[0]}. Fetch or save the model again."
            )
        return network.requires_grad_(False)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, TypeError, StrictDataclassError, SafetensorError) as error:
            raise InputError(
                f"{self.files.key}: cannot load {self.files.path}: {gist(error)} "
                "Check the processor's settings, and that the model was saved whole with its processor."
            ) from error
