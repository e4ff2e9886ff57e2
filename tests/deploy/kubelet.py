"""Runs the pods that the control plane made, as a kubelet and the cluster's DNS would.

A pod has its own network, process ids and root. Of this machine it sees only /usr and the binary, and everything else
comes from its spec: the command, variables, user, volumes and probes. Resources and network policies are not applied.
"""

import base64
import http.client
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.deploy.control_plane import Kubectl, Object
from tests.deploy.tools import tool
from tests.network import Host
from tests.process import TIMEOUT, eventually, receive
from tests.reference.launcher import BINARY


@dataclass(frozen=True)
class Pod:
    """A pod that has been started."""

    manifest: Object
    host: Host
    sandbox: subprocess.Popen[bytes]

    @property
    def container(self) -> Object:
        """The spec of its only container."""
        return self.manifest["spec"]["containers"][0]

    def send(
        self, port: str, method: str, path: str, body: bytes | None = None, **headers: str
    ) -> http.client.HTTPConnection:
        """Send a request to the pod's address and named port, leaving its reply to `receive`."""
        [number] = [entry["containerPort"] for entry in self.container["ports"] if entry["name"] == port]
        connection = http.client.HTTPConnection(self.host.address, number, timeout=TIMEOUT)
        with self.host.entered():
            connection.request(method, path, body, headers)
        return connection

    def passes(self, kind: str) -> bool:
        """Try its `startup`, `readiness` or `liveness` probe once."""
        assert self.sandbox.poll() is None, f"{self.manifest['metadata']['name']} has exited"
        probe = self.container[f"{kind}Probe"]["httpGet"]
        try:
            return 200 <= receive(self.send(probe["port"], "GET", probe["path"])).status < 400
        except ConnectionError:
            return False

    def processes(self) -> list[psutil.Process]:
        """Return its process 1, and then the others."""
        return psutil.Process(self.sandbox.pid).children(recursive=True)

    def kill(self) -> None:
        """End all its processes without warning."""
        if self.sandbox.poll() is None:
            with suppress(psutil.NoSuchProcess):
                (self.processes() or [self.sandbox])[0].kill()
        self.sandbox.wait(TIMEOUT)


class Kubelet:
    """Runs the pods of one namespace, and keeps their volumes and logs in `folder`."""

    def __init__(self, kubectl: Kubectl, folder: Path) -> None:
        self.kubectl, self.folder = kubectl, folder
        self.pods: dict[str, Pod] = {}
        (folder / "etc").mkdir()
        (folder / "etc" / "nsswitch.conf").write_text("hosts: files\n")

    @contextmanager
    def running(self, name: str, host: Host) -> Iterator[Pod]:
        """Wait for the controller to make a pod, start it, and wait for its start-up probe."""
        eventually(lambda: self.kubectl("get", "pod", name, "--ignore-not-found"))
        manifest = self.kubectl.get("pod", name)
        log = self.folder / f"{manifest['metadata']['uid']}.log"
        line, variables = self._sandbox(manifest), self._variables(manifest)
        [container] = manifest["spec"]["containers"]
        for word in container["command"] + container.get("args", []):
            line.append(re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], word))
        with host.entered(), log.open("wb") as output:
            sandbox = subprocess.Popen(line, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        pod = self.pods[name] = Pod(manifest, host, sandbox)
        try:
            eventually(lambda: pod.passes("startup"))
            self._publish_names()
            yield pod
        except Exception as error:
            error.add_note(f"The log of {name}:\n{log.read_text()[-4000:]}")
            raise
        finally:
            pod.kill()

    def delete(self, name: str) -> None:
        """Kill a pod and remove it, so that the controller makes another."""
        self.pods.pop(name).kill()
        self.kubectl("delete", "pod", name, "--wait=false")

    def endpoints(self, service: Object) -> list[Pod]:
        """Return the pods that a Service leads to now."""
        selector, always = service["spec"]["selector"].items(), service["spec"].get("publishNotReadyAddresses")
        chosen = [pod for pod in self.pods.values() if selector <= pod.manifest["metadata"]["labels"].items()]
        return [pod for pod in chosen if always or pod.passes("readiness")]

    def _publish_names(self) -> None:
        records = [
            f"{pod.host.address} {pod.manifest['spec']['hostname']}.{service['metadata']['name']}\n"
            for service in self.kubectl.get("services")["items"]
            if service["spec"]["clusterIP"] == "None"
            for pod in self.endpoints(service)
            if pod.manifest["spec"]["subdomain"] == service["metadata"]["name"]
        ]
        (self.folder / "etc" / "hosts").write_text("".join(records))

    def _variables(self, manifest: Object) -> dict[str, str]:
        [container] = manifest["spec"]["containers"]
        variables = {"PATH": "/opt/bin"}
        for source in container["envFrom"]:
            variables |= self.kubectl.get("configmap", source["configMapRef"]["name"])["data"]
        for entry in container["env"]:
            match entry:
                case {"value": value}:
                    variables[entry["name"]] = value
                case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                    label = path.removeprefix("metadata.labels['").removesuffix("']")
                    variables[entry["name"]] = manifest["metadata"]["labels"][label]
                case {"valueFrom": {"secretKeyRef": reference}}:
                    data = self.kubectl.get("secret", reference["name"])["data"]
                    if reference["key"] in data or not reference.get("optional"):
                        variables[entry["name"]] = base64.b64decode(data[reference["key"]]).decode()
                case _:
                    raise NotImplementedError(entry)
        return variables

    def _sandbox(self, manifest: Object) -> list[str | Path]:
        """Return the words that go before the container's command."""
        spec, [container] = manifest["spec"], manifest["spec"]["containers"]
        security = spec["securityContext"]
        line = [tool("bwrap"), "--unshare-pid", "--as-pid-1", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]
        for system in ("/usr", "/lib", "/lib64"):
            line += ["--ro-bind-try", system, system]
        line += ["--ro-bind", self.folder / "etc", "/etc", "--dir", "/opt/bin"]
        line += ["--ro-bind", BINARY, "/opt/bin/omni-launch"]
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in container["volumeMounts"]:
            claim = volumes[mount["name"]].get("persistentVolumeClaim")
            folder = self.folder / (claim["claimName"] if claim else f"{manifest['metadata']['uid']}-{mount['name']}")
            folder.mkdir(exist_ok=True)
            os.chown(folder, 0, security["fsGroup"])
            folder.chmod(0o770)
            line += ["--bind", folder, mount["mountPath"]]
        if container["securityContext"]["readOnlyRootFilesystem"]:
            line += ["--remount-ro", "/"]
        user = [f"--reuid={security['runAsUser']}", f"--regid={security['runAsGroup']}"]
        return [*line, tool("setpriv"), *user, f"--groups={security['fsGroup']}", "--pdeathsig=KILL"]
