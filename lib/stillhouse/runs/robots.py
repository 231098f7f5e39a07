"""What a run knows of its robots: checks of their rows, and where their fleet is stored."""

from dataclasses import dataclass
from functools import cached_property

from pydantic import ValidationError

from stillhouse.data.dataset import Dataset
from stillhouse.data.robots.fitting import fit_fleet, robot_rows
from stillhouse.data.robots.fleet import Fleet
from stillhouse.data.robots.lerobot import LeRobot, robot_name
from stillhouse.digests import digest
from stillhouse.errors import InputError, suggest
from stillhouse.models.policy.expert import Design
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

    def require_usable(self, rows: Dataset) -> None:
        """Before any job spends on them."""
        if not (known := set(robot_rows(self.data))):
            raise InputError(
                "objective.kind action needs a LeRobot data set, a folder with meta/info.json, in data.train."
            )
        if self.inherited:
            known |= self.inherited.fleet.robots.keys()
            for key in _OF_THE_WEIGHTS:
                if (theirs := getattr(self.inherited.settings, key)) != getattr(self.settings, key):
                    raise InputError(f"objective.{key}: the starting policy has {theirs}. Set it to that.")
        paths: dict[str, str] = {}
        for file in (segment.file for segment in rows.segments if isinstance(segment.file.table, LeRobot)):
            name, is_given = robot_name(file.source), file.source.robot and file.source.robot.name
            if name not in known:
                raise InputError(
                    f"{file.key}: no training data gives {name!r} a normaliser. "
                    f"Set {file.key}.robot.name to the data set that it belongs to. {suggest(name, known)}"
                )
            if not is_given and paths.setdefault(name, file.source.path) != file.source.path:
                raise InputError(f"Two data sets are named {name!r}. Set {file.key}.robot.name.")
