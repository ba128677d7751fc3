import os

import accelerate
import bad_steps
import lightning
import pytest
import torch
import torchmetrics
import transformers
from doc_blocks import assert_recorded, recipes, run_block
from torch import nn
from torch_passes import recorded
from torch_runs import TorchWitness, WitnessedAdamW, check, loss_of, mlp

import trainprobe
from trainprobe.adapters import lightning as lightning_adapter
from trainprobe.adapters import transformers as transformers_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::UserWarning:torch")


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    environment = dict(os.environ)
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    os.environ.clear()
    os.environ.update(environment)


def checksums(witness):
    return {key: row["checksum"] for key, row in witness.rows.items()}


def gpt_trainer(folder, *callbacks):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(50, (32, 8))
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        logging_steps=1,
        save_steps=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    optimizer, data = WitnessedAdamW(model), [{"input_ids": row, "labels": row} for row in tokens]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, optimizers=(optimizer, None), callbacks=list(callbacks)
    )
    return trainer, optimizer.witness


def test_transformers_trainer(tmp_path):
    bare, bare_witness = gpt_trainer(tmp_path / "bare")
    bare.train()
    trainer, witness = gpt_trainer(tmp_path / "job", transformers_adapter.ProbeCallback(strict=True))
    trainer.train()
    run = trainprobe.load(tmp_path / "job" / "trainprobe")
    witness.assert_equals(run.stats())
    assert checksums(witness) == checksums(bare_witness)
    steps, history = run.steps(), trainer.state.log_history[:4]
    assert steps.loss.tolist() == steps.trainer_loss.tolist() == [entry["loss"] for entry in history]
    assert steps.trainer_step.tolist() == [entry["step"] for entry in history]
    assert steps.lr.tolist() == [entry["learning_rate"] for entry in history]
    assert steps.grad_norm_before_clip.tolist() == pytest.approx([entry["grad_norm"] for entry in history], rel=1e-5)
    assert steps.backward_passes.tolist() == [2] * 4
    assert run.tensors("transformer.wte.weight").aliases[0] == ["lm_head.weight"]

    resumed, _ = gpt_trainer(tmp_path / "job", transformers_adapter.ProbeCallback(strict=True))
    resumed.train(resume_from_checkpoint=str(tmp_path / "job" / "checkpoint-2"))
    assert run.history().steps()[["attempt", "step"]].values.tolist() == [[0, 0], [0, 1], [1, 2], [1, 3]]


class Regression(lightning.LightningModule):
    def __init__(self, fails_at=None):
        super().__init__()
        self.net, self.losses, self.fails_at = mlp(), [], fails_at

    def training_step(self, batch, index):
        if index == self.fails_at:
            raise KeyError
        loss = loss_of(self.net)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        self.adam = WitnessedAdamW(self)
        return [self.adam], [torch.optim.lr_scheduler.StepLR(self.adam, 1)]


def fit(module, *callbacks, **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=list(callbacks), **quiet, **options)
    trainer.fit(module, torch.utils.data.DataLoader(range(5)))
    return module


def test_lightning(out):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
    bare = fit(Regression(), **options)
    module = fit(Regression(), lightning_adapter.ProbeCallback(out=out, strict=True), **options)
    run = trainprobe.load(out)
    module.adam.witness.assert_equals(run.stats())
    assert checksums(module.adam.witness) == checksums(bare.adam.witness)
    steps, (a, b, c, d, e) = run.steps(), module.losses
    assert steps.loss.tolist() == pytest.approx([(a + b) / 2, (c + d) / 2, e])
    assert (steps.trainer_step.tolist(), steps.backward_passes.tolist()) == ([1, 2, 3], [2, 2, 1])
    assert (steps.grad_norm_before_clip > steps.grad_norm).all()


