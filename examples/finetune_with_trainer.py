"""Fine-tunes a language model with Transformers' Trainer. Nothing in it is Zerocast's.

zerocast run --ranks 2 --replace-deepspeed -- python examples/finetune_with_trainer.py book.txt
"""

import argparse
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

CONFIG = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True},
}
SEQUENCE = 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--deepspeed", default=CONFIG, help="a config file")
parser.add_argument("--lora", action="store_true", help="trains only an adapter")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--out", default="finetuned", help="a folder for the checkpoints and the final model")
parser.add_argument("--resume", action="store_true", help="goes on from the last checkpoint in --out")
flags = parser.parse_args()

# These come first, so that the model is loaded straight into shards.
arguments = TrainingArguments(
    flags.out,
    deepspeed=flags.deepspeed,
    max_steps=flags.steps,
    per_device_train_batch_size=1,
    logging_steps=1,
    disable_tqdm=True,
)
tokenizer = AutoTokenizer.from_pretrained(flags.model)
model = AutoModelForCausalLM.from_pretrained(flags.model, dtype="float32")
if flags.lora:
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))

tokens = tokenizer(flags.text.read_text(), verbose=False)["input_ids"]
pieces = [tokens[start : start + SEQUENCE] for start in range(0, len(tokens) - SEQUENCE + 1, SEQUENCE)]
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": piece, "labels": piece} for piece in pieces])
trainer.train(resume_from_checkpoint=flags.resume)
trainer.save_model()
