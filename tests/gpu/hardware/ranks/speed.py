"""speed.py ENGINE TRACE: times Llama-3.2-1B, with random weights, on one rank in bf16."""

import os
import resource
import statistics
import sys
import time

import this_gpu  # isort: skip

import torch
from transformers import LlamaConfig, LlamaForCausalLM

LAYERS, WIDTH, HEADS, VOCABULARY, TOKENS = (16, 2048, 32, 128256, 4096) if this_gpu.IS_REAL else (2, 32, 4, 64, 16)
WARM_UP, TIMED = (3, 10) if this_gpu.IS_REAL else (3, 2)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0, fused=True)


def update_of(model):
    optimizer = adamw(model)

    def update():
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return update


# Each engine returns its forward, backward and update. All that update keep fp32 weights and state, and clip.
def plain(model):
    return torch.autocast("cuda", torch.bfloat16)(model.__call__), torch.Tensor.backward, update_of(model)


def no_update(model):
    """The floor, from which the others' overhead is counted."""
    return model.bfloat16(), torch.Tensor.backward, model.zero_grad


def fsdp2(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if not this_gpu.IS_REAL:  # FSDP2 frees weights in this way, which the simulated GPU lacks
        torch.UntypedStorage.resize_ = lambda storage, size: storage
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cuda", (1,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model, torch.Tensor.backward, update_of(model)


def with_zerocast(model, stage):
    import zerocast

    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0, "bf16": {"enabled": True}}
    config["zero_optimization"] = {"stage": stage}
    engine, *_ = zerocast.initialize(model=model, optimizer=adamw(model), config=config)
    this_gpu.insist_on_gpu(engine)
    return engine, engine.backward, engine.step


ENGINES = {"plain": plain, "no-update": no_update, "fsdp2": fsdp2}
ENGINES |= {"stage-2": lambda model: with_zerocast(model, 2), "stage-3": lambda model: with_zerocast(model, 3)}


def new_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": LAYERS}
    sizes |= {"num_attention_heads": HEADS, "num_key_value_heads": HEADS // 4, "vocab_size": VOCABULARY}
    with this_gpu.DEVICE:
        model = LlamaForCausalLM(LlamaConfig(**sizes, max_position_embeddings=TOKENS, tie_word_embeddings=True))
    # All engines then start from the same values, whether they keep them in fp32 or cast them first.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(parameter.bfloat16())
    return model


def timed(function):
    """Its result, and the seconds from an idle GPU to an idle GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = function()
    torch.cuda.synchronize()
    return result, time.perf_counter() - start


def memory():
    """PyTorch's own counts miss what NCCL and the context take, so the first is the driver's."""
    free, total = torch.cuda.mem_get_info()
    return {
        "device_mib": (total - free) >> 20,
        "pytorch_peak_mib": torch.cuda.max_memory_allocated() >> 20,
        "pytorch_reserved_mib": torch.cuda.memory_reserved() >> 20,
        "host_peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
    }


def main(engine, trace):
    model = new_model()
    this_gpu.tell(parameters=sum(parameter.numel() for parameter in model.parameters()), tokens=TOKENS)
    tokens = torch.randint(VOCABULARY, (1, TOKENS), generator=torch.Generator().manual_seed(0)).to(this_gpu.DEVICE)
    (forward, backward, update), start_s = timed(lambda: ENGINES[engine](model))
    calls = {"forward": [], "backward": [], "update": []}

    def call(name, function):
        start = time.perf_counter()
        result = function()
        calls[name].append(time.perf_counter() - start)
        return result

    def step():
        loss = call("forward", lambda: forward(input_ids=tokens, labels=tokens, use_cache=False).loss)
        call("backward", lambda: backward(loss))
        call("update", update)
        return loss.detach()

    losses, seconds = zip(*(timed(step) for _ in range(WARM_UP)), strict=True)
    this_gpu.tell(start_s=round(start_s, 2), first_step_s=round(seconds[0], 2), losses=[*map(float, losses)])
    # Nothing waits between these steps, so an update may overlap the next forward.
    _, seconds = timed(lambda: [step() for _ in range(TIMED)])
    this_gpu.tell(step_ms=round(1000 * seconds / TIMED, 1))
    # Each of these starts on an idle GPU, so that the host does not wait for the last step's work.
    for _ in range(TIMED):
        timed(step)
    host = {f"host_{name}_ms": round(1000 * statistics.median(its[-TIMED:]), 1) for name, its in calls.items()}
    this_gpu.tell(host_ms=round(sum(host.values()), 1), **host, **memory())
    if engine != "no-update":
        with torch.profiler.profile() as profile:
            timed(lambda: [step() for _ in range(2)])
        profile.export_chrome_trace(trace)
    if not engine.startswith("stage"):
        os._exit(0)  # PyTorch may abort if Python ends just after a backward, and only Zerocast's exit is under test


if __name__ == "__main__":
    main(*sys.argv[1:])
