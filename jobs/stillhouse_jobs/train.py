"""The train job: from the newest checkpoint, or the starting model, to an exported model."""

from functools import partial

from stillhouse.engine.checkpoints import Checkpoints
from stillhouse.engine.loop import Training
from stillhouse.engine.objective import Objective
from stillhouse.engine.parallelism import choose_spread
from stillhouse.evaluation.validation import Validation
from stillhouse.models.embedding import Exported
from stillhouse.models.export import export
from stillhouse.models.hardware import out_of_memory_advice
from stillhouse.models.model import Model
from stillhouse.objectives.action import ActionObjective
from stillhouse.objectives.contrastive.objective import ContrastiveObjective
from stillhouse.objectives.distill.objective import DistillObjective
from stillhouse.objectives.on_policy.objective import OnPolicyObjective
from stillhouse.objectives.sft import SftObjective
from stillhouse.runs.run import Run
from stillhouse.telemetry import counted, log, warn

_LESS_MEMORY = (
    "Lower train.micro_batch_tokens, set train.activation_checkpointing, or use LoRA. If the weights themselves "
    "do not fit, set train.parallelism to sharded on more devices, or train.optimizer to host_adamw."
)


def train(run: Run) -> None:
    recipe, folder, team = run.recipe, run.folder, run.team
    data = run.usable(run.train_data)
    run.history.require_unchanged()
    if run.is_trained:
        log(f"Nothing to train: the model is in {folder.model}.")
        return
    run.require_something_to_learn()
    if run.distill:
        data = run.usable(run.archive.covered(data))
    elif run.contrastive and recipe.collects:
        run.negatives.require_all(data)
    held_out = run.usable(run.eval_data) if recipe.train.validation_steps else None
    student, record = run.student, run.history.write_record()

    with out_of_memory_advice(_LESS_MEMORY):
        choose = partial(choose_spread, team, recipe.train)
        model = student.load_trainable(run.precision, run.cache, recipe, choose)
        objective = objective_for(run, model)
        parameters = sum(weight.numel() for weight in model.trainable.values())
        kind = "with LoRA" if model.adapters else "without LoRA"
        rows = counted(len(data), "row")
        log(f"Training {parameters:,} parameters {kind} on {rows}, in {run.precision} on {model.placement}.")

        training = Training(recipe, team, model, objective, data)
        training.run(
            Checkpoints(folder.checkpoints, recipe.train.keep_checkpoints, team, partial(run.history.bind, record)),
            partial(folder.note_training, training.steps),
            Validation(model, held_out, recipe, team, folder.validation, run.embedding if run.contrastive else None)
            if held_out
            else None,
        )
        del training, objective  # The export needs the optimiser's memory.
        model.placement.bring_to_leader(model.network)

    more = _beside_the_model(run)
    team.decide(lambda: export(model, student.files, folder.model, folder.adapter, more))
    log(f"The model is in {folder.model}.")


def _beside_the_model(run: Run) -> dict[str, bytes]:
    if not run.contrastive:
        return {}
    instructions = sorted({source.prompt for source in run.recipe.data.train if source.prompt})
    facts = {"temperature": run.contrastive.temperature, "instructions": instructions}
    return Exported.model_validate(run.embedding.model_dump() | facts).files()


def objective_for(run: Run, model: Model) -> Objective:
    if run.distill:
        return DistillObjective(model, run.distill, run.archive)
    if run.contrastive:
        return ContrastiveObjective(
            model, run.contrastive, run.embedding, run.negatives if run.contrastive.mine else None
        )
    if run.action:
        return ActionObjective(model, run.recipe.train.seed)
    if not run.taught:
        return SftObjective(model)
    if run.taught.other_model:
        return OnPolicyObjective(model, run.recipe, run.teacher.load(run.precision, run.cache, model.pack_tokens))
    if not any(block.hinted for block in run.train_data.blocks):
        warn("No row has teacher_images or teacher_text, so the teacher knows nothing that the student does not.")
    return OnPolicyObjective(model, run.recipe, None)
