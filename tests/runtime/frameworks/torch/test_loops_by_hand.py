import pytest

from elastrain_runtime.gpu_check.stand_in import Failure
from tests.runtime.frameworks.torch.scripts import Script, grow, kill, suspend

pytestmark = pytest.mark.slow

CLASSIFIER = """
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)
    for epoch in range(2):
        for rows, labels in DataLoader(TensorDataset(x, y), 18, shuffle=True):
            optimizer.zero_grad()
            F.cross_entropy(model(rows), labels, weight=torch.tensor([1.0, 3.0, 0.5])).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            schedule.step()
            model[0].weight.data.mul_(0.99)
    done(model)
"""


def test_a_loop_keeps_its_bits_through_resizes_and_gives_the_plain_weights(tmp_path):
    script = Script(tmp_path, CLASSIFIER)
    job = script.keeps_its_bits({2: grow, 4: grow, 7: kill})
    assert job.sizes == [2, 3, 2]
    assert (job.report["step"], job.report["resumable"]) == (12, False)
    assert job.report["metrics"]["loss"] > 0
    script.is_like_plain(job)


def test_batch_norm_dropout_and_autocast_keep_their_bits(tmp_path):
    source = CLASSIFIER.replace("net()", "nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), net())").replace(
        "model(rows)", "torch.autocast('cpu', torch.bfloat16)(model)(rows).float()"
    )
    assert Script(tmp_path, source, drop=0.3).keeps_its_bits({2: grow, 8: kill}).sizes == [2, 1]


def test_a_gan_with_a_gradient_penalty_and_a_loss_that_couples_rows_keeps_its_meaning(tmp_path):
    source = """
        maker, critic = net(6), net(1)
        optimizers = [torch.optim.SGD(each.parameters(), 0.05) for each in (critic, maker)]
        for step in range(8):
            real, noise = x[step * 8 :][:16].clone().requires_grad_(), torch.randn(16, 6)
            critic.requires_grad_(True).zero_grad()
            scores = critic(real)
            (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
            (critic(maker(noise).detach()).mean() - scores.mean() + slope.square().mean()).backward()
            optimizers[0].step()
            critic.requires_grad_(False), maker.zero_grad()
            fake = maker(noise)
            (F.cross_entropy(fake @ fake.T, torch.arange(16)) - critic(fake).mean()).backward()
            optimizers[1].step()
        done(maker, critic)
    """
    script = Script(tmp_path, source)
    job = script.keeps_its_bits({2: grow, 6: kill})
    assert job.sizes == [2, 1]
    script.is_like_plain(job)


@pytest.mark.parametrize(
    ("forward", "why"),
    [
        ("(rows - 1e-3 * rows.mean(0)) @ self.weight", "couples the rows"),
        (
            "setattr(self, 'calls', getattr(self, 'calls', 0) + 1) or rows @ self.weight / self.calls",
            "changes self.0.calls",
        ),
        ("rows @ self.weight * len(rows) / 18", "other results"),
    ],
)
def test_a_call_that_cannot_be_cut_runs_whole_and_says_why(tmp_path, forward, why):
    source = f"""
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(6, 3))
        def forward(self, rows):
            return {forward}
    """ + CLASSIFIER.replace("net()", "nn.Sequential(Odd())")
    script = Script(tmp_path, source)
    job = script.run()
    assert why in job.report["single_worker_reason"]
    assert job.report["worker_limit"] == 1
    script.is_like_plain(job, tolerance=0)


def test_a_resumable_loop_goes_on_with_its_local_variables_and_its_files(tmp_path):
    source = """
        import elastrain

        def main():
            model, best, history = net(), 9.0, []
            optimizer = torch.optim.AdamW(model.parameters())
            loader = DataLoader(TensorDataset(x, y), 32, shuffle=True)
            for epoch in elastrain.resumable(range(5)):
                for rows, labels in loader:
                    optimizer.zero_grad()
                    (loss := F.cross_entropy(model(rows + random.random()), labels)).backward()
                    optimizer.step()
                best = min(best, loss.item() + epoch)
                history.append(loss.item())
                with open("log.txt", "a") as file:
                    print(epoch, best, file=file)
            done(model, best=best, history=history, log=open("log.txt").read())

        main()
    """
    job = Script(tmp_path, source, drop=0.3).keeps_its_bits({2: grow, 5: suspend, 11: suspend})
    assert "resuming at step 6" in job.log
    assert "resuming at step 12" in job.log


