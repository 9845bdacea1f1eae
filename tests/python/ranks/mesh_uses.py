"""What scripts do with a model that is split over two tensor ranks, on four ranks in all, against one plain process."""

import copy
import functools
import pickle
import subprocess
import sys

import pytest
import torch
import zerocast
from mesh_models import HIDDEN, WIDTH, Model, OwnGated, batch_for, by_specs, layers, loss_of, make_mpu
from safetensors.torch import load_file
from torch import distributed, nn, optim
from twins import assert_near, checks_in, common_folder, config_for, run, sgd, vector
from zerocast import GatherReplacedLayerParams, utils
from zerocast.command import PROGRAM
from zerocast.zero import GatheredParameters, Init
from zerocast.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

CLIP, UP = 0.3, "layers.1.up.weight"


class MeshTwins:
    def __init__(self, stage, model=None, optimizer=sgd, config=None, plain=None, **arguments):
        self.model, self.plain, self.steps = model or Model(), plain or Model(), 0
        self.start, self.plain_optimizer = vector(self.plain.parameters()), optimizer(self.plain.parameters())
        self.config = config_for(stage, gradient_clipping=CLIP, **by_specs(2) if config is None else config)
        self.config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
        self.optimizer = optimizer(self.model.parameters())
        self.engine = zerocast.initialize(model=self.model, optimizer=self.optimizer, config=self.config, **arguments)[
            0
        ]

    def backward(self):
        self.steps += 1
        data = self.engine.mesh.data
        self.engine.backward(self.engine(batch_for(self.steps, data.index).to(self.engine.device)))
        self.plain(torch.cat([batch_for(self.steps, replica) for replica in range(data.size)])).backward()

    def step(self):
        self.engine.step()
        norm = nn.utils.clip_grad_norm_(self.plain.parameters(), CLIP)
        assert self.engine.get_global_grad_norm() == pytest.approx(float(norm), rel=1e-4)
        self.plain_optimizer.step()
        self.plain_optimizer.zero_grad()

    def train(self, steps=2):
        for _ in range(steps):
            self.backward()
            self.step()
        return self

    def check(self, weights):
        expected = self.plain.state_dict()
        assert {name: its.shape for name, its in weights.items()} == {name: its.shape for name, its in expected.items()}
        assert_near(vector(weights[name].cpu() for name in expected), vector(expected.values()), self.start)

    def finish(self):
        whole = self.train().engine._consolidated_16bit_state_dict()
        assert (whole is None) == (zerocast.get_rank() > 0)
        if whole:
            self.check(whole)
        self.engine.destroy()


