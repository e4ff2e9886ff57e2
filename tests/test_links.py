"""Measuring the links: `doctor --links`, and the layouts that a launch picks or warns of."""

import re
from contextlib import ExitStack, contextmanager

import pytest

from tests.network import reserved_port
from tests.process import DEVICE, DEVICE_FLAGS, draw, eventually, launch
from tests.reference.matching import pixel_checks
from tests.replies import await_metrics

SLOW_BITS = 16_000_000
SLOW_GB = SLOW_BITS / 8e9
# On GPUs this slow and links this quick, even a tiny model gains from every rank that it can reach quickly.
QUICK_HOSTS = ["--link-speed", 300, "--link-latency", 15, "--matrix-rate", 0.1]
LINK_ROW = re.compile(r"^((?:inside|between) .+?)  +([\d.]+) +[\d.]+$", re.MULTILINE)


def place(rank, address, port=29500):
    return ["--nnodes", 2, "--node-rank", rank, "--master-addr", address, "--master-port", port]


@contextmanager
def on_both(hosts, *words):
    """Run one command as both nodes, with this thread on the first host."""
    with ExitStack() as stack:
        stack.enter_context(hosts[0].entered())
        nodes = []
        for rank, host in enumerate(hosts):
            with host.entered():
                node = launch(*words, *place(rank, hosts[0].address), OMNI_CLUSTER_TOKEN="ours")
                nodes.append(stack.enter_context(node))
        yield nodes


@pytest.fixture
def slow_hosts(hosts):
    for host in hosts:
        host.slow_down(SLOW_BITS)
    return hosts


def test_doctor_reports_every_link_of_a_host_in_flags_that_plan_takes():
    with launch("doctor", "--links", "--num-gpus", 3, *DEVICE_FLAGS, OMNI_DEVICE=DEVICE) as doctor:
        doctor.succeeds()
        report = doctor.stdout
    links = dict(LINK_ROW.findall(report))
    assert list(links) == ["between ranks 0 and 1", "between ranks 0 and 2", "between ranks 1 and 2", "inside host 0"]
    rates = re.findall(r"^ +\d +0 +([\d.]+)  \w", report, re.MULTILINE)
    assert len(rates) == 3
    assert "Every message arrived unchanged" in report
    flags = re.search("omni-launch plan MODEL (.+)", report)[1].split()
    with launch("plan", *flags, CUDA_VISIBLE_DEVICES="") as plan:
        plan.succeeds()
        assert f"of {min(rates, key=float)} TFLOP/s, linked at {links['inside host 0']} GB/s" in plan.stdout


def test_doctor_finds_the_slowed_link_between_hosts(slow_hosts):
    with on_both(slow_hosts, "doctor", "--links") as (master, member):
        master.succeeds()
        member.succeeds()
        assert master.stdout == member.stdout
        links = dict(LINK_ROW.findall(master.stdout))
        assert f"--network-speed {links['between hosts 0 and 1']} " in master.stdout
    assert list(links) == ["inside host 0", "inside host 1", "between hosts 0 and 1"]
    # A busy machine can only lower the figure. Taking off the latency can at most double it.
    assert 0 < float(links["between hosts 0 and 1"]) < 2.5 * SLOW_GB


def test_the_automatic_layout_keeps_heavy_traffic_inside_each_host_and_says_why(slow_hosts, turbo_folder):
    flags = [turbo_folder, "--num-gpus", 4, *QUICK_HOSTS]
    quick_network = ["--nnodes", 2, "--network-speed", 300, "--network-latency", 15]
    with launch("plan", *flags, *quick_network, CUDA_VISIBLE_DEVICES="") as plan:
        plan.succeeds()
        assert "with heavy traffic between hosts" in plan.stdout

    with on_both(slow_hosts, *flags) as (master, member):
        master.await_health()
        speed = re.search(r"measured .*--network-speed ([\d.]+)", master.stderr)[1]
        why = re.search(r"--num-gpus 4 chose -dp 2 (?:--usp|--ring|-tp) 2.*", master.stderr)[0]
        assert f"Heavy traffic stays inside each host, as the hosts are linked at {speed} GB/s" in why
        eventually(
            lambda: [sorted(node.workers()) for node in (master, member)] == [[(0, 0), (0, 1)], [(1, 0), (1, 1)]]
        )

        before = sum(host.sent_bytes() for host in slow_hosts)
        picture = draw(master.port, size="256x256").pixels()
        # At most the picture crosses, with the orders and the heartbeats. Spread over both hosts, it takes megabytes.
        assert sum(host.sent_bytes() for host in slow_hosts) - before < picture.size + 200_000
    with launch(turbo_folder) as alone:
        assert all(check.passed for check in pixel_checks(picture, draw(alone.port, size="256x256").pixels()))


