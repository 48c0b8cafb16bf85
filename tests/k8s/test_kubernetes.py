"""The shipped manifests on a real cluster. `support/kubernetes_job.py` says how to name one."""

import json
import shutil

import pytest
import yaml
from support.bucket_runs import assert_no_keys
from support.buckets import BucketServer
from support.kubernetes_job import DEPLOY, Deployment, Namespace, address_for_pods, kubectl
from support.launching import fault, train
from support.multi_node_job import SAMPLES

pytestmark = pytest.mark.kubernetes

SHIPPED = [path.parent for path in sorted(DEPLOY.rglob("kustomization.yaml")) if "components" not in path.parts]


@pytest.fixture
def namespace():
    with Namespace() as made:
        yield made


def ended(pod):
    return pod["status"]["containerStatuses"][0]["state"]["terminated"]


def test_every_manifest_is_admitted_at_the_restricted_level(tmp_path, namespace):
    """Enforcement applies to pods, and a Job only gets a warning. So each pod template is tried as a pod too.

    The GPU overlay is not restricted, for RDMA's sake alone.
    """
    namespace("apply", "--dry-run=server", "--warnings-as-errors", "-k", DEPLOY / "overlays/gpu")
    shutil.copytree(DEPLOY, copy := tmp_path / "k8s")
    (rdma := copy / "components/rdma/kustomization.yaml").write_text(
        rdma.read_text().replace("  - path: locked-memory.yaml\n", "")
    )
    levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
    kubectl("label", "namespace", namespace.name, *levels)
    kubectl("wait", f"--namespace={namespace.name}", "--for=create", "serviceaccount/default")
    runtime = yaml.safe_load((DEPLOY / "kubeflow/runtime.yaml").read_text())
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "kubeflow"}}
    job["spec"] = runtime["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]
    dry = ["apply", "--dry-run=server", "--warnings-as-errors"]
    namespace(*dry, "-f", "-", stdin=json.dumps(job))
    workloads = [job]
    for folder in (copy / folder.relative_to(DEPLOY) for folder in SHIPPED):
        namespace(*dry, "-k", folder)
        workloads += yaml.safe_load_all(kubectl("kustomize", folder).stdout)
    specs = [found["spec"]["template"]["spec"] for found in workloads if found["kind"] in ("Job", "StatefulSet")]
    for spec in specs:
        spec.setdefault("volumes", [{"name": "data", "emptyDir": {}}])
        spec.pop("serviceAccountName", None)  # a dry run has not made it
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
        namespace(*dry, "-f", "-", stdin=json.dumps(pod))
    del pod["spec"]["securityContext"]
    assert "violates PodSecurity" in namespace(*dry, "-f", "-", stdin=json.dumps(pod), check=False).stderr
    assert (len(SHIPPED), len(specs)) == (5, 7)


@pytest.mark.parametrize(("folder", "said"), [("base", "step 1200: loss"), ("overlays/demo", "done: 60 steps")])
def test_it_runs_as_it_is_shipped(tmp_path, namespace, folder, said):
    job = Deployment(namespace, tmp_path, folder)
    assert job.await_job("Complete")["succeeded"] == len(job.pods()) == 2
    assert said in namespace("logs", job.pod(0)).stdout


def test_a_killed_worker_a_deletion_and_evictions_change_nothing(tmp_path, namespace):
    faults = [fault("kill", 1, 4, "forward"), *(fault("wait", None, 4, "early", attempt) for attempt in (1, 2, 3))]
    job = Deployment(namespace, tmp_path, "base", {"samples": SAMPLES, "epochs": 2, "faults": faults})
    disruptions = [lambda: namespace("delete", "pod", job.pod(0)), lambda: job.evict(1), lambda: job.evict(0)]
    for attempt, disrupt in enumerate(disruptions, 1):
        for rank in range(2):
            job.await_note(attempt=attempt, rank=rank, waiting=True)
        if attempt == 1:
            assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in job.pods()] == [0, 0]
            namespace("wait", "--for=condition=Ready", "pod", job.pod(0), job.pod(1))
        disrupt()
    assert job.await_job("Complete")["failed"] == 1  # the deletion; an eviction is not counted
    job.check_training()
    check_weights(job, tmp_path)


