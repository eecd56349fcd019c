"""A pool and a Kubernetes cluster with gpupool's driver, installed by the commands of docs/kubernetes.md."""

import base64
import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from control_plane import ControlPlane
from kubelet import Kubelet

from harness import PUPPET, Background, blocks, wait_until
from pools import Pool

DRIVER = "gpupool.internal"
PODS = "/api/v1/namespaces/default/pods"
CLAIMS = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
SLICES = "/apis/resource.k8s.io/v1/resourceslices"
SECRETS = "/api/v1/namespaces/gpupool-leases/secrets"
ELECTION = "/apis/coordination.k8s.io/v1/namespaces/gpupool/leases/gpupool-controller"
USER = "kubernetes"


def request(count=1, name="gpus", of="gpupool", where=None):
    """`where` is a condition on a device's attributes, such as `node == "a"`."""
    selectors = [{"cel": {"expression": f'device.attributes["{DRIVER}"].{where}'}}] if where else []
    return {"name": name, "exactly": {"deviceClassName": of, "count": count, "selectors": selectors}}


def lay_out_the_image(root, target, folder):
    """Stage the Dockerfile's packages as they are built in `target`, from only the files that it gets. Return `bin`."""
    source = folder / "source"
    source.mkdir(parents=True)
    for pattern in re.findall("^!(.+)", (root / "kubernetes/Dockerfile.dockerignore").read_text(), re.MULTILINE):
        for path in root.glob(pattern):
            (shutil.copytree if path.is_dir() else shutil.copy)(path, source / path.name)
    packages = re.search('packages="(.+?)"', (root / "kubernetes/Dockerfile").read_text())[1].split()
    flags = ("--no-build", f"--prefix={folder}", *(f"--package={package}" for package in packages))
    env = os.environ | {"CARGO_TARGET_DIR": str(target)}
    subprocess.run([sys.executable, source / "scripts/stage.py", *flags], env=env, check=True)
    return folder / "bin"


