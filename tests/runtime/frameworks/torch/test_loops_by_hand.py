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
