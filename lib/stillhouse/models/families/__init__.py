"""One adapter for each family. Each is imported only when a model needs it."""

import pkgutil
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from stillhouse.models.family import Family

FAMILIES = {
    "idefics3": "idefics3.Idefics3",
    "smolvlm": "idefics3.Idefics3",
    "qwen2_vl": "qwen_vl.QwenVL",
    "qwen2_5_vl": "qwen_vl.QwenVL",
    "qwen3_vl": "qwen_vl.QwenVL",
    "qwen2_5_omni": "qwen_omni.QwenOmni",
    "qwen2_5_omni_thinker": "qwen_omni.QwenOmni",
    "gemma3": "gemma3.Gemma3",
    "gemma4": "gemma4.Gemma4",
    "llava": "llava.Llava",
    "llava_next": "llava.LlavaNext",
    "idefics": "idefics.Idefics",
}
_GENERIC = "generic.Generic"


def open_family(folder: Path, settings: dict[str, Any]) -> Family:
    if (folder / "llm_config.json").exists():
        return _named("bagel.Bagel")(folder, None, settings)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise ValueError("its weights are quantised. Name the model that they were made from.")
    family = _named(FAMILIES.get(config.model_type, _GENERIC))
    return (family if family.fits(config) else _named(_GENERIC))(folder, config, settings)


def _named(name: str) -> type[Family]:
    return pkgutil.resolve_name(f"{__name__}.{name}")
