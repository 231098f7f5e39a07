"""A query or a target to one vector of length 1."""

from collections.abc import Iterable

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor
from torch.nn.functional import normalize

from stillhouse.data.pool import VectorsByKey
from stillhouse.data.sample import Text, Turn
from stillhouse.errors import InputError, StillhouseError
from stillhouse.models.files import ModelFiles
from stillhouse.models.model import Model
from stillhouse.models.pack import Pack
from stillhouse.models.rendering import Renderer
from stillhouse.models.sequence import Sequence
from stillhouse.recipe.objectives import Contrastive, Pooling
from stillhouse.store import LocalPath, read_document
from stillhouse.store.documents import encode_document

_SETTINGS_FILE = "embedding.json"


class Embedding(BaseModel, frozen=True):
    """How a model makes its vectors."""

    pooling: Pooling = "last"
    query_prompt: str = ""
    target_prompt: str = ""

    def changed_by(self, settings: Contrastive) -> "Embedding":
        return self.model_copy(update=settings.model_dump(include=set(Embedding.model_fields), exclude_none=True))


class Exported(Embedding, frozen=True):
    """What an export keeps."""

    temperature: float
    instructions: list[str]
    """The `prompt` of each training source that had one."""

    def embedding(self) -> Embedding:
        return Embedding.model_validate(self.model_dump())

    def files(self) -> dict[str, bytes]:
        return {_SETTINGS_FILE: encode_document(self.model_dump())}


def exported_settings(files: ModelFiles) -> Exported | None:
    """None unless the model was trained to embed."""
    if (document := read_document(LocalPath(files.folder(weights=False) / _SETTINGS_FILE))) is None:
        return None
    try:
        return Exported.model_validate(document)
    except ValidationError as error:
        raise InputError(f"{files.key}: the {_SETTINGS_FILE} in {files.path} is damaged.") from error


def own_embedding(files: ModelFiles, default: Embedding) -> Embedding:
    return exported.embedding() if (exported := exported_settings(files)) else default


def render_item(renderer: Renderer, settings: Embedding, item: Turn, max_length: int | None = None) -> Sequence:
    """As a user's turn and the opening of the reply, scored where it is pooled. The prompt starts its text."""
    parts = list(item.parts)
    if prompt := settings.query_prompt if item.role == "query" else settings.target_prompt:
        parts.insert(next((n for n, part in enumerate(parts) if isinstance(part, Text)), len(parts)), Text(prompt))
    return renderer.render_prompt(Turn("user", tuple(parts)), settings.pooling == "mean", max_length)


def pooled(model: Model, pack: Pack) -> Tensor:
    """A vector for each of the pack's sequences, in float32."""
    hidden, sizes = model.hidden(pack).float(), [len(sequence.scored) for sequence in pack.sequences]
    if len(hidden) > len(sizes):
        hidden = torch.stack([states.mean(0) for states in hidden.split(sizes)])
    return normalize(hidden)


@torch.no_grad()
def embed(model: Model, settings: Embedding, items: Iterable[Turn]) -> VectorsByKey:
    """Each distinct item once."""
    distinct = {item.key: item for item in items}
    sequences = [render_item(model.renderer, settings, item) for item in distinct.values()]
    on_device = [pooled(model, pack) for pack in model.packs(sequences)]
    vectors = torch.cat(on_device).cpu().numpy() if on_device else np.zeros(0, np.float32)
    if not np.isfinite(vectors).all():
        raise StillhouseError("The model gives vectors that are not finite. Check the weights, or use float32.")
    return dict(zip(distinct, vectors, strict=True))
