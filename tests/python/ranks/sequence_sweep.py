"""A tiny model of each of Transformers' causal, masked and sequence-to-sequence language models, or of those named.

Each takes a step on whole batches, on slices and in tiles. Rank 0 prints a line of JSON with the outcomes: "matches",
"matches, joined" if attention got the joined sequence, "refused: ..." for an error of ours, "wrong: ..." or
"fails: ...". Types that no tiny model runs for are left out.
"""

import copy
import json
import sys
import traceback
import warnings

import imports
import torch
import transformers
import zerocast
from tiny_architectures import SPECIAL, VOCABULARY, tiny_model
from transformers.models.auto import modeling_auto
from twins import vector
from zerocast.mesh import Mesh
from zerocast.parallel import sequence, wrapped_models
from zerocast.parallel.sequence_decoder import Decoder

LENGTH = 13
TOKENS = torch.randint(2, VOCABULARY - 1, (2, LENGTH), generator=torch.Generator().manual_seed(0))
MASK = torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 3]])
BATCH = {"input_ids": TOKENS, "labels": TOKENS.masked_fill(~MASK, -100), "attention_mask": MASK.long()}
BATCH["position_ids"] = torch.arange(LENGTH).expand(2, -1)
for name in ("t5", "longt5", "switch_transformers"):
    SPECIAL[name] = {"decoder_start_token_id": 0, "d_ff": 16, "d_kv": 8}


def gradient_of(model, loss):
    loss.backward()
    return vector(torch.zeros_like(its) if its.grad is None else its.grad for its in model.parameters())


def on_whole_batches(model, mesh):
    sequence.split_model(model, mesh)
    return mesh.sequence.all_reduce_(gradient_of(model, model(**BATCH).loss)) / mesh.sequence.size  # as the engine


def on_slices(model, mesh):
    axis = mesh.sequence
    sequence.UlyssesSPAttentionHF.register_with_transformers(model, None, axis.size)
    mine = next(sequence.UlyssesSPDataLoaderAdapter([BATCH], axis.index, axis.process_group(), axis.size, "cpu"))
    weight = (mine["shift_labels"] != -100).sum() / (BATCH["labels"][:, 1:] != -100).sum()
    return axis.all_reduce_(gradient_of(model, model(**mine, labels=mine["shift_labels"]).loss * weight))


def in_tiles(model, mesh):
    return gradient_of(model, zerocast.tile(model, 8)(**BATCH).loss)


def rounding(model, expected):
    """How far the plain gradient moves when each weight changes in its last bit."""
    twin = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter.copy_(parameter.nextafter(torch.randn_like(parameter)))
    return float((gradient_of(twin, twin(**BATCH).loss) - expected).norm() / expected.norm())


def outcome(way, model, mesh, expected):
    try:
        error = float((way(ours := copy.deepcopy(model), mesh) - expected).norm() / expected.norm())
    except Exception as failure:
        place = traceback.extract_tb(failure.__traceback__)[-1]
        is_ours = "zerocast/parallel" in place.filename and place.line.startswith("raise ")
        return f"refused: {failure}" if is_ours else f"fails: {failure!r} at {place.filename[-40:]}:{place.lineno}"
    if not (error <= 1e-4 or error <= 4 * rounding(model, expected)):
        return f"wrong: {error:.1e}"
    is_joined = any(decoder.joins_attention for its in ours.modules() if (decoder := Decoder.of(its)))
    return "matches, joined" if is_joined else "matches"


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    zerocast.init_distributed()
    mesh = Mesh.with_degrees(zerocast.world.current(), sequence=zerocast.get_world_size())
    imports.freeze()
    known = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    known |= modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    for name in sys.argv[1:] or known:
        try:
            model = tiny_model(transformers.CONFIG_MAPPING[name])
            expected, again = (gradient_of(its, its(**BATCH).loss) for its in map(copy.deepcopy, [model] * 2))
            assert expected.equal(again), "it draws random numbers"
        except Exception:
            continue
        ways = [on_whole_batches, *[on_slices] * wrapped_models.predicts_next_token(model), in_tiles]
        outcomes = {way.__name__: outcome(way, model, mesh, expected) for way in ways}
        if zerocast.get_rank() == 0:
            print(json.dumps({"type": name} | outcomes), flush=True)


if __name__ == "__main__":
    main()
