"""What a run knows of its robots: checks of their rows, and where their fleet is stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from pydantic import ValidationError

from stillhouse.data.dataset import Dataset
from stillhouse.data.files import DataFile
from stillhouse.data.robots.fitting import fit_fleet, robot_rows
from stillhouse.data.robots.fleet import Fleet
from stillhouse.data.robots.lerobot import LeRobot
from stillhouse.data.robots.motion import Motion
from stillhouse.digests import digest
from stillhouse.errors import InputError, suggest
from stillhouse.models.policy.expert import Design, PolicyAddition
from stillhouse.recipe.action import Action
from stillhouse.store import StorePath, read_document
from stillhouse.store.documents import DELETE_IT, DamagedError, encode_document

_OF_THE_WEIGHTS = {"decoder", "horizon", "discrete", "expert_width", "expert_attention"}


@dataclass(frozen=True)
class Robots:
    store: StorePath
    data: Dataset
    settings: Action
    inherited: Design | None
    """If the starting model is a policy."""

    @cached_property
    def place(self) -> StorePath:
        inherited = self.inherited and self.inherited.fleet.model_dump(mode="json")
        shape = self.settings.discrete_horizon, self.settings.discrete.model_dump()
        return (
            self.store
            / f"traces/{digest(self.data.digest, list(robot_rows(self.data).items()), shape, inherited)}/fleet.json"
        )

    def collect(self) -> None:
        self.place.create(encode_document(self.fit().model_dump(mode="json")))

    def fit(self) -> Fleet:
        return fit_fleet(self.data, self.settings, self.inherited.fleet if self.inherited else None)

    def design(self) -> Design:
        if (stored := read_document(self.place)) is None:
            raise InputError(f"{self.place} lacks the robots' normalisers. Run `stillhouse collect` first.")
        try:
            return Design(settings=self.settings, fleet=Fleet.model_validate(stored))
        except ValidationError as error:
            raise DamagedError(f"{self.place} is damaged.{DELETE_IT}") from error

    def require_usable(self, rows: Dataset, trained: StorePath) -> None:
        """Before any job spends on them. A model that is `trained` already knows the names that it was given."""
        if not (known := {motion.robot: motion.body for _, motion in _first_rows(self.data)}):
            raise InputError(
                "objective.kind action needs a LeRobot data set, a folder with meta/info.json, in data.train."
            )
        if self.inherited:
            known |= {name: member.body for name, member in self.inherited.fleet.robots.items()}
            for key in _OF_THE_WEIGHTS:
                if (theirs := getattr(self.inherited.settings, key)) != getattr(self.settings, key):
                    raise InputError(f"objective.{key}: the starting policy has {theirs}. Set it to that.")
        if stored := read_document(trained / f"{PolicyAddition.name}.json"):
            known |= {name: member.body for name, member in Design.model_validate(stored).fleet.robots.items()}
        paths: dict[str, str] = {}
        for file, motion in _first_rows(rows):
            name, is_given = motion.robot, file.source.robot and file.source.robot.name
            if name not in known:
                raise InputError(
                    f"{file.key}: no training data gives {name!r} a normaliser. "
                    f"Set {file.key}.robot.name to the data set that it belongs to. {suggest(name, known)}"
                )
            if motion.body != known[name]:
                raise InputError(
                    f"{file.key} has {motion.body}, and {name!r} is trained with {known[name]}. "
                    f"Give {file.key}.robot the same ones in the same order."
                )
            if not is_given and paths.setdefault(name, file.source.path) != file.source.path:
                raise InputError(f"Two data sets are named {name!r}. Set {file.key}.robot.name.")


def _first_rows(data: Dataset) -> Iterator[tuple[DataFile, Motion]]:
    """Of each source that is a robot's."""
    for source in (source for source in data.by_source() if isinstance(source.segments[0].file.table, LeRobot)):
        motion = next(source.samples()).motion
        assert motion
        yield source.segments[0].file, motion