def test_a_layout_that_the_flags_rule_out_is_no_reason_for_another(turbo_folder):
    with reserved_port() as port:
        flags = ["--num-gpus", 4, "-dp", 2, *QUICK_HOSTS, *place(0, "127.0.0.1", port)]
        with launch(turbo_folder, *flags, OMNI_CLUSTER_TOKEN="x") as master:
            why = eventually(lambda: re.search("chose -dp 2 .*\n", master.stderr))[0]
    assert "hosts" not in why


@pytest.mark.parametrize("command", ["serve", "generate"])
def test_the_automatic_layout_suits_the_requests_guidance(turbo_folder, tmp_path, command):
    def choice(scale, *more):
        words = [turbo_folder, "--default-sampling-params", f'{{"guidance_scale": {scale}, "size": "512x512"}}']
        if command == "generate":
            words = [
                "a kettle",
                "--model",
                turbo_folder,
                "--guidance-scale",
                scale,
                "--size",
                "512x512",
                "-o",
                tmp_path / "out.png",
            ]
        slow_link = ["--link-speed", 0.05, "--link-latency", 15, "--matrix-rate", 0.01]
        with launch(command, *words, "--num-gpus", 2, *slow_link, *more) as process:
            return eventually(lambda: re.search("chose (.+?): ", process.stderr))[1]

    assert choice(4) == "--cfg-parallel-size 2 --adaptive"
    assert choice(4, "--adaptive=false") == "--cfg-parallel-size 2"
    assert "--cfg-parallel-size" not in choice(0)


def test_a_node_with_another_command_is_told_only_that(turbo_folder):
    with reserved_port() as port:
        flags = [["--num-gpus", 2, "--device", "cpu", *place(rank, "127.0.0.1", port)] for rank in (0, 1)]
        with (
            launch(turbo_folder, *flags[0], OMNI_CLUSTER_TOKEN="x"),
            launch("doctor", "--links", *flags[1], OMNI_CLUSTER_TOKEN="x") as doctor,
        ):
            assert "turned away: its command is `doctor --links`, and node 0's is `serve`; start" in doctor.error()


def test_a_stated_layout_that_is_slower_than_fewer_gpus_runs_with_a_warning(slow_hosts, turbo_folder):
    with on_both(slow_hosts, turbo_folder, "--usp", 2, "--matrix-rate", 1) as (master, _):
        assert draw(master.port).status == 200
        assert re.search(r"WARN `--usp 2` is predicted to be slower than fewer GPUs: .* with `-dp 2`", master.stderr)


@pytest.fixture
def stalled_hosts(hosts):
    # The nodes' few small messages get through at this rate, and the first timed exchanges would take over 10 s.
    for host in hosts:
        host.slow_down(64_000)
    return hosts


def test_a_stalled_measurement_ends_doctor_with_the_remedies(stalled_hosts):
    with on_both(stalled_hosts, "doctor", "--links", "--num-gpus", 2, "--step-timeout", 1) as (master, _):
        assert re.search("did not finish within 1s.*every port is open", master.error())


def test_a_launch_warns_of_a_stalled_measurement_and_goes_on(stalled_hosts, turbo_folder):
    with on_both(stalled_hosts, turbo_folder, "--usp", 2, "--step-timeout", 1) as (master, member):
        eventually(member.workers)
        assert re.search("WARN cannot measure the links: .*did not finish within 1s.*assumed speeds", master.stderr)


def test_a_node_that_comes_back_is_told_the_layout_without_measuring_again(turbo_folder):
    with reserved_port() as port:

        def node(rank, *flags):
            return launch(
                turbo_folder, "--num-gpus", 2, *flags, *place(rank, "127.0.0.1", port), OMNI_CLUSTER_TOKEN="x"
            )

        # Node 0 alone has the figure that rules out spreading an image.
        with node(0, "--network-latency", 1e6) as master:
            with node(1, "--vae-use-tiling") as stranger:
                assert "its layout is `--num-gpus 2 --vae-use-tiling`" in stranger.error()
            for _ in range(2):
                with node(1) as member:
                    member.await_health()
                    assert list(eventually(member.workers)) == [(1, 0)]
                    # Losing a replica that has never been ready would stop the server.
                    await_metrics(master.port, ready_replicas=2)
            assert master.stderr.count("measured --network-speed") == 1


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("doctor --links --nnodes 2", "OMNI_CLUSTER_TOKEN"),
        ("doctor --links --nnodes 2 --num-gpus 3 --cluster-token x", "3 ranks cannot be dealt evenly to 2 nodes"),
        ("doctor --links --library-path", "--library-path"),
        ("plan --nnodes 2 --num-gpus 3", "3 ranks cannot be dealt evenly to 2 nodes"),
        ("plan --nnodes 2 --num-gpus 1", "one rank cannot be dealt evenly to 2 nodes"),
        ("plan --network-speed 10Gbit", "with no unit"),
        ("plan --matrix-rate 0", "--matrix-rate"),
        ("--usp 2 --emulate-links 0.5", "1 or more"),
    ],
)
def test_a_mistake_is_named(words, named):
    with launch(*words.split(), CUDA_VISIBLE_DEVICES="") as process:
        assert named in process.error()
