import subprocess

import pytest

from tests.runtime.frameworks.torch.scripts import Script, grow, kill, suspend
from tests.support.tools import python_environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


TRANSFORMERS = """
    import transformers as hf

    def example():
        length = random.randint(4, 11)
        ids = [random.randrange(1, 50) for _ in range(length)]
        return {{"input_ids": ids + [0] * (12 - length), "attention_mask": [1] * length + [0] * (12 - length),
                "labels": {labels}}}

    random.seed(0)
    data = [example() for _ in range(70)]
    model = {model}
    arguments = dict(per_device_train_batch_size=4, num_train_epochs=2, learning_rate=0.05, optim="sgd",
                     logging_steps=3, eval_strategy="steps", eval_steps=4, save_steps=4, report_to=[])
    trainer = hf.Trainer(model, hf.TrainingArguments("out", **arguments | {arguments}), train_dataset=data,
                         eval_dataset=data[:8])
    trainer.train()
    logs = [(e["step"], round(e.get("loss", e.get("eval_loss", 0)), 3)) for e in trainer.state.log_history]
    done(model, logs=logs, saved=sorted(os.listdir("out")))
"""
GPT = """hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, n_positions=12,
                               resid_pdrop=DROP, embd_pdrop=DROP, attn_pdrop=DROP))"""
BERT = """hf.BertForSequenceClassification(hf.BertConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1,
        num_attention_heads=2, intermediate_size=32, hidden_dropout_prob=DROP,
        attention_probs_dropout_prob=DROP))"""
TOKENS = "ids + [-100] * (12 - length)"


def transformers(model=GPT, labels=TOKENS, **arguments):
    return TRANSFORMERS.format(model=model, labels=labels, arguments=arguments)


LIGHTNING = """
    import lightning as L
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

    class Classifier(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net()
        def forward(self, rows):
            return self.net(rows)
        def training_step(self, batch, index):
            loss = F.cross_entropy(self(batch[0]), batch[1])
            self.log("train_loss", loss, on_step=False, on_epoch=True)
            return loss
        def validation_step(self, batch, index):
            self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]

    class Pair(Classifier):
        def __init__(self):
            super().__init__()
            self.critic, self.automatic_optimization = net(1), False
        def training_step(self, batch, index):
            losses = lambda: F.cross_entropy(self(batch[0]), batch[1]), lambda: self.critic(batch[0]).std()
            for optimizer, loss in zip(self.optimizers(), losses):
                with optimizer.toggle_model():
                    optimizer.zero_grad()
                    self.manual_backward(loss())
                    optimizer.step()
        def configure_optimizers(self):
            return [torch.optim.Adam(each.parameters()) for each in (self.net, self.critic)]

    model, data = {model}(), TensorDataset(x, y)
    callbacks = [EarlyStopping("val_loss", patience=9), best := ModelCheckpoint(monitor="val_loss")]
    trainer = L.Trainer(max_epochs=3, callbacks=callbacks, logger=L.pytorch.loggers.CSVLogger("."), {more})
    trainer.fit(model, DataLoader(data, 16, shuffle=True), DataLoader(data, 46))
    done(model, metrics={{k: float(v) for k, v in trainer.callback_metrics.items()}},
         best=os.path.basename(best.best_model_path), log=open("lightning_logs/version_0/metrics.csv").read())
"""


def test_a_language_model_gets_the_plain_weights_with_its_rows_cut_and_resumes_within_an_epoch(tmp_path):
    script = Script(tmp_path, transformers(gradient_accumulation_steps=2, max_grad_norm=0.5))
    job = script.keeps_its_bits({2: grow, 4: kill, 5: suspend, 9: suspend, 12: suspend})
    assert job.sizes == [2, 1]
    assert (job.report["worker_limit"], job.report["step"]) == (4, 18)
    assert {"loss", "eval_loss"} <= job.report["metrics"].keys()
    script.is_like_plain(job)


def test_lora_with_bfloat16_dropout_and_activation_checkpointing_keeps_its_bits(tmp_path):
    model = f"peft.get_peft_model({GPT}, peft.LoraConfig(r=2, task_type='CAUSAL_LM', fan_in_fan_out=True))"
    source = "    import peft" + transformers(
        model,
        gradient_accumulation_steps=4,
        bf16=True,
        use_cpu=True,
        gradient_checkpointing=True,
        optim="adamw_torch",
    )
    job = Script(tmp_path, source, drop=0.1).keeps_its_bits({2: grow, 4: suspend})
    assert (job.sizes[0], job.report["worker_limit"]) == (2, 4)


def test_a_classifier_is_spread_below_its_head_and_a_finished_call_is_passed_over(tmp_path):
    source = transformers(BERT, "length % 2", max_steps=6).replace(
        "trainer.train()", "trainer.train(); trainer.train()"
    )
    script = Script(tmp_path, source)
    job = script.keeps_its_bits({2: grow, 9: suspend})
    assert job.sizes[0] == 2
    assert "resuming at step 9" in job.log
    script.is_like_plain(job)


def test_llama_in_a_loop_by_hand_stays_spread_though_only_some_parts_have_padding(tmp_path):
    source = """
        import transformers as hf

        sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
        model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=32, **sizes))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(6):
            ids, mask = torch.randint(32, (8, 8)), torch.ones(8, 8, dtype=int)
            mask[:step, 6:] = 0
            optimizer.zero_grad()
            logits = model(input_ids=ids, attention_mask=mask).logits
            F.cross_entropy(logits[:, :5].flatten(0, 1), ids[:, 1:6].flatten()).backward()
            optimizer.step()
        # Only a call that was spread as a whole has no cache.
        done(model, cache=type(model(input_ids=ids, attention_mask=mask).past_key_values).__name__)
    """
    script = Script(tmp_path, source)
    job = script.run({2: grow})
    assert (job.sizes, job.result["cache"]) == ([2], "Absent")
    script.is_like_plain(job)


def test_lightning_gets_the_plain_weights_and_resumes_within_an_epoch(tmp_path):
    script = Script(
        tmp_path,
        LIGHTNING.format(model="Classifier", more="accumulate_grad_batches=2, gradient_clip_val=0.5"),
    )
    job = script.keeps_its_bits({2: grow, 4: kill, 6: suspend, 9: suspend})
    assert job.sizes == [2, 1]
    assert {"loss", "train_loss", "val_loss"} <= job.report["metrics"].keys()
    script.is_like_plain(job)


def test_lightning_with_two_optimizers_and_dropout_keeps_its_bits(tmp_path):
    job = Script(
        tmp_path, LIGHTNING.format(model="Pair", more="val_check_interval=4"), drop=0.2
    ).keeps_its_bits({2: grow, 10: suspend})
    assert job.sizes[0] == 2


@pytest.mark.parametrize(
    "source",
    [transformers(gradient_accumulation_steps=2), LIGHTNING.format(model="Classifier", more="")],
    ids=["transformers", "lightning"],
)
def test_the_oldest_versions_work_in_a_python_without_elastrain(tmp_path, source):
    oldest = python_environment("oldest-torch")
    assert subprocess.run([oldest, "-I", "-c", "import elastrain_runtime"], capture_output=True).returncode
    job = Script(tmp_path, source, drop=0.1, python=oldest).keeps_its_bits({2: grow, 4: kill, 11: suspend})
    assert job.sizes == [2, 1]
