"""What only a rank on a GPU can get wrong. Run it on two ranks; rank 0 prints the name of each check that passes."""

import contextlib
import threading
import time

import models
import pytest
import torch
import torch.distributed as dist
import zerocast
from schedulefree import AdamWScheduleFree
from simulated_gpu import side_stream, work_on_the_default_stream
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from twins import Twins, assert_near, checks_in, common_folder, config_for, run, sgd, vector
from zerocast import world
from zerocast._library import borrow
from zerocast.costs import _time
from zerocast.mesh import Mesh
from zerocast.pipe import PipelineModule
from zerocast.utils import safe_get_full_grad

MEBIBYTE = 1 << 20


def check_training_on_a_side_stream(stage):
    with side_stream():
        twins = Twins(stage, accumulation=2).train(4)
        twins.backward()
        twins.engine.zero_grad()
        twins.drop_plain_window()
        twins.finish()


def check_each_micro_batch_on_another_stream(stage):
    twins = Twins(stage, accumulation=2)
    for _ in range(4):
        with side_stream():
            twins.train(1)
    twins.finish()


def check_gradients_are_read_and_dropped_on_a_side_stream(stage):
    with side_stream():
        twins = Twins(stage)
        twins.backward()
        twins.backward()
        assert_near(
            vector(map(safe_get_full_grad, twins.model.parameters())), vector(p.grad for p in twins.plain.parameters())
        )
        twins.engine.zero_grad()
        twins.drop_plain_window()
        twins.finish()


def check_a_load_follows_the_kernels_that_read_the_weights(stage):
    with side_stream(), common_folder() as folder:
        twins = Twins(stage).train()
        twins.engine.save_checkpoint(folder)
        with torch.no_grad():
            before = twins.model(models.batch_for(0, 0))
            twins.engine.load_checkpoint(folder)
            assert torch.equal(twins.model(models.batch_for(0, 0)), before)
        twins.finish()


def check_states_come_back_on_a_side_stream(stage):
    with side_stream():
        twins = Twins(stage).train()
        twins.engine.offload_states(non_blocking=True)
        twins.engine.reload_states(non_blocking=True)
        twins.finish()


class Branches(models.Tied):
    """Its layers run side by side, on streams that do not wait for each other."""

    def body(self, x, tokens):
        outer, results = torch.cuda.current_stream(), []
        streams = [torch.cuda.Stream() for _ in self.layers]
        for stream in streams:
            stream.wait_stream(outer)
            x.record_stream(stream)
        for stream, layer in zip(streams, self.layers, strict=True):
            with torch.cuda.stream(stream):
                results.append(layer(x))
        for stream, result in zip(streams, results, strict=True):
            outer.wait_stream(stream)
            result.record_stream(outer)
        return sum(results)


def check_layers_on_streams_of_their_own():
    twins = Twins(3, Branches, zero={"prefetch_bucket_size": 0})
    for _ in range(2):
        found, expected = twins.both(lambda model: model(models.batch_for(0, 0)))
        assert_near(found, expected)
    twins.engine.destroy()


def check_a_groups_collectives_on_a_side_stream():
    axis = Mesh.with_degrees(world.current(), tensor=2).tensor
    with side_stream():
        mine = torch.full([2], axis.index + 1.0, device="cuda")
        assert axis.all_reduce_(2 * mine).tolist() == [6, 6]
        assert axis.all_gather(2 * mine).tolist() == [[2, 2], [4, 4]]
        assert axis.all_to_all(2 * mine).tolist() == [2, 4]


def check_the_callers_optimizers_on_a_side_stream():
    with side_stream():
        Twins(1, optimizer=lambda weights: torch.optim.RMSprop(weights, lr=0.01, eps=1e-3)).train(2).finish()
        twins = Twins(3, optimizer=lambda weights: in_train_mode(AdamWScheduleFree(weights, eps=1e-3))).train(2)
        for model, optimizer in ((twins.model, twins.optimizer), (twins.plain, twins.plain_optimizer)):
            model(models.batch_for(0, 0))
            optimizer.eval()
        first = (next(twins.model.parameters()), next(twins.plain.parameters()))
        assert_near(twins.optimizer.state[first[0]]["z"] + 0, twins.plain_optimizer.state[first[1]]["z"])
        twins.check()
        twins.engine.destroy()


