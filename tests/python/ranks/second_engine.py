"""A model that goes from one engine to another, and back. See twins.py for the arguments."""

import gc
import weakref

import models
import pytest
import torch
import zerocast
from twins import Twins, adamw, assert_near, checks_in, common_folder, config_for, run, sgd, vector
from zerocast.utils import safe_get_full_fp32_param


def evaluate(twins, stage):
    engine = zerocast.initialize(model=twins.model, config=config_for(stage))[0]
    with torch.no_grad():
        assert_near(engine(batch := models.batch_for(0, 0)), twins.plain(batch))
    return engine


def check_an_engine_goes_on_after_another_has_evaluated_in_mid_window(stage):
    twins = Twins(stage, optimizer=adamw, accumulation=2).train(3)
    for other_stage in (0, 3):
        other = evaluate(twins, other_stage)
        assert (twins.engine.global_steps, twins.engine.gradient_accumulation_steps()) == (twins.batches // 2, 2)
        with pytest.raises(RuntimeError, match="another engine had the model"):
            twins.engine.backward(twins.model(models.batch_for(0, 0)))
        with pytest.raises(RuntimeError, match=r"engine\.memory: .*another engine has its model"):
            twins.engine.memory()
        twins.engine(models.batch_for(0, 0))
        twins.train(2)
        assert_near(other(batch := models.batch_for(0, 0)), twins.plain(batch))
        other.destroy()
    twins.finish()


def check_a_second_engine_trains_on_from_the_firsts_weights(stage):
    twins = Twins(3 - stage).train(2)
    first = twins.engine
    twins.optimizer, twins.plain_optimizer = sgd(twins.model.parameters()), sgd(twins.plain.parameters())
    twins.engine = zerocast.initialize(model=twins.model, optimizer=twins.optimizer, config=config_for(stage))[0]
    twins.stage = stage
    twins.train(2).check()
    weights = first._consolidated_16bit_state_dict()
    for name, value in twins.plain.state_dict().items() if zerocast.get_rank() == 0 else ():
        assert_near(weights[name], value)
    with common_folder() as folder:
        twins.engine.save_checkpoint(folder)
    first = weakref.ref(first)
    gc.collect()
    assert first() is None
    twins.finish()


def check_one_optimizer_keeps_its_state_in_a_second_engine(stage):
    twins = Twins(stage, optimizer=adamw).train(2)
    twins.engine = zerocast.initialize(model=twins.model, optimizer=twins.optimizer, config=twins.config)[0]
    twins.finish()


def check_master_weights_outlast_the_other_engine(stage):
    twins = Twins(stage, bf16={"enabled": True}).train(1)
    masters = vector(map(safe_get_full_fp32_param, twins.model.parameters()))
    assert not torch.equal(masters, masters.bfloat16().float())
    zerocast.initialize(model=twins.model, config=config_for(3))
    twins.engine(models.batch_for(0, 0))
    assert torch.equal(masters, vector(map(safe_get_full_fp32_param, twins.model.parameters())))
    twins.engine.destroy()


CHECKS = checks_in(globals())
if __name__ == "__main__":
    run(CHECKS)
