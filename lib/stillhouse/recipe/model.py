"""The recipe's `model` section."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Discriminator, Field, PositiveFloat, PositiveInt, Tag, model_validator

from stillhouse.recipe.section import Location, Promoted, Section, Share

OwnGroup = Literal["vision", "audio", "projector", "language"]
AddedGroup = Literal["ears", "expert"]
"""These are new to a model, so they always train, and whole."""
ADDED = get_args(AddedGroup)
Group = Literal[OwnGroup, AddedGroup]
Precision = Literal["bfloat16", "float16", "float32"]


class Lora(Section):
    rank: PositiveInt = 16
    """The width between an adapter's two matrices."""
    alpha: PositiveFloat = 32
    """An adapter's output is scaled by `alpha / rank`."""
    dropout: Share = 0.0
    """On an adapter's input."""
    targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Endings of layer names, such as `[q_proj, v_proj]`. By default, every linear layer but the head."""


class Pretrained(Section):
    path: Location
    """A hub name, a folder or `s3://`. [Models](models.md) lists the families."""
    revision: str | None = None
    """A hub model's branch, tag or commit. By default, `main`."""
    processor: dict[str, Any] = {}
    """Settings for the model's own image processor, which decide [what a picture costs](models.md#families)."""

    @model_validator(mode="after")
    def switches_are_booleans(self) -> Self:
        """The processor would take the text "false" for true."""
        for key, value in self.processor.items():
            if key.startswith("do_") and not isinstance(value, bool):
                raise ValueError(f"processor.{key} must be true or false, without quotes.")
        return self


class NewEars(Section):
    encoder: Location
    """A Whisper model: a hub name, a folder or `s3://`."""
    revision: str | None = None
    """Its branch, tag or commit on the hub."""
    channels: Literal["mono", "stereo"] = "mono"
    """`stereo` adds the differences between the ears. A mono clip then counts as straight ahead."""
    frames_per_token: Annotated[int, Field(ge=1, le=50)] = 5
    """Of the encoder's 50 a second."""


class Student(Pretrained):
    freeze: tuple[OwnGroup, ...] = ("vision", "audio", "projector")
    """Groups that do not train. The fourth group is `language`."""
    audio: NewEars | None = None
    """[Ears](audio.md#attached-ears) for a model that has none."""
    lora: (
        Annotated[
            Annotated[Lora, Tag("on")] | Annotated[Literal[False], Tag("off")],
            Discriminator(lambda value: "off" if value is False else "on"),
        ]
        | None
    ) = None
    """With it, `vision`, `audio` and `language` get adapters, and an unfrozen `projector` trains whole. Without it, or
    with `false`, the unfrozen groups train whole. For `action`, it is on by default."""
    dtype: Literal["auto", Precision] = "auto"
    """Of the arithmetic and the export: `bfloat16`, `float16` (with loss scaling) or `float32`. `auto` is `bfloat16`
    where the hardware has instructions for it, and `float32` elsewhere. Trainable weights are always held in float32.
    Set it if `collect` and `train` run on different hardware."""
    start_from: Promoted | None = None
    """A `promote_to` name, whose model a new run [starts from](retraining.md)."""
