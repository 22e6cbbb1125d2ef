"""A Hugging Face Trainer with a tiny random GPT-2. It knows no launcher."""

import argparse
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--resume_from_checkpoint")
args = parser.parse_args()


def collate(rows):
    time.sleep(0.06)  # so that a fault has time to strike
    return dict.fromkeys(("input_ids", "labels"), torch.stack(rows))


set_seed(1)
config = GPT2Config(
    vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
)
trainer = Trainer(
    GPT2LMHeadModel(config),
    TrainingArguments(
        "out",
        max_steps=80,
        per_device_train_batch_size=4,
        save_steps=20,
        save_total_limit=2,
        logging_steps=5,
        use_cpu=True,
        ddp_backend="gloo",
        remove_unused_columns=False,
    ),
    train_dataset=list(torch.randint(64, (200, 16))),
    data_collator=collate,
)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