class Site(contextlib.ExitStack):
    """The pool's nodes gpu2 and gpu3 are reserved for the cluster, and gpu1 is not."""

    def __init__(self, gpupool, root, target, folder):
        super().__init__()
        self.gpupool, self.root, self.folder = gpupool, root, folder
        self.image = lay_out_the_image(root, target, folder / "image")
        self.jobs = contextlib.ExitStack()

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.pool = self.enter_context(Pool(self.gpupool, self.folder))
            sizes = {"gpu1": 1, "gpu2": 2, "gpu3": 1}
            self.nodes = {name: self.pool.add_node(name, "--soft", size) for name, size in sizes.items()}
            (self.folder / "cluster").mkdir()
            self.cluster = self.enter_context(ControlPlane(self.folder / "cluster"))
            (self.folder / "kubernetes").symlink_to(self.root / "kubernetes")
            on_the_pool, on_the_cluster = blocks(self.root / "docs/kubernetes.md", "sh")
            admin = {"GPUPOOL_URL": self.pool.url, "GPUPOOL_TOKEN": self.pool.admin_token}
            self.cluster.shell(f"PATH={self.gpupool.parent}:$PATH\n{on_the_pool}", self.folder, **admin)
            self.cluster.shell(on_the_cluster, self.folder, IMAGE="gpupool.test/image", POOL=self.pool.url)
            # pytest's own folders are too deep for a socket's name.
            self.kubelet = Kubelet(Path(self.enter_context(tempfile.TemporaryDirectory())))
            self.callback(self.jobs.close)
            self.start_plugin()
            self.controller = self.start_controller("first")
            on_failure.pop_all()
        return self

    def _start(self, workload, *flags):
        """Run the container of one of the manifests' workloads: its command, variables and service account."""
        pod = self.cluster.call("GET", f"/apis/apps/v1/namespaces/gpupool/{workload}")["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        variables = {"KUBECONFIG": self.cluster.kubeconfig_of("gpupool", pod["serviceAccountName"])}
        for source in container.get("envFrom", ()):
            secret = self.cluster.call("GET", f"/api/v1/namespaces/gpupool/secrets/{source['secretRef']['name']}")
            variables |= {name: base64.b64decode(value).decode() for name, value in secret["data"].items()}
        variables = (f"{name}={value}" for name, value in variables.items())
        command = ("env", "-i", f"PATH={self.image}", *variables, *container["command"], *flags)
        return self.enter_context(Background(*command))

    def start_controller(self, name):
        return self._start("deployments/controller", "--name", name)

    def start_plugin(self):
        folders = ("--kubelet-dir", self.kubelet.folder, "--cdi-dir", self.kubelet.cdi)
        self.plugin = self._start("daemonsets/plugin", *folders)
        wait_until(lambda: "serving" in self.plugin.stderr() or self.plugin.process.poll(), "the plugin has started")
        self.kubelet.register()

    def leader(self):
        return self.cluster.call("GET", ELECTION)["spec"].get("holderIdentity")

    def published(self):
        """Each device's attributes, by its name."""
        devices = (device for it in self.cluster.items(SLICES) for device in it["spec"]["devices"])
        return {it["name"]: {name: kind.popitem()[1] for name, kind in it["attributes"].items()} for it in devices}

    def wait_for_devices(self, *expected):
        """Each is NODE/INDEX."""

        def places():
            return sorted(f"{device['node']}/{device['index']}" for device in self.published().values())

        wait_until(lambda: places() == sorted(expected), f"the published devices are {expected}")

    def submit(self, name, *requests, **parameters):
        """Make a claim and a pod that uses it, both of this name."""
        parameters = {"apiVersion": f"{DRIVER}/v1", "kind": "Parameters"} | parameters
        devices = {
            "requests": requests or [request()],
            "config": [{"opaque": {"driver": DRIVER, "parameters": parameters}}],
        }
        self.cluster.call("POST", CLAIMS, {"metadata": {"name": name}, "spec": {"devices": devices}})
        container = {"name": "main", "image": "any", "resources": {"claims": [{"name": "gpus"}]}}
        spec = {"containers": [container], "resourceClaims": [{"name": "gpus", "resourceClaimName": name}]}
        self.cluster.call("POST", PODS, {"metadata": {"name": name}, "spec": spec})

    def pod(self, name):
        return self.cluster.call("GET", f"{PODS}/{name}")

    def claim(self, name):
        return self.cluster.call("GET", f"{CLAIMS}/{name}")

    def bound(self, name):
        """The claim of a pod, once the scheduler has given the pod a node."""
        wait_until(lambda: self.pod(name)["spec"].get("nodeName"), f"{name} is bound")
        made = self.pod(name)["status"].get("resourceClaimStatuses")
        return self.claim(made[0]["resourceClaimName"] if made else name)

    def prepare(self, name):
        return self.kubelet.prepare(self.bound(name))

    def puppet(self, devices):
        return self.jobs.enter_context(Background(*self.kubelet.container(devices), *PUPPET))

    def remove(self, name):
        """Delete a pod and its claim."""
        self.kubelet.unprepare(self.claim(name))
        self.cluster.call("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")
        self.cluster.call("DELETE", f"{CLAIMS}/{name}")

    def leases(self):
        """The cluster's leases, waiting ones too, by their claims' names."""
        status = self.pool.status()
        leases = [lease for lease in status["leases"] + status["queue"] if lease["user"] == USER]
        named = {lease["name"].removeprefix("default/").partition("#")[0]: lease for lease in leases}
        assert len(named) == len(leases)
        return named

    def event(self, claim, reason):
        """The text of an event of the claim, as `kubectl describe` finds it."""
        path = f"/api/v1/namespaces/default/events?fieldSelector=reason={reason},involvedObject.uid="
        uid = self.claim(claim)["metadata"]["uid"]
        return wait_until(lambda: self.cluster.items(path + uid), f"{claim} has an event {reason}")[0]["message"]

    def clear(self):
        """Delete every pod and claim, and see that nothing is left of them."""
        self.jobs.close()
        for claim in self.cluster.items(CLAIMS):
            self.kubelet.unprepare(claim)
        self.cluster.call("DELETE", f"{PODS}?gracePeriodSeconds=0")
        self.cluster.call("DELETE", CLAIMS)
        wait_until(lambda: not self.cluster.items(CLAIMS), "every claim has gone")
        wait_until(lambda: not self.leases() and not self.cluster.items(SECRETS), "every lease has gone")
        assert not list(self.kubelet.cdi.iterdir())
