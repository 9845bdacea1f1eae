"""One script on Zerocast and on the real DeepSpeed."""

import pytest
from test_package import JOB, TWO, losses

STAGES, STEPS = range(4), 40


@pytest.fixture(scope="module")
def curves():
    """For each library, from one job, since starting takes longer than training."""
    return [losses(*TWO, JOB, library, ",".join(map(str, STAGES))) for library in ("zerocast", "deepspeed")]


@pytest.mark.parametrize("stage", STAGES)
def test_one_script_gives_deepspeeds_losses(curves, stage):
    ours, theirs = (curve[stage * STEPS : (stage + 1) * STEPS] for curve in curves)
    assert len(theirs) == STEPS
    assert ours == pytest.approx(theirs, rel=1e-4)
