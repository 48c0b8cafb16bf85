"""Has tests that were written for a folder named `run` use a bucket, and looks for keys in all that a job leaves."""

import dataclasses
import hashlib
import shutil

from .launching import RunningLauncher

SHORT_LEASE = {"SAFELAUNCH_LEASE_SECONDS": "3"}  # which the launch after a killed agent waits out


def objects(place):
    return {name: place.read(name) for name in place.names()}


def download(place, folder):
    for name, data in (found := objects(place)).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return found


def assert_no_keys(place, directory, *texts):
    """Neither in these texts, nor in the job's directory, which has its console and logs, nor in any object."""
    files = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    for name, data in {**files, **objects(place), **dict(enumerate(map(str.encode, texts)))}.items():
        assert place.key.encode() not in data and place.secret.encode() not in data, name


def redirect(monkeypatch, bucket):
    """Between launches the folder is a copy of the bucket's objects, and what a test does to it is done to them.

    While a job runs there is no such folder, so the job cannot have used it.
    """
    start, wait = RunningLauncher.__init__, RunningLauncher.wait
    copied = {}

    def place_of(directory):
        return dataclasses.replace(bucket, prefix=f"{bucket.prefix}-{hashlib.sha256(bytes(directory)).hexdigest()[:8]}")

    def upload(place, folder):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        before = copied.pop(place, {})
        for name in before.keys() - files.keys():
            place.client().delete(name)
        for name in (name for name, data in files.items() if before.get(name) != data):
            place.client().put(name, files[name])
        shutil.rmtree(folder, ignore_errors=True)

    def start_on_bucket(self, directory, arguments, launcher="safelaunch", env=None, **options):
        self.place = place = place_of(directory)
        upload(place, directory / "run")
        named = {"run": place.url, "--run-dir=run": f"--run-dir={place.url}"}
        arguments = [named.get(argument, argument) for argument in arguments]
        start(self, directory, arguments, launcher, {**place.env, **SHORT_LEASE, **(env or {})}, **options)

    def wait_and_download(self):
        result = wait(self)
        assert not list(self.directory.glob("s3:*")) and (self.place in copied or not result.run_dir.exists())
        copied[self.place] = download(self.place, result.run_dir)
        assert_no_keys(self.place, self.directory, result.stdout)
        return dataclasses.replace(result, stderr=result.stderr.replace(self.place.url, str(result.run_dir)))

    monkeypatch.setattr(RunningLauncher, "__init__", start_on_bucket)
    monkeypatch.setattr(RunningLauncher, "wait", wait_and_download)
