import numpy as np
import pytest

from elastrain_runtime.gpu_check.stand_in import Failure
from tests.runtime.frameworks.torch.scripts import Script, kill, suspend

pytestmark = pytest.mark.slow

LOOP = """
    import elastrain

    class Noisy(Dataset):
        def __len__(self):
            return len(x)
        def __getitem__(self, n):
            time.sleep(0.004)
            os.write(1, b"made by a data worker " * (os.environ["ELASTRAIN_CHIEF"] == "0"))
            return x[n] + torch.randn(6) + random.random() + np.random.rand(), y[n]

    class WithState(Noisy):
        generator = np.random.default_rng(0)
        def __getitem__(self, n):
            return x[n] + self.generator.random(), y[n]

    class Stream(IterableDataset):
        def __iter__(self):
            for n in random.sample(range(len(x)), len(x)):
                yield x[n] + torch.randn(6), y[n]

    class OwnOrder:
        def __iter__(self):
            return (random.randrange(len(x)) for _ in range(len(x)))

    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader({loader}, batch_size=4)
    for epoch in range(2):
        for rows, labels in elastrain.resumable(loader):
            optimizer.zero_grad()
            F.cross_entropy(model(rows), labels).backward()
            optimizer.step()
    done(model)
"""


def script_with(folder, loader, **options):
    return Script(folder, LOOP.format(loader=loader), logical_workers=1, **options)


def add_a_data_worker(job):
    job.grow(is_data_worker=True)


@pytest.mark.parametrize(
    "loader",
    [
        "Noisy(), shuffle=True",
        "Noisy(), shuffle=True, num_workers=2",
        "WithState(), shuffle=True",
        "Stream()",
        "Noisy(), sampler=OwnOrder()",
    ],
)
def test_a_loader_resumes_within_an_epoch_with_the_same_batches(tmp_path, loader):
    job = script_with(tmp_path, loader).keeps_its_bits({7: suspend, 30: suspend})
    assert "resuming at step 30" in job.log


@pytest.mark.parametrize("workers", [0, 1])
def test_data_workers_make_the_same_random_batches(tmp_path, workers):
    script = script_with(tmp_path, f"Noisy(), shuffle=True, num_workers={workers}", max_data_workers=2)
    script.path.write_text(
        script.path.read_text()
        .replace("elastrain.resumable(loader)", "loader")
        .replace("range(2)", "range(2 * 4)")
    )
    job = script.keeps_its_bits({2: add_a_data_worker, 3: add_a_data_worker, 150: kill})
    assert job.log.count("made by a data worker") > 4 * 10


def test_a_dataset_with_a_generator_of_its_own_stays_with_the_chief(tmp_path):
    def await_the_reason(job):
        job.wait_for(lambda: "a random generator of its own" in job.report["input"].get("cut", ""))

    script = script_with(tmp_path, "WithState()", max_data_workers=1)
    script.keeps_its_bits({2: add_a_data_worker, 9: await_the_reason})


@pytest.mark.parametrize(
    ("loader", "change", "why"),
    [
        ("TensorDataset(x, y)", "x[50] += 1", "holds other values"),
        ("list(zip(x, labels))", "labels[50] = 2 - labels[50] // 2", "holds other values"),
        ("OnDisk()", "", "rows.npy has changed"),
    ],
)
def test_a_resume_on_other_data_is_refused(tmp_path, loader, change, why):
    np.save(rows := tmp_path / "rows.npy", np.ones((92, 6), "float32"))
    script = script_with(tmp_path, loader)
    data = f"""
labels = y.tolist()
class OnDisk(TensorDataset):
    def __init__(self):
        self.tensors, self.path = (y,), "{rows}"
    def __getitem__(self, n):
        return np.load(self.path)[n], y[n]
model = net()"""
    script.path.write_text(script.path.read_text().replace("model = net()", data))

    def change_the_data(job):
        script.path.write_text(script.path.read_text().replace("model = net()", f"{change}\nmodel = net()"))
        np.save(rows, np.ones((92, 6), "float32") + (np.arange(92) == 50)[:, None])
        job.suspend()

    with pytest.raises(Failure, match=why):
        script.run({5: change_the_data})


@pytest.mark.parametrize(
    ("read", "workers"),
    [
        ("np.load(f'{ROOT}/row_{n}.npy')", 0),
        ("np.load(f'{ROOT}/row_{n}.npy')", 1),
        ("torch.from_file(f'{self.root}/{n}.bin', size=6)", 0),
    ],
    ids=["on the chief", "in a process of the loader", "past Python"],
)
def test_a_resume_sees_a_change_in_a_file_whose_name_is_made_as_a_row_is_read(tmp_path, read, workers):
    def save(row, value):
        np.save(tmp_path / f"row_{row}.npy", np.full(6, value, "float32"))
        np.full(6, value, "float32").tofile(tmp_path / f"{row}.bin")

    for row in range(92):
        save(row, 1)
    script = script_with(tmp_path, f"OnDisk(), num_workers={workers}")
    data = f"""
ROOT = "{tmp_path}"
class OnDisk(TensorDataset):
    def __init__(self):
        self.tensors, self.root = (y,), ROOT
    def __getitem__(self, n):
        return {read}, y[n]
model = net()"""
    script.path.write_text(script.path.read_text().replace("model = net()", data))

    with pytest.raises(Failure, match=r"[/_]2\.(npy|bin) has changed"):
        script.run({5: suspend, 9: lambda job: (save(2, 5), job.suspend())})


def test_a_shared_file_that_training_reads_and_later_rewrites_does_not_hold_a_resume(tmp_path):
    (best := tmp_path / "best.txt").write_text("0")
    script = script_with(tmp_path, "TensorDataset(x, y)")
    rewrite = f"open('{best}').read(); epoch and open('{best}', 'w').write('1'); optimizer.step()"
    script.path.write_text(script.path.read_text().replace("optimizer.step()", rewrite))
    assert "resuming at step 30" in script.run({5: suspend, 30: suspend}).log


def test_a_script_can_go_on_past_a_row_that_fails(tmp_path):
    source = """
        class Damaged(TensorDataset):
            def __getitem__(self, n):
                return x[n] + 1 / (n - 20)

        counts = []
        for workers in (0, 1):
            batches = iter(DataLoader(Damaged(x), 8, num_workers=workers))
            while True:
                try:
                    counts.append(len(next(batches)))
                except ZeroDivisionError:
                    counts.append("failed")
                except StopIteration:
                    break
        done(net(), counts=counts)
    """
    assert Script(tmp_path, source).run().result["counts"] == 2 * [8, 8, "failed", *[8] * 8, 4]
