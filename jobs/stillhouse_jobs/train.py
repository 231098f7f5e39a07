"""The train job: from the newest checkpoint, or the starting model, to an exported model."""

from functools import partial

from stillhouse.engine import loop
from stillhouse.engine.checkpoints import Checkpoints
from stillhouse.engine.objective import Objective
from stillhouse.models.export import export
from stillhouse.models.hardware import out_of_memory_advice
from stillhouse.objectives.distill.objective import DistillObjective
from stillhouse.objectives.sft import SftObjective
from stillhouse.runs.run import Run
from stillhouse.telemetry import log


def train(run: Run) -> None:
    recipe, folder = run.recipe, run.folder
    data = run.usable(run.train_data)
    run.require_unchanged()
    if folder.is_trained:
        log(f"Nothing to train: the model is in {folder.model}.")
        return
    if run.distill:
        data = run.usable(run.archive.covered(data))
    run.write_record()

    with out_of_memory_advice("Lower train.micro_batch_tokens, set train.activation_checkpointing, or use LoRA."):
        model = run.student.load_trainable(run.precision, run.cache, recipe.model, recipe.train)
        objective: Objective = DistillObjective(model, run.distill, run.archive) if run.distill else SftObjective(model)
        parameters = sum(weight.numel() for weight in model.trainable.values())
        kind = "with LoRA" if model.adapters else "without LoRA"
        log(f"Training {parameters:,} parameters {kind} on {len(data):,} rows, in {run.precision} on {model.device}.")
        checkpoints = Checkpoints(folder.checkpoints, recipe.train.keep_checkpoints)
        loop.train(
            recipe,
            model,
            objective,
            data,
            checkpoints,
            folder.metrics,
            partial(folder.note_progress, "train"),
        )

    export(model, run.student.files, folder.model, folder.adapter)
    log(f"The model is in {folder.model}.")