def in_train_mode(optimizer):
    optimizer.train()
    return optimizer


def check_a_pipeline_on_a_side_stream():
    def layers():
        torch.manual_seed(0)
        return [nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 8)]

    with side_stream():
        plain, data = nn.Sequential(*layers()), [tuple(torch.randn(2, 1, 8)) for _ in range(3)]
        module = PipelineModule(layers(), num_stages=2, loss_fn=nn.functional.mse_loss)
        config = config_for(1, gradient_accumulation_steps=3, train_micro_batch_size_per_gpu=1)
        engine, optimizer = zerocast.initialize(None, module, sgd, config=config)[0], sgd(plain.parameters())
        for trains in (True, False, True, False):
            loss = sum(nn.functional.mse_loss(plain(x), y) for x, y in data) / len(data)
            assert_near((engine.train_batch if trains else engine.eval_batch)(iter(data)), loss)
            if trains:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        engine.destroy()


@contextlib.contextmanager
def collectives_in_each_layer(model, collective):
    """In forward and in backward, as sequence parallelism or a synchronised batch norm makes them."""
    threads = set()

    def call(*_):
        threads.add(threading.current_thread())
        collective(ones := torch.ones(3, device="cuda"))
        sums.append(ones)

    sums = []
    for layer in model.layers:
        layer.register_forward_hook(lambda _, __, output: output.register_hook(call) and call())
    yield
    assert len(threads) == 2, "backward has no thread of its own"
    assert torch.equal(torch.stack(sums), torch.full((len(sums), 3), float(zerocast.get_world_size())))


def check_the_scripts_blocking_collectives_in_mid_step(stage):
    twins = Twins(stage)
    with collectives_in_each_layer(twins.model, dist.all_reduce):
        twins.train(3)
    twins.check()
    twins.engine.destroy()


def check_the_scripts_asynchronous_collectives_in_mid_step():
    twins, works = Twins(3), []
    with collectives_in_each_layer(twins.model, lambda values: works.append(dist.all_reduce(values, async_op=True))):
        twins.train(3)
        assert all(work.wait() for work in works)
    twins.check()
    twins.engine.destroy()


def check_no_rank_lends_its_shards_before_its_own_collective_has_ended():
    twins, record = Twins(3, zero={"prefetch_bucket_size": 0}), torch.cuda.Stream.record_event
    with pytest.MonkeyPatch.context() as patch, collectives_in_each_layer(twins.model, dist.all_reduce):
        if zerocast.get_rank() == 1:
            patch.setattr(torch.cuda.Stream, "record_event", lambda *args: time.sleep(0.03) or record(*args))
        twins.train(1)
    twins.check()
    twins.engine.destroy()


def check_a_collective_that_is_not_awaited_has_written_its_weights():
    twins = Twins(1).train()
    with torch.no_grad():
        dist.all_reduce(twins.model.table.weight, async_op=True)
        twins.plain.table.weight.mul_(zerocast.get_world_size())
    twins.finish()


def check_a_model_may_go_to_the_host_and_back(stage):
    twins = Twins(stage).train()
    twins.both(nn.Module.cpu)
    torch.testing.assert_close(*twins.both(lambda model: {k: v.clone() for k, v in model.state_dict().items()}))
    assert_near(*twins.both(lambda model: model(models.batch_for(0, 0).cpu())))
    twins.both(nn.Module.cuda)
    twins.finish()


def check_training_a_model_that_has_left_its_gpu_is_refused(stage):
    twins = Twins(stage).train()
    twins.model.cpu()
    with pytest.raises(RuntimeError, match=r"is on cpu, and its engine on cuda:\d; move"):
        twins.engine.backward(twins.engine(models.batch_for(0, 0).cpu()))
    twins.engine.zero_grad()
    twins.model.cuda()
    twins.finish()


def check_gathered_tensors_arrive_on_the_ranks_own_gpu():
    own = torch.device("cuda", torch.cuda.current_device())
    for its in zerocast.all_gather({"gpu": torch.ones(2), "host": torch.ones(2, device="cpu")}):
        assert (its["gpu"].device, its["host"].device) == (own, torch.device("cpu"))


