"""A trained model as files that plain transformers and peft load."""

import tempfile
from collections.abc import Collection
from pathlib import Path

from stillhouse.models.files import CONFIGURATIONS, ModelFiles
from stillhouse.models.model import Model
from stillhouse.store import StorePath
from stillhouse.store.publishing import publish


def export(model: Model, base: ModelFiles, merged: StorePath, adapter: StorePath, more: dict[str, bytes]) -> None:
    """Write the adapters, if any, and then the merged model, each with `more` files. This uses up `model`."""

    def finish(folder: str, place: StorePath, last: Collection[str]) -> None:
        for name, content in more.items():
            Path(folder, name).write_bytes(content)
        publish(Path(folder), place, last)

    network = model.network
    if model.adapters:
        config = model.adapters.peft_config["default"]
        config.base_model_name_or_path, config.revision = base.path, base.revision
        with tempfile.TemporaryDirectory() as folder:
            model.adapters.save_pretrained(folder, save_embedding_layers=False)
            Path(folder, "README.md").unlink(missing_ok=True)  # An empty form.
            finish(folder, adapter, last=["adapter_config.json"])
        network = model.adapters.merge_and_unload()
    for weight in network.parameters():
        weight.data = weight.data.to(model.dtype)
    with tempfile.TemporaryDirectory() as folder:
        family = model.renderer.family
        added = [(addition, addition.detach(network)) for addition in family.additions]
        family.save(network, model.dtype, base.folder(weights=True), Path(folder))
        for addition, module in added:
            addition.save(module, Path(folder))
        finish(folder, merged, last=CONFIGURATIONS)
