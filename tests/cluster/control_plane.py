"""Kubernetes' real control plane on loopback, which lives for the length of a `with` block. It has no kubelet."""

import contextlib
import http.client
import json
import os
import secrets
import ssl
import subprocess
from pathlib import Path

import pytest
from slurm import free_ports

from harness import PATIENCE, Background, wait_until

PROGRAMS = "GPUPOOL_TEST_KUBERNETES"
NODE = "no-gpu"
CONTROLLERS = ("resourceclaim", "serviceaccount", "garbage-collector", "deployment", "replicaset", "daemonset")


class RefusedError(Exception):
    """The API server's answer to a request that failed."""


class ControlPlane(contextlib.ExitStack):
    """It has one Node, which has no GPU. Its state is under `folder`."""

    def __init__(self, folder):
        super().__init__()
        if PROGRAMS not in os.environ:
            pytest.fail(f"{PROGRAMS} must name the folder of Kubernetes' programs; use `make test-cluster`")
        self.programs, self.folder = Path(os.environ[PROGRAMS]), folder
        self.token = secrets.token_hex()
        self.authority = folder / "apiserver.crt"

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.port, *ports = free_ports(3)
            etcd, peer = (f"http://127.0.0.1:{port}" for port in ports)
            self._start(
                "etcd",
                data_dir=self.folder / "etcd",
                listen_client_urls=etcd,
                advertise_client_urls=etcd,
                listen_peer_urls=peer,
                initial_advertise_peer_urls=peer,
                initial_cluster=f"default={peer}",
            )
            key, tokens = self.folder / "accounts.key", self.folder / "tokens.csv"
            subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
            tokens.write_text(f"{self.token},admin,admin,system:masters\n")
            self._start(
                "kube-apiserver",
                etcd_servers=etcd,
                bind_address="127.0.0.1",
                advertise_address="127.0.0.1",
                endpoint_reconciler_type="none",
                secure_port=self.port,
                cert_dir=self.folder,
                token_auth_file=tokens,
                authorization_mode="RBAC",
                service_cluster_ip_range="192.0.2.0/24",
                service_account_issuer="test",
                service_account_key_file=key,
                service_account_signing_key_file=key,
                # No kubelet will report that the Node is ready.
                disable_admission_plugins="TaintNodesByCondition",
            )
            wait_until(self._is_ready, "the API server is ready")
            self.admin = self._kubeconfig("admin", self.token, "default")
            alone = {"kubeconfig": self.admin, "secure_port": 0, "leader_elect": "false"}
            self._start("kube-scheduler", **alone)
            self._start(
                "kube-controller-manager", controllers=",".join(f"{c}-controller" for c in CONTROLLERS), **alone
            )
            room = {"cpu": "8", "memory": "8Gi", "pods": "100"}
            metadata = {"name": NODE, "labels": {"kubernetes.io/os": "linux"}}
            self.call("POST", "/api/v1/nodes", {"metadata": metadata, "status": {"capacity": room}})
            wait_until(lambda: self.items("/api/v1/namespaces/default/serviceaccounts"), "pods can be made")
            on_failure.pop_all()
        return self

    def _start(self, program, **flags):
        words = (f"--{name.replace('_', '-')}={value}" for name, value in flags.items())
        self.enter_context(Background("env", "-i", self.programs / program, *words))

    def _is_ready(self):
        with contextlib.suppress(OSError, RefusedError):
            return self.call("GET", "/readyz") == "ok"
        return False

    def _kubeconfig(self, name, token, namespace):
        server = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": str(self.authority)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": name, "namespace": namespace}}],
            "current-context": "test",
        }
        path = self.folder / f"{name}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def token_of(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": {}})["status"]["token"]

    def kubeconfig_of(self, namespace, account):
        """It has only the rights of that service account."""
        return self._kubeconfig(account, self.token_of(namespace, account), namespace)

    def call(self, method, path, body=None, token=None):
        context = ssl.create_default_context(cafile=self.authority)
        headers = {"Authorization": f"Bearer {token or self.token}", "Content-Type": "application/json"}
        connection = http.client.HTTPSConnection("127.0.0.1", self.port, context=context, timeout=PATIENCE)
        with contextlib.closing(connection):
            connection.request(method, path, body if isinstance(body, bytes) else body and json.dumps(body), headers)
            answer = connection.getresponse()
            text = answer.read().decode(errors="replace")
        if answer.status >= 300:
            raise RefusedError(f"{answer.status} {text}")
        return json.loads(text) if answer.getheader("Content-Type") == "application/json" else text

    def items(self, path):
        return self.call("GET", path)["items"]

    def shell(self, script, cwd, **variables):
        """Run commands whose `kubectl` is this cluster's admin."""
        env = {"PATH": f"{self.programs}:/usr/bin:/bin", "KUBECONFIG": self.admin, "HOME": self.folder} | variables
        options = {"env": env, "cwd": cwd, "capture_output": True, "text": True, "timeout": PATIENCE}
        result = subprocess.run(["sh", "-ec", script], **options)
        assert result.returncode == 0 and "Warning" not in result.stderr, result.stdout + result.stderr
        return result.stdout
