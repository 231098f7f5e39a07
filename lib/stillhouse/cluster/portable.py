"""A recipe as a pod can use it: nothing on the submitter's disk, and images by name."""

import shlex
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path, PurePosixPath

from stillhouse.data.files import find_files, fixed_part, name_in
from stillhouse.data.hub import pinned_revision
from stillhouse.data.robots.lerobot import LeRobot
from stillhouse.digests import digest
from stillhouse.errors import InputError
from stillhouse.recipe import Recipe, parse_recipe
from stillhouse.recipe.cluster import JOBS, Job
from stillhouse.recipe.objectives import Taught
from stillhouse.telemetry import warn

_FILES_TO_PIN = 5000
"""A ConfigMap holds a megabyte."""


def needed_jobs(recipe: Recipe) -> list[Job]:
    needed = {"collect": recipe.collects, "train": True, "evaluate": bool(recipe.data.eval)}
    return [job for job in JOBS if needed[job]]


def portable(recipe: Recipe) -> Recipe:
    _refuse_local_paths(recipe)
    settings = recipe.model_dump(mode="json")
    settings["cluster"]["images"] = _images(recipe)
    pinned = parse_recipe(settings, "cluster.images")
    assert isinstance(pinned.cluster.images, dict)
    for job in set(needed_jobs(recipe)) - pinned.cluster.images.keys():
        raise InputError(f"cluster.images names no image for {job}.")
    return pinned


def with_todays_files(recipe: Recipe) -> tuple[Recipe, str]:
    """A file that lands between two jobs must not change the run. Also returns a stamp of the files' content."""
    settings, stamps = recipe.model_dump(mode="json"), []
    for key, number, source in recipe.data.sources:
        pinned = settings["data"][key][number]
        if source.is_on_hub:
            pinned["revision"] = pinned_revision(source)
            stamps.append([(source.path, pinned["revision"])])
        elif source.path.startswith("s3://"):
            files = find_files(source, f"data.{key}.{number}")
            stamps.append([(str(entry.path), entry.version) for file in files for entry in file.entries])
            is_few = len(files) * len(settings["data"][key]) <= _FILES_TO_PIN
            if is_few and not isinstance(files[0].table, LeRobot) and str(files[0].entry.path) != source.path:
                pinned["files"] = [name_in(source, file.entry) for file in files]
    return Recipe.model_validate(settings), digest(stamps)


def _images(recipe: Recipe) -> dict[str, str]:
    given = recipe.cluster.images
    if isinstance(given, dict):
        return {str(job): image for job, image in given.items()}
    if not given:
        warn("cluster.images is not set, so the pods use the local images of `make images`. See `make push`.")
        return {job: f"localhost/stillhouse-{job}:{version('stillhouse')}" for job in JOBS}
    try:
        lines = Path(given).read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"cluster.images: cannot read {given}. `make push` writes it.") from error
    pairs = (line.partition("=") for line in lines if line.strip() and not line.startswith("#"))
    return {job.strip(): image.strip() for job, _, image in pairs}


def _refuse_local_paths(recipe: Recipe) -> None:
    """Paths on a volume that `cluster.pod_patch` mounts are the cluster's own."""
    containers = recipe.cluster.pod_patch.get("spec", {}).get("containers")
    containers = [each for each in containers if isinstance(each, dict)] if isinstance(containers, list) else []
    mounts = [str(mount.get("mountPath")) for each in containers for mount in each.get("volumeMounts") or ()]

    def is_local(path: str | None) -> bool:
        return bool(path and path.startswith("/") and not any(PurePosixPath(path).is_relative_to(m) for m in mounts))

    store = recipe.store.rstrip("/") if recipe.store.startswith("s3://") else "s3://BUCKET/stillhouse"
    steps = [f"set {key} to an s3:// address" for key, path in _outputs(recipe) if is_local(path)]
    targets: dict[str, str] = {}
    for key, path in filter(lambda pair: is_local(pair[1]), _inputs(recipe)):
        fixed = PurePosixPath(path if Path(path).exists() else fixed_part(path))
        # Equal file names in two folders must not overwrite each other.
        target = targets.setdefault(str(fixed), f"{store}/inputs/{digest(str(fixed.parent))[:6]}/{fixed.name}")
        command = shlex.join(["stillhouse", "upload", str(fixed), target])
        steps.append(f"run `{command}`, and set {key} to {target}{path.removeprefix(str(fixed))}")
    if steps:
        raise InputError(
            "Pods cannot read this machine's paths. To fix that:"
            + "".join(f"\n  {step}" for step in steps)
            + "\nIf rows name their pictures by path, upload the folder that holds both instead." * bool(targets)
        )


def _outputs(recipe: Recipe) -> list[tuple[str, str | None]]:
    return [("store", recipe.store), ("cache.path", recipe.cache.path)]


def _inputs(recipe: Recipe) -> Iterator[tuple[str, str]]:
    yield "model.path", recipe.model.path
    if recipe.model.audio:
        yield "model.audio.encoder", recipe.model.audio.encoder
    if isinstance(recipe.objective, Taught) and recipe.objective.other_model:
        yield "objective.teacher.path", recipe.objective.other_model.path
    for key, number, source in recipe.data.sources:
        paths = {"path": source.path, "media_root": source.media_root}
        for field in ("images_path", "train_config_path") if source.mimicit else ():
            paths[f"mimicit.{field}"] = getattr(source.mimicit, field)
        yield from ((f"data.{key}.{number}.{field}", path) for field, path in paths.items() if path)
