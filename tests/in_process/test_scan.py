"""What the template learns from reading a script."""

import pytest
from support.launching import write_script

from safelaunch.handlers.startup.scan import scan
from safelaunch.messages import Program


@pytest.mark.parametrize(
    "edit",
    [
        "sys.path.insert(0, 'third/party')",
        "sys.path[:0] = [os.path.join(os.path.dirname(__file__), 'third', 'party')]",
        "THIRD = Path(__file__).resolve().parent / 'third'\ndef f(): sys.path.insert(1, str(THIRD / 'party'))",
        "sys.path = [f'{HERE}/third/party'] + sys.path",
        "sys.path.insert(0, os.environ['VENDORED'])",
        "import paths",
    ],
)
def test_the_scan_sees_a_folder_that_goes_first_on_the_path(tmp_path, monkeypatch, edit):
    monkeypatch.setenv("VENDORED", str(tmp_path / "third/party"))
    write_script(tmp_path, "", "third/party/sympy.py")
    write_script(tmp_path, "from sys import path\nfor name in ['third/party']: path.insert(0, name)", "paths.py")
    assert str(tmp_path / "third/party") in scan(Program("script", str(write_script(tmp_path, edit)), ())).folders


def libraries(directory, text):
    return scan(Program("script", str(write_script(directory, text)), ())).libraries


def test_the_scan_sees_the_names_that_a_lazy_package_is_asked_for(tmp_path):
    found = libraries(tmp_path, "import transformers as hf, torch\nfrom trl import SFTTrainer\nhf.Trainer(torch.ones)")
    assert found == ["transformers", "torch", "trl", "trl.SFTTrainer", "transformers.Trainer"]


def test_a_projects_own_datasets_is_read_and_not_preloaded(tmp_path):
    assert libraries(tmp_path, "import datasets") == ["datasets"]
    write_script(tmp_path, "import numpy", "project/datasets.py")
    assert libraries(tmp_path / "project", "import datasets") == ["numpy"]


def test_a_librarys_module_that_is_the_program_is_not_preloaded():
    found = scan(Program("module", "torch.utils.collect_env", ())).libraries
    assert "torch" in found and not [name for name in found if "collect_env" in name]
