"""A pinned process loads its revision's source, or leaves a reason to doubt it. These import no torch."""

import shutil
import subprocess
from importlib.machinery import EXTENSION_SUFFIXES

import pytest
from repository import Repo, write
from support import python

from difftest.results.records import ImplInfo, Run
from difftest.tools.gate.git import Repository
from difftest.tools.gate.side import Side

EXTENSION = EXTENSION_SUFFIXES[0]
OURS, THEIRS = "WHOSE = 'revision'", "WHOSE = 'stale'"
# As setuptools writes one for an editable install.
FINDER = """
import sys, importlib.util
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {!r}) if name == "pkg" else None
sys.meta_path.append(Finder)
"""
FALLS_BACK = "try:\n    from . import _C\nexcept ImportError:\n    pass\n"


@pytest.fixture
def repo(tmp_path, monkeypatch):
    made = Repo(tmp_path / "repo")
    monkeypatch.chdir(made.root)
    return made


@pytest.fixture
def installed(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    return folder


def pinned(script, *path, before="", elsewhere=()):
    """What the script prints when it is pinned to HEAD, and the doubts that it leaves."""
    repository = Repository.here()
    with repository.scratch() as scratch:
        side = Side("head", repository, repository.check_out("HEAD", scratch / "tree/repo"), elsewhere)
        start = (
            f"import sys\nsys.path += {list(map(str, path))}\n{before}\nfrom difftest.adapter import pin\n"
        )
        start += "pin.install()\npin.log_as(pin.Spec('mine', 'pkg:f', None, True))\n"
        done = python("-P", "-B", "-c", start + script, **side.variables)
        run = Run("", "cpu", {}, [ImplInfo("mine", "mine", True)])
        side.attest(run)
    return (done.stdout + done.stderr).strip().rpartition("\n")[2], " ".join(run.doubts)


def commit_then_edit(repo, *names):
    repo.commit("Start", dict.fromkeys(names, OURS))
    write(repo.root, dict.fromkeys(names, THEIRS))


def test_a_path_entry_is_redirected(repo):
    commit_then_edit(repo, "src/pkg/__init__.py", "src/pkg/core.py")
    assert pinned("from pkg import core; print(core.WHOSE)", repo.root / "src") == ("revision", "")


def test_a_path_entry_that_the_kernel_adds_is_redirected(repo):
    commit_then_edit(repo, "tools/space/helper.py")
    script = f"sys.path.insert(0, '{repo.root}/tools'); from space import helper; print(helper.WHOSE)"
    assert pinned(script) == ("revision", "")


def test_an_editable_finder_is_redirected_even_under_another_name(repo):
    commit_then_edit(repo, "kernels/__init__.py", "kernels/core.py")
    finder = FINDER.format(str(repo.root / "kernels/__init__.py"))
    assert pinned("import pkg.core; print(pkg.core.WHOSE)", before=finder) == ("revision", "")


def test_a_tree_of_links_to_the_checkout_is_redirected(repo, installed):
    commit_then_edit(repo, "deep/down/kernel.py")
    (installed / "alias.py").symlink_to(repo.root / "deep/down/kernel.py")
    assert pinned("import alias; print(alias.WHOSE)", installed) == ("revision", "")


@pytest.mark.parametrize("folder", ["pkg", "src/pkg", "projects/one/code/pkg"])
def test_an_installed_copy_is_redirected(repo, installed, folder):
    commit_then_edit(repo, f"{folder}/__init__.py", f"{folder}/core.py")
    write(installed, {"pkg/__init__.py": THEIRS, "pkg/core.py": THEIRS})
    assert pinned("import pkg.core; print(pkg.WHOSE, pkg.core.WHOSE)", installed) == ("revision revision", "")


def test_a_folder_of_tests_does_not_replace_the_package_of_its_name(repo, installed):
    commit_then_edit(repo, "tests/pkg/__init__.py", "tests/pkg/test_it.py", "mine.py")
    write(installed, {"pkg/__init__.py": THEIRS, "pkg/core.py": THEIRS})
    assert pinned("import mine, pkg; print(pkg.WHOSE)", installed, repo.root) == ("stale", "")


def test_an_installed_copy_does_not_stand_in_for_what_the_revision_deleted(repo, installed):
    repo.commit("Start")
    write(installed, {"helper.py": THEIRS})
    printed, _ = pinned("import helper", installed, elsewhere=["src/helper.py"])
    assert printed == "ModuleNotFoundError: this revision has no module named 'helper'"


def test_an_environment_inside_the_checkout_is_not_the_repository(repo):
    commit_then_edit(repo, "mine.py")
    write(repo.root, {".venv/lib/other.py": THEIRS})
    found = pinned(
        "import mine, other; print(other.WHOSE)",
        repo.root,
        repo.root / ".venv/lib",
        before=f"sys.prefix = '{repo.root}/.venv'",
    )
    assert found == ("stale", "")


def test_a_variable_that_points_into_the_checkout_is_redirected(repo, monkeypatch):
    commit_then_edit(repo, "csrc/kernel.cu")
    monkeypatch.setenv("SOURCES", str(repo.root / "csrc"))
    assert pinned("import os; print(open(os.environ['SOURCES'] + '/kernel.cu').read())") == (OURS, "")


@pytest.mark.parametrize(
    "script",
    [
        "open({!r}).read()",
        "import runpy; runpy.run_path({!r})",
        "import subprocess as s; s.run(['true', {!r}])",
    ],
)
def test_reading_the_checkout_by_its_path_is_doubted(repo, script):
    commit_then_edit(repo, "kernel.py")
    assert "kernel.py was read from your checkout" in pinned(script.format(str(repo.root / "kernel.py")))[1]


def test_a_module_that_was_imported_too_early_is_doubted(repo):
    commit_then_edit(repo, "helper.py")
    assert "helper.py was imported before" in pinned("", repo.root, before="import helper")[1]


def test_an_uncommitted_helper_is_doubted_but_a_version_stamp_is_not(repo):
    repo.commit("Start", {"pkg/__init__.py": ""})
    write(repo.root, {"pkg/helper.py": THEIRS, "pkg/_version.py": THEIRS})
    assert "helper.py is needed, and is not committed" in pinned("import pkg.helper", repo.root)[1]
    assert pinned("from pkg._version import WHOSE; print(WHOSE)", repo.root) == ("stale", "")


@pytest.mark.parametrize("built", ["in place", "installed"])
def test_an_extension_built_elsewhere_is_doubted_although_the_kernel_falls_back(repo, installed, built):
    repo.commit("Start", {"pkg/__init__.py": FALLS_BACK})
    folder = repo.root if built == "in place" else installed
    write(folder, {"pkg/__init__.py": FALLS_BACK, f"pkg/_C{EXTENSION}": ""})
    assert "is compiled code that was not built from this revision" in pinned("import pkg", folder)[1]


def test_an_installed_extension_beside_the_package_is_doubted(repo, installed):
    repo.commit("Start", {"pkg/__init__.py": "import pkg_cuda"})
    record = f"pkg/__init__.py,,\npkg_cuda{EXTENSION},,"
    write(installed, {"pkg/__init__.py": "", f"pkg_cuda{EXTENSION}": "", "p-1.dist-info/RECORD": record})
    write(installed, {"p-1.dist-info/METADATA": "Name: p"})
    assert "is an installed build of this repository" in pinned("import pkg", installed)[1]


def test_a_copy_installed_under_another_name_is_doubted(repo, installed):
    repo.commit("Start", {"kernels/__init__.py": OURS, "mine.py": "import renamed"})
    origin = f'{{"url": "{repo.root.as_uri()}"}}'
    files = {"METADATA": "Name: r", "RECORD": "renamed/__init__.py,,", "direct_url.json": origin}
    write(installed, {"renamed/__init__.py": THEIRS} | {f"r-1.dist-info/{k}": v for k, v in files.items()})
    assert "is an installed build of this repository" in pinned("import mine", installed, repo.root)[1]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_library_that_the_linker_finds_in_the_checkout_is_doubted(repo, monkeypatch):
    repo.commit("Start", {"kernel.c": "int kernel;"})
    subprocess.run(["cc", "-shared", "kernel.c", "-o", "libkernel.so"], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(repo.root))
    script = "import ctypes; ctypes.CDLL('libkernel.so'); pin.check_libraries()"
    assert "libkernel.so is compiled code that was not built" in pinned(script)[1]