def test_the_scripts_own_error_is_its_own(tmp_path):
    with pytest.raises(Failure, match="shapes cannot be multiplied \\(18x5 and 6x16"):
        Script(tmp_path, CLASSIFIER.replace("model(rows)", "model(rows[:, :5])")).run()


STEPS = """
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for step in {steps}:
        optimizer.zero_grad()
        {loss}.backward()
        optimizer.step()
"""


def test_calls_that_a_first_trial_would_misjudge_give_the_plain_weights(tmp_path):
    source = """
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.scale = nn.Linear(6, 6), nn.Linear(6, 3), None

    class MixesLater(Two):
        def forward(self, rows, share):
            rows = self.first(rows)
            return self.second(rows + share * rows.flip(0) if share > 0.1 else rows)

    class MixesAtRandom(Two):
        def forward(self, rows):
            rows = self.first(rows)
            return self.second(rows + rows.flip(0) if random.random() < 0.5 else rows)

    class ScalesByItsFirstBatch(Two):
        def forward(self, rows):
            self.scale = rows.std(0) if self.scale is None else self.scale
            return self.second(self.first(rows / self.scale))

    class ReturnsFeatures(Two):
        def forward(self, rows):
            return self.second(features := self.first(rows)), features

    def logits(step):
        last, features = model[3](x)
        features.register_hook(lambda gradient: 0.1 * gradient)
        return model[0](x, step / 30) + model[1](x) + model[2](x) + last

    random.seed(0)
    model = nn.ModuleList([MixesLater(), MixesAtRandom(), ScalesByItsFirstBatch(), ReturnsFeatures()])
    """ + STEPS.format(steps="range(8)", loss="F.cross_entropy(logits(step), y)")
    script = Script(tmp_path, source + "    done(model)")
    job = script.run({2: grow})
    assert job.sizes == [2]
    script.is_like_plain(job)


def test_rare_branches_that_couple_rows_give_the_plain_weights(tmp_path):
    source = """
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 3)
        def forward(self, rows):
            return self.second(self.branch(self.first(rows), rows))

    class RescalesForAnOutlier(Two):
        def branch(self, features, rows):
            return features / (2 if (rows[:, 0] > 9).any() else 1)

    class RescalesWithoutPython(Two):
        def branch(self, features, rows):
            return torch.where((rows[:, 0] > 9).any(), features / 2, features)

    class RescalesByAList(Two):
        def branch(self, features, rows):
            return features / (2 if max(rows[:, 0].tolist()) > 9 else 1)

    class RescalesByANumber(Two):
        def branch(self, features, rows):
            return features / (1 + int((rows[:, 0] > 9).any()))

    class RescalesByACount(Two):
        def branch(self, features, rows):
            return features / (2 if len(torch.nonzero(rows[:, 0] > 9)) else 1)

    class HasAFrozenEncoder(Two):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(2, 2, 4, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 1).requires_grad_(False).eval()
        def branch(self, features, rows):
            is_padding = (rows[:, :1] > 9) & (torch.arange(3) > 1)
            return features + self.encoder(rows.view(-1, 3, 2), src_key_padding_mask=is_padding).flatten(1)

    class MixesIfAllAreShifted(Two):
        def branch(self, features, rows):
            return features + features.flip(0) if (rows[:, 1] > 2).all() else features

    class MixesOnceTrained(Two):
        def branch(self, features, rows):
            return features - features.mean(0) if self.age > 4 else features

    class MixesAFullBatch(Two):
        def branch(self, features, rows):
            return features.roll(1, 0) if len(rows) == 92 else features

    def logits(step):
        rows = x.clone()
        rows[60, 0] += 12 * (step == 4)
        rows[:, 1] = rows[:, 1].abs() + 2.5 if step == 6 else rows[:, 1]
        model[7].age += 1
        return sum(each(rows) for each in model[:-1]) + model[-1](rows[:4]).repeat(23, 1)

    model = nn.ModuleList(kind() for kind in Two.__subclasses__())
    model.append(type("WithOneRowInAPart", (MixesIfAllAreShifted,), {})())
    model[7].register_buffer("age", torch.zeros(()))
    """ + STEPS.format(steps="range(8)", loss="F.cross_entropy(logits(step), y)")
    script = Script(tmp_path, source + "    done(model)")
    job = script.run({2: grow})
    assert job.sizes == [2]
    script.is_like_plain(job)


