"""A recipe as Kubernetes YAML, from the recipe alone."""

import sys

from stillhouse.cluster import Api
from stillhouse.cluster.driver import driver_objects
from stillhouse.cluster.manifests import job_objects, to_yaml
from stillhouse.cluster.portable import needed_jobs, portable
from stillhouse.errors import InputError
from stillhouse.recipe import Recipe
from stillhouse.recipe.cluster import Job

_IN_ORDER = "# Each job needs the one before it. Apply one at a time with --job, or use --driver.\n"


def manifests(recipe: Recipe, job: Job | None, api: Api, driver: bool) -> None:
    recipe, jobs = portable(recipe), needed_jobs(recipe)
    if job and (driver or job not in jobs):
        raise InputError("Give --job or --driver, not both." if driver else f"This recipe has no {job} job.")
    chosen = [job] if job else jobs
    objects = [each for job in chosen for each in job_objects(recipe, job, api)]  # A driver's too must be sound.
    note = _IN_ORDER if len(chosen) > 1 and not driver else ""
    sys.stdout.write(note + to_yaml(driver_objects(recipe, api) if driver else objects))