def test_lightning_with_manual_optimization_and_two_optimizers(out):
    class Gan(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.maker, self.judge = False, mlp(), nn.Linear(3, 1)
            self.losses = []

        def configure_optimizers(self):
            made = [torch.optim.Adam(part.parameters()) for part in (self.judge, self.maker)]
            self.witnesses = [
                TorchWitness(getattr(self, name).named_parameters(name), optimizer)
                for name, optimizer in zip(("judge", "maker"), made, strict=True)
            ]
            return made

        def training_step(self, batch, index):
            for sign, optimizer, witness in zip((1, -1), self.optimizers(), self.witnesses, strict=True):
                optimizer.zero_grad()
                self.manual_backward(loss := sign * self.judge(self.maker(torch.randn(4, 6))).mean())
                self.losses.append(loss.item())
                self.log(f"loss{sign}", loss)
                witness.update(optimizer.step)

    module = fit(Gan(), lightning_adapter.ProbeCallback(out=out, strict=True))
    for label, witness in enumerate(module.witnesses):
        witness.assert_equals(trainprobe.load(out).stats(optimizer=str(label)))
        steps = trainprobe.load(out).steps(optimizer=str(label))
        assert steps.loss.tolist() == module.losses[label::2]
        assert (steps["loss1"].tolist(), steps["loss-1"].tolist()) == (module.losses[::2], module.losses[1::2])


def test_what_a_lightning_module_logs_stands_with_its_own_step(out):
    class Talkative(Regression):
        def __init__(self):
            super().__init__()
            self.by_batch, self.by_epoch = torchmetrics.SumMetric(), torchmetrics.SumMetric()

        def training_step(self, batch, index):
            self.by_batch(float(index)), self.by_epoch.update(1.0)
            self.log_dict({"index": float(index), "loss": 7.0, "by_batch": self.by_batch})
            self.log("by_epoch", self.by_epoch, on_step=False, on_epoch=True)
            index == 2 and self.log("once", 1.0)
            return super().training_step(batch, index)

        def validation_step(self, batch, index):
            self.log("val", self.global_step + index / 2, batch_size=1)

        def val_dataloader(self):
            return torch.utils.data.DataLoader(range(2))

        def on_train_epoch_end(self):
            self.log("at_the_end", 3.0)

    module = fit(Talkative(), lightning_adapter.ProbeCallback(out=out, strict=True), accumulate_grad_batches=2)
    steps = trainprobe.load(out).steps()
    columns = ["index", "by_batch", "trainer_loss", "once", "val", "by_epoch", "at_the_end"]
    assert steps[columns].fillna(-1).values.tolist() == [
        [0.5, 0.5, 7, -1, -1, -1, -1],
        [2.5, 2.5, 7, 1, -1, -1, -1],
        [4, 4, 7, -1, 3.25, 5, 3],
    ]
    assert steps.loss[2] == pytest.approx(module.losses[4])


def test_lightning_keeps_validation_apart_and_reduces_as_it_is_told(out):
    class Both(Regression):
        def training_step(self, batch, index):
            self.log("score", 1.0), self.log("tokens", 10.0, reduce_fx="sum")
            self.log("peak", float(index), reduce_fx=torch.max)
            return super().training_step(batch, index)

        def validation_step(self, batch, index):
            self.log("score", 2.0, batch_size=1)

        def val_dataloader(self):
            return torch.utils.data.DataLoader(range(2))

    fit(Both(), lightning_adapter.ProbeCallback(out=out, strict=True), accumulate_grad_batches=2)
    steps = trainprobe.load(out).steps()[["score", "eval_score", "logged.tokens", "peak"]]
    assert steps.fillna(-1).values.tolist() == [[1, -1, 20, 1], [1, -1, 20, 3], [1, 2, 10, 4]]


def test_lightning_computes_no_metric_before_the_module_has_updated_it(out):
    class Late(Regression):
        def __init__(self):
            super().__init__()
            self.total = torchmetrics.SumMetric()

        def training_step(self, batch, index):
            self.total.update(1.0)
            self.log("total", self.total, on_step=False, on_epoch=True)
            return super().training_step(batch, index)

        def on_train_epoch_end(self):
            self.total.update(100.0)

    module = fit(Late(), lightning_adapter.ProbeCallback(out=out, strict=True))
    assert module.trainer.callback_metrics["total"] == trainprobe.load(out).steps().total.iloc[-1] == 105


@pytest.mark.parametrize("wrapped", [True, False])
def test_each_optimizer_gets_the_losses_that_reached_it(out, wrapped):
    class Pair(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.nets, self.losses = False, nn.ModuleList([mlp(), mlp(1)]), []

        def configure_optimizers(self):
            return [torch.optim.SGD(net.parameters()) for net in self.nets]

        def training_step(self, batch, index):
            self.log("index", float(index))
            for net in self.nets:
                self.manual_backward(loss := loss_of(net))
                self.losses.append(loss.item())
            for optimizer in self.optimizers(use_pl_optimizer=wrapped):
                optimizer.step(), optimizer.zero_grad()

    module = fit(Pair(), lightning_adapter.ProbeCallback(out=out, strict=True))
    for label in range(2):
        steps = trainprobe.load(out).steps(optimizer=str(label))
        assert (steps.loss.tolist(), steps["index"].tolist()) == (module.losses[label::2], [0, 1, 2, 3, 4])


def test_a_callback_checks_its_settings_at_once_and_stops_on_an_exception(out):
    with pytest.raises(trainprobe.SettingsError, match="'every'"):
        lightning_adapter.ProbeCallback(evry=2)
    with pytest.raises(KeyError):
        fit(Regression(fails_at=2), lightning_adapter.ProbeCallback(out=out))
    run = trainprobe.load(out)
    assert (len(run.steps()), run.attempts().finished.tolist()) == (2, [True])


def test_what_accelerate_prepares(out):
    def program(attach):
        accelerator, model = (
            accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3, mixed_precision="bf16"),
            mlp(),
        )
        inner = WitnessedAdamW(model)
        model, optimizer = accelerator.prepare(model, inner)
        attach(model, optimizer)
        for _ in range(6):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        return inner.witness

    steps = check(out, program)[0].steps()
    assert steps.backward_passes.tolist() == [3, 3]
    assert (steps.grad_norm_before_clip > 0.2).all()


@pytest.mark.parametrize("block", recipes("trainers"), ids=["transformers", "lightning", "accelerate"])
def test_recipes(block):
    model = mlp()
    names = {"lightning": lightning, "module": Regression(), "model": model, "optimizer": WitnessedAdamW(model)}
    names |= {"data": torch.utils.data.DataLoader(range(4)), "loss_of": lambda _: loss_of(model)}
    if "accelerator" in block:
        names["accelerator"] = accelerate.Accelerator(cpu=True)
    else:
        names["trainer"] = gpt_trainer("job")[0]
    run_block(block, **names)
    assert_recorded(4)


@pytest.mark.parametrize("kind", ["GPT2", "Llama", "Bert"])
def test_attention_of_transformers_models(tmp_path, kind):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 20}
    sizes |= {"intermediate_size": 16, "num_key_value_heads": 2, "initializer_range": 0.3}
    batch = {"input_ids": torch.arange(14).view(2, 7), "attention_mask": torch.arange(7) < torch.tensor([[7], [4]])}
    frames = []
    for way in ("eager", "sdpa"):
        torch.manual_seed(0)
        config = getattr(transformers, f"{kind}Config")(**sizes, attn_implementation=way)
        model = getattr(transformers, f"{kind}Model")(config).eval()
        run = recorded(tmp_path / way, model, lambda model: model(**batch)[0].square().sum().backward())
        assert run.findings().empty
        frames.append(run.attention())
        if way == "eager":
            weights = model(**batch, output_attentions=True).attentions
    entropies = [torch.special.entr(w.double()).sum(-1).mean().item() for w in weights]
    for frame in frames:
        assert frame.entropy.tolist() == pytest.approx(entropies, rel=1e-4)
        assert frame.max_logit.tolist() == pytest.approx(frames[0].max_logit.tolist(), rel=1e-4)


