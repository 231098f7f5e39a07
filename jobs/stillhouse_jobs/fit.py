"""The collect job for robots: each data set's normaliser, and the tokenisers of actions."""

from stillhouse.runs.run import Run
from stillhouse.telemetry import log


def fit_robots(run: Run) -> None:
    data, robots = run.usable(run.train_data), run.robots
    if run.team.decide(robots.place.exists):
        log(f"Nothing to collect: the normalisers and tokenisers are in {robots.place}.")
    else:
        run.team.decide(robots.collect)
        fleet = robots.design().fleet
        assert fleet.fast
        assert fleet.quantiser
        log(
            f"Fitted normalisers for {', '.join(fleet.robots)}, {len(fleet.fast.words):,} FAST tokens, and a quantiser "
            f"that is off by {fleet.quantiser.error:.3f} in RMS on the chunks that it was fitted to. "
            f"They are in {robots.place}."
        )
    if run.team.leads:
        run.folder.note_progress("collect", len(data), len(data), traces=robots.place.parent.below(run.store))
