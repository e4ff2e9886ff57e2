"""The manifests: against the schemas, against a real API server, and run."""

import json
import os
import re
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pytest
import yaml

from tests.deploy.control_plane import Kubectl, control_plane
from tests.deploy.kubelet import Kubelet
from tests.deploy.tools import tool
from tests.process import IMAGES, TIMEOUT, eventually, receive
from tests.reference.client import Request
from tests.reference.launcher import ROOT
from tests.reference.matching import pixel_checks
from tests.reference.pipeline import Reference
from tests.timing import frozen

MANIFESTS = ROOT / "deploy" / "kubernetes"
LAYOUTS = sorted(folder.name for folder in MANIFESTS.iterdir() if folder.name != "autoscaling")
OLDEST_KUBERNETES = "1.30"
PICTURE = Request("a red circle on the left at sunset", 80, 48, steps=2, guidance=0.0)
KEY = "the-api-key"


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    kubectl = Kubectl(tmp_path_factory.mktemp("home"))
    folders = {layout: MANIFESTS / layout for layout in LAYOUTS} | {"autoscaled": autoscaled_overlay(kubectl.home)}
    return {name: kubectl("kustomize", folder) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def admin(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("control-plane")) as kubectl:
        yield kubectl


def manuals_kustomizations():
    manual = (ROOT / "docs" / "deployment.md").read_text()
    return [yaml.safe_load(text) for text in re.findall(r"```yaml\n([^`]*)", manual)]


def autoscaled_overlay(folder):
    """Write the manual's kustomization for autoscaling."""
    overlay = manuals_kustomizations()[1]
    for key in ("resources", "components"):
        overlay[key] = [os.path.relpath(ROOT / path.removeprefix("../"), folder) for path in overlay[key]]
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
    return folder


def of_kind(text, kind):
    return [found for found in yaml.safe_load_all(text) if found["kind"] == kind]


def misspelt(text):
    return text.replace("readinessProbe", "readynessProbe")


def test_the_manifests_fit_the_strict_schemas(rendered, tmp_path):
    def validate(text):
        (tmp_path / "all.yaml").write_text(text)
        line = [tool("kubernetes-validate"), "--strict", "-k", OLDEST_KUBERNETES, tmp_path / "all.yaml"]
        return subprocess.run(line, capture_output=True, text=True, timeout=TIMEOUT, check=False)

    everything = "---\n".join(rendered.values())
    done = validate(everything)
    # A kind of object that has no schema gives only a warning.
    assert (done.returncode, done.stdout.count(" passed for ")) == (0, len(list(yaml.safe_load_all(everything)))), done
    assert "readynessProbe" in validate(misspelt(rendered["one-gpu"])).stdout


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_api_server_accepts_the_manifests_and_their_pods(admin, rendered, layout):
    kubectl = admin.new_namespace(layout)
    kubectl("apply", "--validate=strict", "--kustomize", MANIFESTS / layout)
    [workload] = of_kind(rendered[layout], "StatefulSet")
    # No pod ever becomes ready here, so all of them are created only if they start in parallel.
    eventually(lambda: len(kubectl.get("pods")["items"]) == workload["spec"]["replicas"])
    refusal = kubectl.attempt("apply", "--validate=strict", "--filename=-", stdin=misspelt(rendered[layout]))
    assert refusal.returncode != 0
    assert "readynessProbe" in refusal.stderr


def test_one_layout_can_be_applied_over_another(admin):
    kubectl = admin.new_namespace("growing")
    for layout, strategy in [("one-gpu", "RollingUpdate"), ("multi-node", "OnDelete"), ("multi-gpu", "RollingUpdate")]:
        kubectl("apply", "--kustomize", MANIFESTS / layout)
        assert kubectl.get("statefulset", "omni")["spec"]["updateStrategy"]["type"] == strategy


def test_the_autoscalers_choice_outlasts_another_apply(admin, rendered):
    kubectl = admin.new_namespace("autoscaled")
    apply = partial(kubectl, "apply", "--validate=strict", "--filename=-", stdin=rendered["autoscaled"])
    apply()
    autoscaler = kubectl.get("horizontalpodautoscaler", "omni")["spec"]
    assert autoscaler["metrics"][0]["pods"]["target"]["averageValue"] == "8"
    # This goes through the `scale` subresource, as the autoscaler does.
    kubectl("scale", "{kind}/{name}".format(**autoscaler["scaleTargetRef"]), "--replicas=3")
    apply()
    assert kubectl.get("statefulset", "omni")["spec"]["replicas"] == 3
    eventually(lambda: len(kubectl.get("pods")["items"]) == 3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_settings_agree_with_the_pods(rendered, layout):
    [workload], [config] = of_kind(rendered[layout], "StatefulSet"), of_kind(rendered[layout], "ConfigMap")
    settings, pod = config["data"], workload["spec"]["template"]["spec"]
    [container] = pod["containers"]
    nodes, gpus = workload["spec"]["replicas"], container["resources"]["limits"]["nvidia.com/gpu"]
    assert (int(settings.get("OMNI_NNODES", 1)), int(settings.get("OMNI_NUM_GPUS", 1))) == (nodes, nodes * gpus)
    assert not {"OMNI_DATA_PARALLEL_SIZE", "OMNI_USP", "OMNI_RING"} & set(settings), "the links must decide the layout"
    scraped = workload["spec"]["template"]["metadata"]["annotations"]["prometheus.io/port"]
    assert {"name": "http", "containerPort": int(scraped)} in container["ports"]

    pause = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] >= pause + int(settings["OMNI_SHUTDOWN_TIMEOUT"]) + 20

    [name] = [mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == "/dev/shm"]
    [shm] = [volume["emptyDir"] for volume in pod["volumes"] if volume["name"] == name]
    assert shm["medium"] == "Memory"
    assert int(shm["sizeLimit"].removesuffix("Gi")) * 1024 >= 128 * gpus


@pytest.mark.parametrize("layout", LAYOUTS)
def test_others_reach_only_the_api_and_nodes_reach_each_other(rendered, layout):
    [workload] = of_kind(rendered[layout], "StatefulSet")
    template = workload["spec"]["template"]
    ours = {"matchLabels": template["metadata"]["labels"]}
    policies = [policy["spec"] for policy in of_kind(rendered[layout], "NetworkPolicy")]
    assert all(policy["podSelector"] == ours and policy["policyTypes"] == ["Ingress"] for policy in policies)
    api = {"ports": [{"port": port["containerPort"]} for port in template["spec"]["containers"][0]["ports"]]}
    nodes = [{"from": [{"podSelector": ours}]}] if workload["spec"]["replicas"] > 1 else []
    assert [rule for policy in policies for rule in policy["ingress"]] == [api, *nodes]


def documented_overlay(folder):
    """Write the manual's own kustomization, for the demo on the CPU of several nodes."""
    overlay = manuals_kustomizations()[0]
    overlay["resources"] = [os.path.relpath(MANIFESTS / "multi-node", folder)]
    overlay["configMapGenerator"][0]["literals"] = ["OMNI_MODEL=demo", "OMNI_DEVICE=cpu"]
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
    return overlay["namespace"]


def moved(host, address):
    """Give a host a new address, as a new pod has."""
    host.ip("address flush dev eth0")
    host.ip(f"address add {address}/24 dev eth0")
    return replace(host, address=address)


def test_the_pods_of_several_nodes_match_diffusers_and_outlast_each_other(admin, hosts, tmp_path):
    kubectl = admin.new_namespace(documented_overlay(tmp_path))
    kubectl("create", "secret", "generic", "omni", f"--from-literal=api-key={KEY}", "--from-literal=cluster-token=ours")
    kubectl("apply", "--kustomize", tmp_path)
    kubelet, service = Kubelet(kubectl, tmp_path), kubectl.get("service", "omni")
    [port] = [entry["targetPort"] for entry in service["spec"]["ports"] if entry["port"] == 8000]
    [theirs] = Reference(ROOT / "demo" / "checkpoint").pictures(PICTURE)

    def gateway():
        eventually(lambda: all(pod.passes("readiness") for pod in kubelet.pods.values()))
        [pod] = kubelet.endpoints(service)
        return pod

    def order(request=PICTURE, key=KEY):
        return gateway().send(port, "POST", IMAGES, json.dumps(request.body()).encode(), Authorization=f"Bearer {key}")

    def status():
        return receive(kubelet.pods["omni-0"].send(port, "GET", "/v1/status", Authorization=f"Bearer {KEY}")).json()

    def assert_serves(replicas=2):
        eventually(lambda: status()["ready_replicas"] == replicas)
        assert [check for check in pixel_checks(receive(order()).pixels(), theirs) if not check.passed] == []

    def assert_waits(pod):
        eventually(lambda: not pod.passes("readiness"))
        assert pod.passes("liveness")

    with ExitStack() as stack:
        assert_waits(stack.enter_context(kubelet.running("omni-1", hosts[1])))
        stack.enter_context(kubelet.running("omni-0", hosts[0]))
        assert_serves()
        assert receive(order(key="another")).status == 401
        for name, pod in kubelet.pods.items():
            assert [process.uids().real for process in pod.processes()] == [10001] * 5
            assert list((tmp_path / f"cache-{name}").glob("omni/demo-*/model_index.json"))

        # Pod 0 has a whole replica, so it serves on without pod 1. Pod 1 has no gateway, so it can only wait.
        for index, meanwhile in [(1, lambda: assert_serves(1)), (0, lambda: assert_waits(kubelet.pods["omni-1"]))]:
            kubelet.delete(f"omni-{index}")
            meanwhile()
            stack.enter_context(kubelet.running(f"omni-{index}", moved(hosts[index], f"192.0.2.1{index}")))
            assert_serves()

        with frozen(worker for pod in kubelet.pods.values() for worker in pod.processes()[1:]):
            running = order(replace(PICTURE, steps=20))
            eventually(lambda: status()["running"])
            for pod in kubelet.pods.values():
                pod.processes()[0].terminate()
        assert receive(running).status == 200
        assert [pod.sandbox.wait(TIMEOUT) for pod in kubelet.pods.values()] == [0, 0]
