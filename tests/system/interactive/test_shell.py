"""`shell` and `attach`, on a real terminal and on pipes."""

import io
import random
import signal
import subprocess

import pytest

import elastrain
from tests.support.cluster import log_of, running, until
from tests.support.terminal import PROMPT, ask, exit_code, login, on_a_terminal
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def newest_job(client):
    return client.job(wait_for(lambda: client.jobs(user=client.whoami().name))[0].id)


def test_a_shell_is_a_terminal_on_a_share_of_a_device(cluster, tmp_path):
    user, token = cluster.new_user()
    (cluster.workdir / "given").write_text("uploaded")
    with on_a_terminal(cluster, "shell", "--gpu-memory", "1GiB", **login(cluster, token)) as shell:
        shell.expect(PROMPT)
        ask(
            shell,
            "echo $(cat given) $TERM $(stty size) $ELASTRAIN_MEMORY_CAP_BYTES",
            "uploaded xterm-256color 30 120 1073741824",
        )
        assert newest_job(user).status().workers[0].shared

        shell.resize(50, 90)
        ask(shell, 'until [ "$(stty size)" != "30 120" ]; do sleep 0.05; done; stty size', "50 90")
        ask(shell, "sh -c 'echo sleep$((1+1)); sleep 600'", "sleep2")
        shell.send("\x03")
        shell.expect(PROMPT)
        ask(shell, "echo gr\N{LATIN SMALL LETTER U WITH DIAERESIS}n$? | tee made", "gr\xfcn130")
        shell.send("exit 7\r")
        assert exit_code(shell) == 7

    job = newest_job(user)
    assert (job.status().exit_code, job.status().interactive, log_of(job)) == (7, "shell", "")
    assert [path.name for path in job.download_outputs(tmp_path / "out")] == ["made"]


def test_a_shell_outlives_its_connection_and_its_terminal(cluster, link):
    user, token = cluster.new_user()
    with on_a_terminal(cluster, "shell", **login(cluster, token, link.address)) as first:
        first.expect(PROMPT)
        ask(first, "kept=21; echo set$kept", "set21")
        link.drop()
        first.expect("The connection is back")
        ask(first, "echo twice$((kept * 2))", "twice42")
        first.send("~d")
        assert exit_code(first) == 0
    job = newest_job(user)

    with on_a_terminal(cluster, "attach", job.id, **login(cluster, token)) as second:
        second.expect("twice42")  # the screen as it was
        with on_a_terminal(cluster, "attach", job.id, **login(cluster, token)) as third:
            second.expect("joined from elsewhere")
            assert exit_code(second) == 1
            ask(third, "echo third$kept", "third21")
            third.process.kill()

    with on_a_terminal(cluster, "attach", job.id, **login(cluster, token)) as last:
        ask(last, "echo last$kept", "last21")
        job.cancel()
        last.expect("Cancelled by")
        assert exit_code(last) == 1


def test_pipes_carry_every_byte_once_through_dropped_connections(cluster, link):
    data = random.Random(0).randbytes(24 * 1024**2)

    class Dropping(io.BytesIO):
        drops = 0

        def write(self, chunk):
            if self.tell() > (self.drops + 1) * len(data) / 4:
                self.drops += 1
                link.drop()
            return super().write(chunk)

    output, errors, remarks = Dropping(), io.BytesIO(), []
    with elastrain.Client(link.address, cluster.token("admin"), on_remark=remarks.append) as client:
        job = client.shell("cat; echo over >&2; exit 3", workdir=cluster.workdir)
        code = job.attach(stdin=data, stdout=output, stderr=errors)

    assert (code, errors.getvalue(), output.getvalue() == data) == (3, b"over\n", True)
    assert "The connection is back." in remarks


def test_piped_input_is_a_script_and_the_code_is_its_own(cluster):
    done = cluster.cli("shell", input="echo $((6 * 7))\nexit 5\n", code=5)
    assert done.stdout == "42\n"
    assert "cannot run nothing-such" in cluster.cli("shell", "--", "nothing-such", input="", code=127).stderr