def test_a_rare_branch_that_keeps_rows_apart_is_still_spread_whoever_fills_a_cache(tmp_path):
    (tmp_path / "ramps.py").write_text(
        "import functools, torch\n"
        "@functools.cache\n"
        "def ramp(width):\n"
        "    assert torch.ones(width).all()\n"
        "    return torch.arange(width) / width"
    )
    source = """
    from ramps import ramp

    class SquashesLater(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(6, 3))
        def forward(self, rows):
            rows = rows + ramp(rows.shape[1])
            return (rows.tanh() if (rows[:, 0] > 5).all() else rows) @ self.weight

    model = SquashesLater()
    """ + STEPS.format(steps="range(8)", loss="F.cross_entropy(model(x + 10 * (step == 5)), y)")
    script = Script(tmp_path, source + "    done(model)")
    job = script.keeps_its_bits({2: grow})
    assert (job.sizes, job.report["worker_limit"]) == ([2], 4)
    script.is_like_plain(job)


def test_a_resume_keeps_caches_and_shared_memory_and_a_break_leaves_a_hash(tmp_path):
    source = """
    import elastrain

    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.table = net(6), net(), torch.zeros(0)
        def forward(self, rows):
            if len(self.table) < rows.shape[1]:
                self.table = torch.arange(rows.shape[1]).sin()[:, None]
            return self.second(self.first(rows + self.table[: rows.shape[1]]).mean(1))

    model, sequences = Positions(), torch.randn(92, 9, 6)
    """ + STEPS.format(
        steps="elastrain.resumable(range(20))",
        loss="F.cross_entropy(model(sequences[:, : 4 + step // 4]), y)",
    )
    source += """\
        if step == 1:
            best, counts = model.state_dict(), torch.zeros(6)
            some = counts[1::2]
        if step > 1:
            some += 1
        if step == 10:
            break
    model.load_state_dict(best)
    done(model, counts=counts.tolist())
    """
    job = Script(tmp_path, source, drop=0.1).keeps_its_bits({2: grow, 4: suspend})
    assert "resuming at step" in job.log
    assert job.result["counts"] == [0, 9, 0, 9, 0, 9]


def test_a_kernel_that_is_not_deterministic_is_seen_though_warnings_are_ignored(tmp_path):
    loss = "(model(x) + torch.zeros(3).put_(torch.tensor([0, 0]), torch.ones(2))).mean()"
    source = "    import warnings; warnings.simplefilter('ignore'); model = net()"
    job = Script(tmp_path, source + STEPS.format(steps="range(3)", loss=loss) + "    done(model)").run()
    assert job.report["inexact_since_step"] is not None


def test_accelerate_with_float16_and_a_scaler_keeps_its_bits(tmp_path):
    source = """
        from accelerate import Accelerator

        accelerator, model = Accelerator(gradient_accumulation_steps=2), net()
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(TensorDataset(x, y), 8, shuffle=True)
        )
        for rows, labels in loader:
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(rows), labels))
                optimizer.step()
                optimizer.zero_grad()
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 2.0**24)
        for _ in range(12):
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        done(model, has_overflowed=scaler.get_scale() < 2**24)
    """
    job = Script(tmp_path, source).keeps_its_bits({2: grow})
    assert (job.sizes, job.result["has_overflowed"]) == ([2], True)
