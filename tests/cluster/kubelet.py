"""What kubelet and a container engine do for a pod's claims, done by hand."""

import json
import os
import shlex
import sys
import tempfile
import urllib.parse
from pathlib import Path

from harness import PATIENCE, wait_until

REGISTRATION = "/pluginregistration.Registration"
DRA = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"


class PrepareError(Exception):
    """The plugin's reason, which kubelet would show as an event of the pod."""


class Kubelet:
    """`folder` stands for the host's root."""

    def __init__(self, folder):
        # Only `make test-cluster` installs it, and every run of pytest imports this file.
        import grpc

        self.grpc, self.messages = grpc, grpc.protos("kubelet_api.proto")
        self.folder, self.registry, self.cdi = folder, folder / "plugins_registry", folder / "cdi"
        self.registry.mkdir()

    def call(self, socket, authority, method, request, answer, timeout=PATIENCE):
        options = [("grpc.default_authority", authority), ("grpc.enable_http_proxy", 0)]
        with self.grpc.insecure_channel(f"unix:{socket}", options) as channel:
            call = channel.unary_unary(method, type(request).SerializeToString, answer.FromString)
            return call(request, timeout=timeout)

    def register(self):
        (socket,) = wait_until(lambda: list(self.registry.iterdir()), "the plugin's socket is there")
        # Kubelet dials the bare path, which Go's gRPC escapes and sends as the authority.
        place = (socket, urllib.parse.quote(str(socket), safe="@"))
        info = self.call(*place, f"{REGISTRATION}/GetInfo", self.messages.Empty(), self.messages.PluginInfo)
        assert (info.type, info.name, info.supported_versions) == ("DRAPlugin", "gpupool.internal", ["v1.DRAPlugin"])
        status = self.messages.RegistrationStatus(plugin_registered=True)
        self.call(*place, f"{REGISTRATION}/NotifyRegistrationStatus", status, self.messages.Empty)
        self.endpoint = info.endpoint

    def _ask(self, method, claim, answer, timeout):
        named = {field: claim["metadata"][field] for field in ("namespace", "name", "uid")}
        request = self.messages.Claims(claims=[named])
        answers = self.call(self.endpoint, "localhost", f"{DRA}/{method}", request, answer, timeout).claims
        assert list(answers) == [named["uid"]]
        if answers[named["uid"]].error:
            raise PrepareError(answers[named["uid"]].error)
        return answers[named["uid"]]

    def prepare(self, claim, timeout=45):
        return list(self._ask("NodePrepareResources", claim, self.messages.AllPrepared, timeout).devices)

    def unprepare(self, claim):
        self._ask("NodeUnprepareResources", claim, self.messages.AllUnprepared, PATIENCE)

    def edits(self, devices):
        """What the specs say for these devices: each spec's own edits once, and each device's."""
        known = {}
        for spec in (json.loads(path.read_text()) for path in self.cdi.glob("*.json")):
            known |= {f"{spec['kind']}={device['name']}": (spec, device) for device in spec["devices"]}
        edits = []
        for name in (name for device in devices for name in device.cdi_ids):
            edits += [it["containerEdits"] for it in known[name] if it["containerEdits"] not in edits]
        return edits

    def container(self, devices):
        """The words that run a command, which follows them, with only the specs' variables and mounts."""
        edits = self.edits(devices)
        script = []
        for mount in (mount for edit in edits for mount in edit.get("mounts", ())):
            place = Path(mount["containerPath"])
            parent = next(folder for folder in place.parents if folder.exists())
            layer = Path(tempfile.mkdtemp(dir=self.folder))
            (layer / place.relative_to(parent)).mkdir(parents=True)
            script.append(
                shlex.join(("mount", "-t", "overlay", "-o", f"lowerdir={layer}:{parent}", "none", str(parent)))
            )
            script.append(shlex.join(("mount", "-o", ",".join(mount["options"]), mount["hostPath"], str(place))))
        unshare = ("unshare", "--mount", *(("--map-root-user",) if os.geteuid() else ()))
        image = (f"PATH={Path(sys.executable).parent}:/usr/bin:/bin", f"HOME={self.folder}")
        variables = (variable for edit in edits for variable in edit.get("env", ()))
        return (*unshare, "sh", "-ec", "\n".join((*script, 'exec "$@"')), "sh", "env", "-i", *image, *variables)
