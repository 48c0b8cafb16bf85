"""An in-process job whose checkpoints can go through a node's memory."""

from safelaunch import checkpoint as ckpt
from safelaunch import messages as m
from safelaunch.folder_storage import FILE_SYSTEM
from safelaunch.launcher.memory.storing import store_files
from safelaunch.launcher.protocol.held import FilesStored, StoreFiles
from safelaunch.launcher.storage import publish
from safelaunch.launcher.storage.checkpoints import Checkpoint, Checkpoints
from safelaunch.still_files import basis_of


def rescue(job, sequence=1, alone=True):
    """Returns the held checkpoint. Unless `alone`, the ranks take themselves to be on several nodes."""
    plan, writes = job.plan(), {}
    folder = ckpt.Folder.new(job.directory / "checkpoints", plan.step, 0, sequence).path

    def into_memory(holder):
        def write(order):
            recipes = job.held.book.recipes(holder._state.large.pieces, alone)
            order = m.Write(order.directory, order.file, order.serial, order.keys, order.basis, True, recipes)
            writes[holder] = type(holder).write(holder, order)
            return writes[holder]

        return write

    reason, job.reason = job.reason, "failure"
    for rank in job.ranks:
        rank.holder.write = into_memory(rank.holder)
    try:
        manifest = publish.finish(folder, job.write(plan, folder), job.held)
    finally:
        job.reason = reason
        for rank in job.ranks:
            del rank.holder.write
    for written in writes.values():
        job.held.book.learn_written(folder, written, job.held)
    job.latest = folder.name
    return Checkpoint(folder, manifest)


def order_for(held):
    return StoreFiles(str(held.path), held.manifest.files, basis_of(held.manifest))


def write_behind(job, held, storage=FILE_SYSTEM):
    checkpoints = Checkpoints(held.path.parent, print, storage)
    checkpoints.begin_again(held.path)
    assert store_files(job.held, checkpoints.storage, order_for(held)) == FilesStored({})
    checkpoints.publish_held(held, job.held.get(held.path / ckpt.MANIFEST))
    return held.path
