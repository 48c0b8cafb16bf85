"""Deploys the shipped manifests to the cluster that SAFELAUNCH_TEST_KUBECONFIG names, and to no other.

The pods' shared volume is a folder of this machine, so the cluster's node must have it at the same path. Without
SAFELAUNCH_TEST_IMAGE, the image is an empty one, with this machine's programs mounted into it.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.launching import ROOT, SCRIPTS
from support.multi_node_job import Notes
from support.network import need

DEPLOY = ROOT / "deploy/k8s"
IMAGE = os.environ.get("SAFELAUNCH_TEST_IMAGE")
PATIENCE = 240  # Kubernetes doubles its delay before each replacement of a pod


def kubectl(*arguments, stdin=None, check=True):
    if not (config := os.environ.get("SAFELAUNCH_TEST_KUBECONFIG")):
        (pytest.fail if os.environ.get("SAFELAUNCH_NO_SKIP") else pytest.skip)("SAFELAUNCH_TEST_KUBECONFIG is not set")
    need("kubectl")
    command = ["kubectl", f"--kubeconfig={config}", *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=PATIENCE + 30)
    assert not (check and done.returncode), done.stderr
    return done


def address_for_pods():
    """Where the pods reach this machine."""
    path = '{.items[0].status.addresses[?(@.type=="InternalIP")].address}'
    return os.environ.get("SAFELAUNCH_TEST_ADDRESS") or kubectl("get", "nodes", f"-o=jsonpath={path}").stdout.split()[0]


class Namespace:
    def __enter__(self):
        self.name = f"safelaunch-test-{secrets.token_hex(4)}"
        kubectl("create", "namespace", self.name)
        return self

    def __call__(self, *arguments, **options):
        return kubectl(f"--namespace={self.name}", *arguments, **options)

    def __exit__(self, *exception):
        self("delete", "jobs,statefulsets", "--all", "--wait=false")
        self("delete", "pods", "--all", "--grace-period=1", "--wait=false")
        kubectl("delete", "namespace", self.name, "--wait=false")


def _stand_in_image(kind, container, volumes, mounts=()):
    """A patch for the image and the volumes, and for nothing else."""
    places = (
        {} if IMAGE else {path: path for path in ("/usr", "/etc/ssl/certs", sys.base_prefix, sys.prefix, str(ROOT))}
    )
    places |= {} if IMAGE else {"/app/examples": str(ROOT / "examples")}
    mounts = [*mounts, *({"name": f"image-{n}", "mountPath": path, "readOnly": True} for n, path in enumerate(places))]
    volumes = [
        *volumes,
        *({"name": f"image-{n}", "hostPath": {"path": path}} for n, path in enumerate(places.values())),
    ]
    path = [] if IMAGE else [{"name": "PATH", "value": f"{sys.prefix}/bin:/usr/bin"}]
    fields = {"name": container, "image": IMAGE or "localhost/base:lab", "env": path, "volumeMounts": mounts}
    spec = {"template": {"spec": {"containers": [fields], "volumes": volumes}}}
    if kind == "StatefulSet":
        spec["volumeClaimTemplates"] = []
    patch = {"apiVersion": "v1", "kind": kind, "metadata": {"name": "any"}, "spec": spec}
    patch["apiVersion"] = "batch/v1" if kind == "Job" else "apps/v1"
    return {"target": {"kind": kind}, "patch": json.dumps(patch)}


class Deployment(Notes):
    """With a `config`, the script's volume holds `scripts/elastic.py`. The names get a prefix, as a user's may.

    With the `place` of a bucket, the pods keep their own `/data`, and share a folder only for the script's notes.
    """

    def __init__(self, namespace, directory, kustomization, config=None, place=None):
        if not IMAGE and "kind: StatefulSet" in kubectl("kustomize", DEPLOY / kustomization).stdout:
            need("etcd")  # the stand-in image borrows this machine's, and without one the pods would wait for ever
        self.kubectl, overlay = namespace, directory / "overlay"
        super().__init__(directory / "data", run="my-safelaunch", patience=PATIENCE)
        overlay.mkdir()
        shared = "data" if place is None else "notes"
        data = {"name": shared, "persistentVolumeClaim": None, "hostPath": {"path": str(self.directory)}}
        document = {
            "namePrefix": "my-",
            "resources": [os.path.relpath(DEPLOY / kustomization, overlay)],
            "patches": [
                _stand_in_image("Job", "trainer", [data], [{"name": shared, "mountPath": f"/{shared}"}]),
                _stand_in_image("StatefulSet", "etcd", [{"name": "data", "emptyDir": {}}]),
            ],
        }
        if config is not None:
            arguments = json.dumps({"out": f"/{shared}", **config})
            (overlay / "train.py").write_text(f"import sys\nsys.argv[1:] = [{arguments!r}]\nimport elastic\n")
            files = [
                "train.py",
                *(Path(shutil.copy(SCRIPTS / name, overlay)).name for name in ("elastic.py", "planted.py")),
            ]
            document["configMapGenerator"] = [{"name": "safelaunch-script", "behavior": "replace", "files": files}]
        if place is not None:
            settings = [f"RUNS={place.url}", f"AWS_ENDPOINT_URL={place.endpoint}"]
            keys = [f"AWS_ACCESS_KEY_ID={place.key}", f"AWS_SECRET_ACCESS_KEY={place.secret}"]
            document.setdefault("configMapGenerator", [])
            document["configMapGenerator"] += [{"name": "safelaunch-bucket", "behavior": "merge", "literals": settings}]
            document["secretGenerator"] = [{"name": "safelaunch-bucket-keys", "literals": keys}]
            # Without the Secret the client would look for an identity, so a test's pods must not start.
            optional = {"op": "replace", "path": "/spec/template/spec/containers/0/envFrom/1/secretRef/optional"}
            document["patches"] += [{"target": {"kind": "Job"}, "patch": json.dumps([{**optional, "value": False}])}]
        (overlay / "kustomization.yaml").write_text(json.dumps(document))
        for path in (self.directory, *self.directory.iterdir()):
            path.chmod(0o777)
        self.kubectl("apply", "-k", overlay)

    def output(self):
        logs = self.kubectl("logs", "-l", "app.kubernetes.io/component=trainer", "--prefix", "--tail=60", check=False)
        return self.kubectl("get", "pods").stdout + logs.stdout + self.kubectl("get", "events").stdout[-2000:]

    def pods(self, index=None):
        """Oldest first."""
        selector = "app.kubernetes.io/component=trainer"
        selector += "" if index is None else f",batch.kubernetes.io/job-completion-index={index}"
        found = json.loads(self.kubectl("get", "pods", "-l", selector, "-o", "json").stdout)["items"]
        return sorted(found, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def pod(self, index):
        return self.pods(index)[-1]["metadata"]["name"]

    def evict(self, index):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": (name := self.pod(index))}}
        path = f"/api/v1/namespaces/{self.kubectl.name}/pods/{name}/eviction"
        self.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(body))

    def scale(self, pods):
        self.kubectl(
            "patch", "job/my-safelaunch", "-p", json.dumps({"spec": {"parallelism": pods, "completions": pods}})
        )

    def await_job(self, condition):
        done = self.kubectl(
            "wait", "job/my-safelaunch", f"--for=condition={condition}", f"--timeout={PATIENCE}s", check=False
        )
        assert not done.returncode, self.output()
        return json.loads(self.kubectl("get", "job/my-safelaunch", "-o", "json").stdout)["status"]