def test_a_shell_queues_is_not_suspended_and_is_cancelled_by_ctrl_c_while_it_waits(cluster):
    (holder, _), (waiter, token) = cluster.new_user(), cluster.new_user()
    held = holder.shell(gpus=4, workdir=cluster.workdir)
    running(held)
    with on_a_terminal(cluster, "shell", **login(cluster, token)) as shell:
        shell.expect("is queued")
        shell.send("\x03")
        assert exit_code(shell) == 130

    assert newest_job(waiter).wait(60).state == "cancelled"
    assert held.status().state == "running"
    with pytest.raises(elastrain.ConflictError, match="would end the programs in it"):
        held.pause()


def test_a_shell_is_for_its_owner_and_ends_with_their_token(cluster):
    (user, token), (_, stranger) = cluster.new_user(), cluster.new_user()
    with on_a_terminal(cluster, "shell", **login(cluster, token)) as shell:
        shell.expect(PROMPT)
        job = cluster.admin.job(newest_job(user).id)
        assert "belongs to" in cluster.cli("attach", job.id, env=login(cluster, stranger), code=1).stderr

        cluster.admin.revoke_user(user.whoami().name)

        shell.expect("revoked")
        assert exit_code(shell) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["shell", "--workers", "2"], "--workers: a shell has one"),
        (["shell", "--gpu-memory", "auto"], "Give a size"),
        (["shell", "--seed", "1"], "not seeded"),
        (["notebook", "--", "python", "x"], "takes none"),
    ],
)
def test_what_does_not_go_with_one_is_refused(machine, arguments, cause):
    assert cause in machine.cli(*arguments, code=2).stderr


def test_a_job_file_gives_its_setting_and_not_its_work(tmp_path):
    (tmp_path / "job.yaml").write_text("command: python train.py\nworkers: 1..4\nenv: {A: b}\ngpus: 2\n")
    spec = elastrain.Submission.read(tmp_path / "job.yaml", interactive="shell").describe()
    assert [spec[key] for key in ("command", "workers", "env", "gpus")] == [["bash"], "1", {"A": "b"}, 2]


def test_an_idle_shell_is_warned_gives_its_device_back_and_keeps_its_files(machine):
    machine.up("--slots", "2", "--no-nats", "--pause-idle-after", "8s")
    user, token = machine.new_user()
    command = [machine.program, "shell", "--name", "busy", "--", "sh", "-c", "while :; do :; done"]
    with (
        subprocess.Popen(command, cwd=machine.workdir, env=machine.env, stdin=subprocess.DEVNULL) as busy,
        on_a_terminal(machine, "shell", **login(machine, token)) as shell,
    ):
        try:
            shell.expect(PROMPT)
            job = newest_job(user)
            shell.expect("It is idle, and will be paused")
            ask(shell, "echo work > here; echo home > ~/there; echo $((1+1))done", "2done")
            wait_for(lambda: any("in use again" in event.message for event in user.events(job.id)))
            shell.expect("It is idle, and will be paused")
            shell.expect("paused after 8s without use")
            assert exit_code(shell) == 1
            until(job, lambda status: status.state == "paused")
            assert [grant.user for device in user.nodes()[0].devices for grant in device.grants] == ["admin"]
        finally:
            busy.send_signal(signal.SIGINT)

    with on_a_terminal(machine, "attach", job.id, **login(machine, token)) as again:
        again.expect(PROMPT)
        ask(again, "echo $(cat here ~/there)", "work home")
    until(machine.admin.job("busy"), lambda status: status.state == "cancelled")


def test_a_shell_outlives_the_job_manager_and_the_daemon(machine):
    machine.serve("mem-controller", "gpu-expander")
    machine.join("one", "--slots", "1")
    with on_a_terminal(machine, "shell") as shell:
        ask(shell, "kept=21; echo set$kept", "set21")
        for name in ("job-manager", "one"):
            machine.kill(name)
            shell.expect("Trying to reach it again")
            shell.send("kept=$((kept + 1))\r")  # typed while nothing answers
            machine.start(name)
            shell.expect("The connection is back")
        ask(shell, "echo now$kept", "now23")
        said = machine.cli("exec", "1", "--", "printenv", "ELASTRAIN_JOB_ID", stdin=subprocess.DEVNULL)
        assert said.stdout == "1\n"