def test_a_bad_step_in_transformers_trainer(tmp_path):
    def run(name, bad_step, lost=()):
        torch.manual_seed(0)
        config = transformers.ViTConfig(
            hidden_size=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            hidden_dropout_prob=0.1,
            image_size=4,
            patch_size=2,
        )
        model, images = transformers.ViTForImageClassification(config), torch.rand(16, 3, 4, 4)
        images[7, 0, 0, 0] = torch.inf
        samples = [{"pixel_values": one, "labels": i % 2} for i, one in enumerate(images) if i not in lost]
        options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "train_sampling_strategy": "sequential"}
        arguments = transformers.TrainingArguments(tmp_path / name, 2, 1, gradient_accumulation_steps=2, **options)
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        callbacks = [transformers_adapter.ProbeCallback(strict=True, bad_step=bad_step)]
        trainer = transformers.Trainer(
            model, arguments, None, samples, callbacks=callbacks, optimizers=(optimizer, schedule)
        )
        trainer.train()
        return bad_steps.left_behind(model, optimizer)

    assert run("skip", "skip") == run("twin", None, range(4, 8))
    assert run("explain", "explain") == run("plain", None)
    (found,) = bad_steps.explanations(tmp_path / "skip/trainprobe")
    assert (found.name, dict(found.figures)["sample"]) == ("vit.embeddings.patch_embeddings.projection", 7)
    (incident,) = trainprobe.load(tmp_path / "skip/trainprobe").incidents()
    assert [bool(batch["pixel_values"].isinf().any()) for batch in incident.batches] == [False, True]


@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_a_bad_step_in_lightning(out, precision):
    def run(batches, *callbacks):
        module = bad_steps.lightning_module()
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        options = {"max_epochs": 1, "accelerator": "cpu", "gradient_clip_val": 0.5, "precision": precision}
        lightning.Trainer(callbacks=list(callbacks), **options, **quiet).fit(module, iter(batches))
        return bad_steps.left_behind(module, module.adam)

    batches = bad_steps.batches_of(bad_steps.data("forward"))
    skipped = run(batches, lightning_adapter.ProbeCallback(out=out, bad_step="skip", strict=True))
    assert skipped == run(batches[:3] + batches[4:])
    assert [(one.step, one.name) for one in bad_steps.explanations(out)] == [(3, "net.magnitude")]
    with pytest.raises(trainprobe.BadStep):
        run(batches, lightning_adapter.ProbeCallback(out=out, bad_step="stop"))
