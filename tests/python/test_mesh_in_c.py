"""The C example of tensor parallelism, and what the commands make of a mesh."""

import pytest
from support import BUILD, COMMAND, run, sets


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_split_mlp_learns_as_the_whole_one_does(replicas):
    whole, split = (
        run(COMMAND, "run", f"--ranks={replicas * degree}", BUILD / "example-tensor-parallel", degree).stdout.split()
        for degree in (1, 2)
    )
    losses = [float(loss) for loss in split[3::4]]
    assert losses == pytest.approx([float(loss) for loss in whole[3::4]], abs=2e-4)
    assert len(losses) == 6
    assert losses[-1] < 0.01


@pytest.mark.parametrize("key", ["tensor_parallel.autotp_size", "sequence_parallel_size"])
def test_the_trainer_refuses_an_axis_that_it_would_not_use(tmp_path, key):
    (text := tmp_path / "text").write_text("words " * 1000)
    assert f"{key} is 2" in run(COMMAND, "train", "--data", text, "--ranks=2", *sets(f"{key}=2"), status=2).stderr
