"""Where in a chain the gradient is measured, beyond what its stages ask for themselves."""

from collections.abc import Sequence

from gradtx.core.stage import Role, Stage


def recheck_place(stages: Sequence[Stage]) -> int | None:
    """The place to check a window's sum, which can overflow, if only its calls were checked."""
    roles = [stage.role for stage in stages]
    if (
        Role.WINDOW not in roles
        or Role.CHECK not in roles
        or Role.CHECK in roles[roles.index(Role.WINDOW) :]
    ):
        return None
    later = range(roles.index(Role.WINDOW), len(roles))
    return next(
        (i for i in later if not stages[i].linear and roles[i] is not Role.REDUCE), len(roles)
    )


def report_places(stages: Sequence[Stage], has_data_ranks: bool) -> set[int]:
    """The places that report norms: the first stage that measures, and again after each sum.

    A masked stage counts as the first only if a later one measures the whole gradient.
    """
    places, first = set(), None
    for place, stage in enumerate(stages):
        if stage.role is Role.WINDOW or (stage.role is Role.REDUCE and has_data_ranks):
            first = None
        elif stage.measures:
            first = place if first is None else first
            places |= set() if stage.masks else {first}
    return places
