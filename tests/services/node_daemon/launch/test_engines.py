"""What only Docker's own engine would show, by its documented flags and its bars."""

from elastrain_node_daemon.launch.engine import Engine
from elastrain_node_daemon.launch.pulling import Progress


def test_docker_is_asked_for_the_workers_cards_alone_and_for_no_proxy():
    docker = Engine("docker", "docker")
    flags = docker.own_flags(["GPU-a", "GPU-b"], is_root=True)
    assert {'--gpus="device=GPU-a,GPU-b"', "--env=HTTPS_PROXY="} <= set(flags)
    assert [flag for flag in docker.own_flags([], is_root=True) if "gpus" in flag or "NVIDIA" in flag] == [
        "--env=NVIDIA_VISIBLE_DEVICES=void"
    ]


def test_dockers_bars_are_added_up_wherever_a_read_ends():
    drawn = (
        "1: Pulling from a/b\r\n\x1b[1A\x1b[2K\r0123456789ab: Downloading [=>  ]  1.049MB/4.194MB\r\x1b[1B"
        "\x1b[2K\rba9876543210: Downloading [>   ]  1kB/2.097MB\r"
        "\x1b[2K\rba9876543210: Extracting [>   ]  2kB/2.097MB\r"
    )
    progress = Progress()
    assert str(progress) == "it asks the registry"
    for character in drawn:
        progress.read(character)
    assert str(progress) == "3MiB of 6MiB"
    progress.read("0123456789ab: Download complete\r")
    assert str(progress) == "6MiB of 6MiB, unpacking"