def check_weights(job, directory):
    train(directory / "undisturbed", "elastic.py", samples=SAMPLES, epochs=2).succeeded()
    notes = map(json.loads, (directory / "undisturbed/notes.jsonl").read_text().splitlines())
    assert {note.get("weights") for note in notes} == {note.get("weights") for note in job.notes()}


def test_with_a_bucket_it_trains_to_the_end_through_the_deletion_of_every_pod(tmp_path, namespace):
    """First both at once, and then the leader's alone. Each attempt makes three steps, and waits."""
    config = {"samples": SAMPLES, "epochs": 2, "faults": [fault("wait", None, 4, "early", None)]}
    with BucketServer(address=address_for_pods()) as server:
        job = Deployment(namespace, tmp_path, "overlays/bucket", config, place := server.place())
        mark = 0
        for indices in ((0, 1), (0,), ()):
            for rank in range(2):
                job.await_note(after=mark, rank=rank, waiting=True)
            mark = len(job.notes())
            if indices:
                namespace("delete", "pod", *map(job.pod, indices))
        job.open_gate()
        assert job.await_job("Complete")["failed"] == 3
        assert [note["start"] for note in job.notes() if "start" in note] == [0, 0, 3, 3, 6, 6]
        check_weights(job, tmp_path)
        assert any(name.endswith("manifest.json") for name in place.names("my-safelaunch/checkpoints"))
        assert_no_keys(place, job.directory, job.output())
    assert not namespace("get", "persistentvolumeclaims", "-o=name").stdout
    assert {path.name for path in job.directory.iterdir()} == {"gate", "notes.jsonl"}
    assert all({"name": "data", "emptyDir": {}} in pod["spec"]["volumes"] for pod in job.pods())


def test_the_elastic_job_is_scaled_up_and_down(tmp_path, namespace):
    job = Deployment(namespace, tmp_path, "overlays/elastic", {"samples": SAMPLES})
    for pods in (2, 3, 2):
        mark = len(job.notes())
        job.scale(pods)
        job.await_note(after=mark, ranks=pods, done=5)
    (job.directory / "finish").touch()
    assert not job.await_job("Complete").get("failed")
    job.check_training()


def test_a_bug_fails_the_job_after_three_tries_with_its_traceback_in_the_status(tmp_path, namespace):
    job = Deployment(
        namespace, tmp_path, "base", {"samples": SAMPLES, "faults": [fault("exception", 1, 4, "forward", None)]}
    )
    assert {found["reason"] for found in job.await_job("Failed")["conditions"]} == {"PodFailurePolicy"}
    assert {note["attempt"] for note in job.notes()} == {0, 1, 2}
    staying = (pod for pod in job.pods() if "deletionTimestamp" not in pod["metadata"])  # the slower one is deleted
    pod = next(pod for pod in staying if pod["status"]["phase"] == "Failed")
    described = namespace("describe", "pod", pod["metadata"]["name"]).stdout
    for text in ("failed in step 4", 'point("forward", step)', "ValueError: planted at forward", "the third time"):
        assert text in ended(pod)["message"] and text in described


def test_a_pod_that_exceeds_its_memory_is_replaced(tmp_path, namespace):
    faults = [fault("eats_memory", 1, 4, "forward")]
    job = Deployment(namespace, tmp_path, "base", {"samples": SAMPLES, "epochs": 2, "faults": faults})
    assert job.await_job("Complete")["failed"] == 1
    job.check_training()
    assert len(job.pods(0)) == 1 and ended(job.pods(1)[0])["exitCode"] in (75, 137)  # by the version of cgroups