def check_pytorchs_figures_count_the_runtimes_memory():
    model = nn.Linear(512, 512, device="cpu")
    before = torch.cuda.memory_allocated()
    engine = zerocast.initialize(None, model, sgd, config=config_for(3))[0]
    ours = sum(engine.memory()[kind] for kind in ("parameters", "gradients", "optimizer", "buffers"))
    assert MEBIBYTE < ours <= torch.cuda.memory_allocated() - before < ours + MEBIBYTE / 8
    engine.offload_states()
    assert torch.cuda.memory_reserved() - before < ours / 2
    engine.destroy()


def check_pytorchs_cache_leaves_room_for_the_plan():
    model = nn.Linear(512, 512)
    torch.cuda.empty_cache()
    torch.empty(torch.cuda.mem_get_info()[0] - MEBIBYTE, dtype=torch.uint8)
    assert torch.cuda.mem_get_info()[0] <= MEBIBYTE
    engine = zerocast.initialize(None, model, sgd, config=config_for(1))[0]
    assert engine.memory()["optimizer"] > 0 == engine.memory()["on_host"]
    engine.destroy()


def check_the_runtime_gets_no_block_that_a_kernel_still_uses():
    world = zerocast.world.current()
    with torch.cuda.stream(world.accelerator.memory_stream):
        freed = torch.ones(1024).data_ptr()
    _, allocate, deallocate = world.callbacks
    assert allocate(4096) == freed
    borrow(freed, [1024], torch.float32, world.device).zero_()
    torch.cuda.synchronize()
    deallocate(freed)


def check_timing_a_layer_waits_for_its_kernels():
    with side_stream():
        layer = nn.Linear(8, 8)
        _time(layer, torch.ones(2, 8))
        with torch.cuda.stream(torch.cuda.Stream()):  # it waits for nothing
            assert layer.bias.grad.sum() == 16


class OperatorsOnGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen += [operator] * any(getattr(leaf, "is_cuda", False) for leaf in tree_leaves(args))
        return operator(*args, **kwargs or {})


def check_a_step_waits_for_the_loss_and_not_for_backward():
    twins, record, synchronize = Twins(3).train(), torch.cuda.Event.record, torch.cuda.Event.synchronize
    loss, recorded_at, awaited = twins.engine(models.batch_for(0, 0)), {}, []
    loss.register_hook(lambda _: recorded_at.update(backward=work_on_the_default_stream()))

    def note(event, *stream):
        recorded_at[id(event)] = work_on_the_default_stream()
        record(event, *stream)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda.Event, "record", note)
        patch.setattr(torch.cuda.Event, "synchronize", lambda event: awaited.append(event) or synchronize(event))
        twins.engine.backward(loss)
        with OperatorsOnGpu() as operators:
            twins.engine.step()
    assert not operators.seen
    assert [recorded_at[id(event)] <= recorded_at["backward"] for event in awaited] == [True]
    assert twins.engine.figures()["rank_loss"] == loss.item()
    twins.engine.destroy()


def check_whole_tensors_on_a_side_stream():
    with side_stream():
        before = work_on_the_default_stream()
        twins = Twins(3).train(1)
        twins.both(lambda model: model.layers[1].up.weight.mul_(0.5))
        twins.engine._zero3_consolidated_16bit_state_dict()
        twins.finish()
        assert work_on_the_default_stream() == before, "the default stream was used"


def check_training_on_a_side_stream_never_waits_for_the_default_one():
    """It comes last, so that a wrong stream which can change a result is caught by that."""
    with side_stream():
        twins = Twins(1).train()
        before = work_on_the_default_stream()
        twins.backward()
        twins.engine.zero_grad()
        twins.drop_plain_window()
        twins.engine.offload_states()
        twins.engine.reload_states()
        twins.train().check()
        assert work_on_the_default_stream() == before, "the default stream was used"
        twins.engine.destroy()


CHECKS = checks_in(globals())

if __name__ == "__main__":
    zerocast.init_distributed()
    run(CHECKS)