def own_part(whole):
    """Of the packed `up`."""
    return whole.view(2, 2, HIDDEN // 2, WIDTH)[:, zerocast.get_rank() % 2].reshape(HIDDEN, WIDTH)


def own_half(tokens):
    return tokens.chunk(2, 1)[zerocast.get_rank() % 2]


def check_all_start_from_rank_0(stage):
    MeshTwins(stage, Model(seed=zerocast.get_rank())).finish()
    with Init(), torch.device("cpu"):  # whose random numbers the plain model has
        model = Model(seed=zerocast.get_rank())
    MeshTwins(stage, model).finish()


def check_every_export_is_global(stage):
    twins = MeshTwins(stage).train()
    engine = twins.engine
    assert twins.model.get_parameter(UP).shape == (HIDDEN, WIDTH)
    twins.check(twins.model.state_dict())
    twins.check({name: its.clone() for bucket in engine.iter_weights(1000) for name, its in bucket})
    to_one = {name: its.clone() for bucket in engine.iter_weights(to_rank=3) for name, its in bucket}
    assert bool(to_one) == (zerocast.get_rank() == 3)
    if to_one:
        twins.check(to_one)
    with GatherReplacedLayerParams(twins.model.parameters(), twins.model):
        twins.check({name: its.data for name, its in twins.model.named_parameters()})
    assert not zerocast.edits.has_edits(engine._state), "reading must not cost the next step anything"
    with common_folder() as folder:
        assert engine.save_16bit_model(folder, "model.safetensors")
        twins.check(load_file(folder / "model.safetensors"))
        engine.save_checkpoint(folder)
        twins.check(get_fp32_state_dict_from_zero_checkpoint(folder))
    twins.finish()
    twins.check(twins.model.state_dict())
    with pytest.raises(TypeError, match="cannot be pickled; save its state_dict"):
        pickle.dumps(twins.model.get_parameter(UP))


def check_one_rank_reads_alone(stage):
    twins = MeshTwins(stage).train()
    views = {}
    for rank in (0, 3):
        if zerocast.get_rank() == rank:
            twins.check(twins.model.state_dict())
            with torch.no_grad():
                views = {name: its.view(-1).detach() for name, its in twins.model.named_parameters()}
            assert_near(twins.model.get_parameter(UP).detach().cpu(), own_part(twins.plain.get_parameter(UP)))
        zerocast.barrier()
        twins.train(3)
        if views:
            assert_near(views[UP].cpu(), own_part(twins.plain.get_parameter(UP)).flatten())
    twins.finish()


def check_edits_last(stage):
    twins = MeshTwins(stage).train(1)
    other = Model(seed=5).state_dict()
    for model in (twins.model, twins.plain):
        model.load_state_dict(other)
    twins.train(1)
    with torch.no_grad():
        for model in (twins.model, twins.plain):
            model.get_parameter(UP).mul_(0.5)
            model.state_dict()["layers.2.down.weight"][:, 3:9] = 0.1
            with GatherReplacedLayerParams(model.get_parameter("layers.2.up.weight")):
                model.get_parameter("layers.2.up.weight")[5:20] += 0.25
    twins.train(1)
    with GatheredParameters(twins.model.parameters(), modifier_rank=2), torch.no_grad():
        if zerocast.get_rank() >= 2:
            twins.model.get_parameter(UP).add_(0.125)
    twins.plain.get_parameter(UP).data.add_(0.125)
    twins.finish()


def check_edits_that_differ_are_named(stage):
    twins, rank = MeshTwins(stage), zerocast.get_rank()
    weight = twins.model.get_parameter(UP)
    with pytest.raises(RuntimeError, match=f"{UP} is split, and only some ranks"):  # noqa: SIM117
        with GatheredParameters(weight, modifier_rank=0):
            if rank == 0:
                weight.data.zero_()
    weight.data.fill_(rank == 3)
    with pytest.raises(RuntimeError, match=f"ranks 1 and 3 have edited {UP} differently"):
        twins.engine._consolidated_16bit_state_dict()
    weight.data.copy_(own_part(twins.plain.get_parameter(UP).data))
    twins.finish()


def check_gradients_and_state_are_slices(stage):
    twins = MeshTwins(stage).train(1)
    twins.backward()
    mine, plain = twins.model.get_parameter(UP), twins.plain.get_parameter(UP)
    assert_near(utils.safe_get_full_grad(mine).cpu(), own_part(plain.grad))
    momentum = twins.plain_optimizer.state[plain]["momentum_buffer"]
    if zerocast.get_rank() == 1:
        assert_near(twins.optimizer.state[mine]["momentum_buffer"].cpu(), own_part(momentum))
    utils.safe_set_full_grad(mine, own_part(plain.grad.mul_(2)))
    utils.safe_set_full_optimizer_state(mine, own_part(momentum.neg_()), "momentum_buffer")
    local = utils.safe_get_local_fp32_param(mine)
    assert local.numel() == HIDDEN * WIDTH // 2
    utils.safe_set_local_fp32_param(mine, local * 2)
    plain.data.mul_(2)
    twins.step()
    twins.finish()


def check_pytorchs_own_clipping_counts_all_slices(stage):
    twins = MeshTwins(stage)
    for order in (2, "inf"):
        twins.backward()
        found, expected = (
            nn.utils.clip_grad_norm_(its.parameters(), 0.02, order) for its in (twins.model, twins.plain)
        )
        assert found.item() == pytest.approx(expected.item(), rel=1e-4)
        assert expected > 0.02
        twins.step()
    twins.finish()


def check_a_new_plan_and_a_second_engine_keep_the_slices(stage):
    model, plain = Model(), Model()
    for its in (model, plain):
        its.layers[2].requires_grad_(False)
    twins = MeshTwins(stage, model, functools.partial(optim.Adagrad, lr=0.1, eps=1e-3), plain=plain).train()
    for its in (model, plain):
        its.layers[2].requires_grad_(True)
    twins.train()
    tokens = batch_for(0, 0)
    for module in (copy.deepcopy(model), model):
        reference = zerocast.initialize(model=module, config=config_for(3 * (stage % 2), **by_specs(2)))[0]
        with torch.no_grad():
            assert_near(reference(tokens.to(reference.device)).cpu(), plain(tokens))
        twins.check(module.state_dict())
    with pytest.raises(ValueError, match="split over 2 tensor ranks, and this engine has 1"):
        zerocast.initialize(model=model, config=config_for(3))
    twins.finish()


def check_master_weights_follow_a_new_plan(stage):
    model, config = Model(), {"bf16": {"enabled": True}, "zerocast": {"recompute": {"ratio": 1}}} | by_specs(2)
    model.layers[2].requires_grad_(False)
    twins = MeshTwins(stage, model, config=config, example=batch_for(0, 0))
    twins.backward()
    twins.engine.step()
    master = utils.safe_get_full_fp32_param(weight := model.get_parameter(UP))
    assert not torch.equal(master, master.bfloat16().float())
    twins.engine.offload_states()
    twins.engine.reload_states()
    model.layers[2].requires_grad_(True)
    twins.backward()
    assert torch.equal(utils.safe_get_full_fp32_param(weight), master)
    twins.engine.destroy()


def check_a_model_of_transformers_generates_and_is_published(stage):
    from on_mesh import tiny, with_lora
    from transformers import AutoModelForCausalLM

    experts = {"expert_parallel": {"enabled": True, "autoep_size": 4}}
    for name, more in (("qwen3", {}), ("mixtral", experts)):
        model, plain = with_lora(tiny(name)), with_lora(tiny(name)).merge_and_unload()
        config = config_for(stage, tensor_parallel={"autotp_size": 2}, **more)
        engine = zerocast.initialize(model=model, optimizer=sgd, config=config)[0]
        prompt, options = batch_for(0, engine.mesh.data.index), {"max_new_tokens": 3, "do_sample": False}
        assert torch.equal(model.generate(prompt.to(engine.device), **options).cpu(), plain.generate(prompt, **options))
        merged = {key: its.cpu().clone() for bucket in engine.iter_weights(merge_lora=True) for key, its in bucket}
        assert_near(vector(merged[key] for key, _ in plain.named_parameters()), vector(plain.parameters()))
        engine.destroy()
        engine = zerocast.initialize(model=(model := tiny(name)), optimizer=sgd, config=config)[0]
        with common_folder() as folder:
            if zerocast.get_rank() == 0:
                model.save_pretrained(folder / "alone")
            zerocast.barrier()
            engine.save_checkpoint(folder)
            if zerocast.get_rank() == 0:
                subprocess.run(
                    [PROGRAM, "checkpoint", "export", folder, folder / "exported"], check=True, capture_output=True
                )
                for way in ("alone", "exported"):
                    loaded = AutoModelForCausalLM.from_pretrained(folder / way)
                    assert torch.equal(vector(loaded.parameters()), vector(tiny(name).parameters())), way
        engine.destroy()


def penalty_on(parameters):
    """A norm, since the slices' squares would have the right gradients."""
    return sum(its.norm() for its in parameters) / 8


def check_a_penalty_on_slices_is_named(stage):
    twins = MeshTwins(stage)
    tokens = batch_for(0, twins.engine.mesh.data.index).to(twins.engine.device)
    for backward in (twins.engine.backward, torch.Tensor.backward):
        with pytest.raises(RuntimeError, match=f"uses {UP} apart from its layer.* 2 tensor ranks.*global_tensor"):
            backward(twins.engine(tokens) + penalty_on([twins.model.get_parameter(UP)]))
    twins.engine.backward(penalty_on(map(zerocast.global_tensor, twins.model.parameters())) + twins.engine(tokens))
    (penalty_on(twins.plain.parameters()) + twins.plain(torch.cat([batch_for(0, 0), batch_for(0, 1)]))).backward()
    twins.step()
    twins.finish()


def check_a_penalty_on_a_model_of_transformers(stage):
    from on_mesh import tiny

    experts, tensors = {"expert_parallel": {"enabled": True, "autoep_size": 4}}, {"tensor_parallel": {"autotp_size": 2}}
    for mesh in (experts, tensors, experts | tensors, experts | {"sequence_parallel_size": 2}):
        twins = MeshTwins(stage, tiny("qwen3_moe"), config=mesh, plain=tiny("qwen3_moe"))
        engine, data = twins.engine, twins.engine.mesh.data
        mine = batch_for(0, data.index).to(engine.device)
        for name in ("experts.down_proj", "q_norm.weight")[: engine.mesh.tensor.size]:
            chosen = [its for path, its in twins.model.named_parameters() if path.endswith(name)]
            with pytest.raises(RuntimeError, match=f"{name} apart from its layer"):
                engine.backward(engine(mine, labels=mine).loss + penalty_on(chosen))
        # Each replica weighs its penalty differently, and the weights' mean is 1.
        penalty = penalty_on(map(zerocast.global_tensor, twins.model.parameters())) * (2 * data.index + 1) / data.size
        engine.backward(engine(mine, labels=mine).loss + penalty)
        batch = torch.cat([batch_for(0, replica) for replica in range(data.size)])
        (twins.plain(batch, labels=batch).loss + penalty_on(twins.plain.parameters())).backward()
        twins.step()
        twins.check(twins.model.state_dict())
        zerocast.barrier()
        engine.destroy()


def check_a_model_that_splits_itself(stage):
    mpu = make_mpu(2)
    twins = MeshTwins(stage, Model(lambda: OwnGated(mpu)), config={"train_batch_size": 4}, mpu=mpu).train()
    assert twins.engine.get_batch_info() == (4, 2, 1)
    assert twins.model.state_dict()[UP].shape == (HIDDEN, WIDTH)
    with common_folder() as folder:
        twins.engine.save_checkpoint(folder)
        unsplit = Model(seed=1)
        engine = zerocast.initialize(model=unsplit, optimizer=sgd, config=config_for(stage))[0]
        engine.load_checkpoint(folder)
        twins.check(unsplit.state_dict())
    engine.destroy()
    twins.finish()
    with Init(mpu=mpu), torch.device("cpu"):
        model = Model(lambda: OwnGated(mpu))
    MeshTwins(stage, model, config={}, mpu=mpu).finish()


def check_a_slice_is_never_overwritten():
    mpu = make_mpu(2)
    start = functools.partial(zerocast.initialize, optimizer=sgd, config=config_for(3), mpu=mpu)
    with Init(mpu=mpu):
        sharded = Model(lambda: OwnGated(mpu, marks=False))
    for model in (Model(lambda: OwnGated(mpu, marks=False)), sharded):
        before = model.layers[1].down.weight.detach().clone()
        with pytest.raises(ValueError, match=r"1.down.weight differs between ranks 0 and 1.* tensor_model_parallel"):
            start(model=model)
        assert torch.equal(model.layers[1].down.weight, before)
    with Init():
        model = Model(lambda: OwnGated(mpu))
    with pytest.raises(ValueError, match=r"call zero.Init\(mpu=mpu\)"):
        start(model=model)
    mpu.get_model_parallel_rank = lambda: 1 - zerocast.get_rank() % 2
    with pytest.raises(ValueError, match="the engine's group is of the ranks"):
        start(model=Model(lambda: OwnGated(mpu)))


def check_other_ways_to_ask_for_a_mesh():
    rank, specs = zerocast.get_rank(), by_specs(2)
    del specs["tensor_parallel"]["autotp_size"]
    twins = MeshTwins(2, zerocast.tp_model_init(Model(), 2, torch.float32), config=specs)
    engine, groups = twins.engine, utils.groups
    assert (engine.dp_world_size, engine.mp_world_size, engine.autotp_size()) == (2, 2, 2)
    assert (groups.get_data_parallel_rank(), groups.get_tensor_model_parallel_rank()) == divmod(rank, 2)
    assert distributed.get_process_group_ranks(groups.get_model_parallel_group()) == [rank & 2, rank | 1]
    assert distributed.get_process_group_ranks(engine.data_parallel_group) == [rank & 1, rank | 2]
    first, second, third, fourth = zerocast.all_gather([int(its) for its in engine.deepspeed_io(range(8))])
    assert (first, third, sorted(first + third)) == (second, fourth, list(range(8)))
    zerocast.checkpointing.model_parallel_cuda_manual_seed(1)
    with zerocast.checkpointing.get_cuda_rng_tracker().fork():
        first, second, third, fourth = zerocast.all_gather(torch.rand((), device=engine.device).item())
    assert first == third != second == fourth
    zerocast.checkpointing.get_cuda_rng_tracker().reset()
    twins.finish()
    with pytest.raises(ValueError, match=r"tp_model_init asks for 4 tensor ranks, but the config's .* for 2"):
        MeshTwins(2, zerocast.tp_model_init(Model(), 4))
    with pytest.raises(ValueError, match=r"tp_model_init was given torch.bfloat16"):
        MeshTwins(2, zerocast.tp_model_init(Model(), 2, torch.bfloat16))
    with pytest.raises(ValueError, match=r"4 ranks leave 2 for the data; pass \(2, 2\)"):
        MeshTwins(2, config={}, mesh_param=(4, 2))


def check_sequence_ranks_of_the_scripts_own_add_up(stage):
    class Halves(Model):
        def forward(self, tokens):
            return super().forward(own_half(tokens)) / 2

    MeshTwins(stage, Halves(), config={}, mesh_param=(2, 2)).finish()
    MeshTwins(
        stage, Halves(), config={"train_batch_size": 4, "data_parallel_size": 2, "sequence_parallel_size": 2}
    ).finish()
    with pytest.raises(ValueError, match="nothing splits the sequences of this Model"):
        MeshTwins(stage, config={"sequence_parallel_size": 2})


def check_different_batches_are_named():
    for warm in (0, 3):
        twins, rank = MeshTwins(3).train(warm), zerocast.get_rank()
        tokens = batch_for(9, 0).to(twins.engine.device)
        with pytest.raises(RuntimeError, match=f"ranks {rank & 2} and {rank | 1} are of one tensor group.*different"):
            twins.engine.backward(twins.engine(tokens.flip(0) if rank % 2 else tokens))
            twins.engine.step()
        twins.check(twins.model.state_dict())
        twins.engine.destroy()


def pipeline_matches(stage, layers, degrees, loss_fn=loss_of, part=lambda tokens: tokens):
    plain = nn.Sequential(*layers())
    start, optimizer = vector(plain.parameters()), sgd(plain.parameters())
    module = zerocast.PipelineModule(layers(), 2, loss_fn=loss_fn, partition_method="uniform")
    config = config_for(stage, gradient_accumulation_steps=2, gradient_clipping=CLIP, **degrees)
    engine = zerocast.initialize(model=module, optimizer=sgd, config=config)[0]
    data = engine.mesh.data
    for step in range(3):
        batches = [batch_for(step, number) for number in range(2 * data.size)]
        found = engine.train_batch((part(its), part(its)) for its in batches[data.index :: data.size])
        (loss := loss_of(plain(torch.cat(batches)), torch.cat(batches))).backward()
        assert found.item() == pytest.approx(loss.item(), rel=1e-4)
        nn.utils.clip_grad_norm_(plain.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
    with common_folder() as folder:
        engine.save_checkpoint(folder)
        found = [get_fp32_state_dict_from_zero_checkpoint(folder), engine._consolidated_16bit_state_dict()]
    for weights in filter(None, found):
        assert_near(vector(weights[name] for name in plain.state_dict()), vector(plain.parameters()), start)
    engine.destroy()


def check_a_pipeline_of_split_layers(stage):
    pipeline_matches(stage, layers, by_specs(2))


def check_a_pipeline_whose_layers_keep_small_tensors_whole():
    pipeline_matches(3, layers, {"zero": {"param_persistence_threshold": 4 * WIDTH}})


def check_a_pipeline_of_split_sequences(stage):
    degrees = {"sequence_parallel_size": 2, "data_parallel_size": 1}
    pipeline_matches(stage, layers, degrees, lambda *pair: loss_of(*pair) / 2, own_half)


CHECKS = checks_in(globals())


def read_alone_while_the_group_computes():
    """This ends the job."""
    twins = MeshTwins(2).train(3)
    if zerocast.get_rank() == 0:
        twins.model.state_dict()[UP].sum()
    twins.train()


if __name__ == "__main__":
    zerocast.init_distributed()
    if sys.argv[1:] == ["fail"]:
        read_alone_while_the_group_computes()
    run(CHECKS)
