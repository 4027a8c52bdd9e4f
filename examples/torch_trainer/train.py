"""Fine-tunes a small pretrained language model on Python's own manual, with Trainer and LoRA."""

import argparse
from pydoc_data.topics import topics

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
parser.add_argument("--steps", type=int, default=60)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.eos_token
paragraphs = [" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n")]
examples = [
    tokenizer(each, truncation=True, max_length=48) for each in dict.fromkeys(paragraphs) if len(each) > 100
]

adapters = LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05, fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), adapters)
arguments = TrainingArguments(
    "out",
    max_steps=args.steps,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=4,
    learning_rate=2e-3,
    warmup_steps=5,
    logging_steps=10,
    eval_strategy="steps",
    eval_steps=20,
    save_strategy="no",
)
trainer = Trainer(
    model,
    arguments,
    train_dataset=examples[16:],
    eval_dataset=examples[:16],
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    processing_class=tokenizer,
)
trainer.train()
print(trainer.evaluate())
trainer.save_model("adapter")
