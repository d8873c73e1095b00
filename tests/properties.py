"""Settings for property tests: seeded and quick, unless GRADTX_EXAMPLES multiplies them."""

import os

from hypothesis import HealthCheck, Phase, settings


def quick(examples, **more):
    return settings(
        max_examples=examples * int(os.environ.get("GRADTX_EXAMPLES", 1)),
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],  # Shrinking takes minutes under Triton's interpreter.
        database=None,
        suppress_health_check=list(HealthCheck),
        **more,
    )
