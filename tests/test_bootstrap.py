"""bootstrap.py in a miniature project, with both package indexes on the loopback interface."""

import os
import shutil
import socket
import subprocess
import sys
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
import uv

ROOT = Path(__file__).parent.parent
PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]

[project]
name = "kerbsight"
version = "1"
optional-dependencies = {train = ["torch>=2"]}
"""
BUILD_BACKEND = """
import shutil
def build_editable(directory, *arguments, **options):
    shutil.copy("kerbsight/kerbsight-1-py3-none-any.whl", directory)
    return "kerbsight-1-py3-none-any.whl"
"""
MAIN_MODULE = """
from importlib.metadata import distributions
print(*sorted(f"{package.name}={package.version}" for package in distributions()))
"""
CPU_PACKAGES = "kerbsight=1 sympy=1 torch=2+cpu\n"
CUDA_PACKAGES = "cuda=1 kerbsight=1 sympy=1 torch=2\n"

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or Path("/dev/nvidiactl").exists() or bool(shutil.which("nvidia-smi")),
    reason="needs Linux without an NVIDIA driver",
)


def write_wheel(index_directory, name, version, *requirements):
    (index_directory / name).mkdir(parents=True)
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nProvides-Extra: train\n"
    metadata += "".join(f"Requires-Dist: {requirement}\n" for requirement in requirements)
    files = {"METADATA": metadata, "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n", "RECORD": ""}
    with zipfile.ZipFile(index_directory / name / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}/__main__.py", MAIN_MODULE)
        for file_name, text in files.items():
            wheel.writestr(f"{name}-{version}.dist-info/{file_name}", text)


@pytest.fixture(scope="module")
def server_url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("indexes")
    write_wheel(directory / "pypi", "torch", "2", "sympy", "cuda")
    write_wheel(directory / "pypi", "sympy", "1")
    write_wheel(directory / "pypi", "cuda", "1")
    write_wheel(directory / "cpu", "torch", "2+cpu", "sympy")
    write_wheel(directory / "cpu", "sympy", "0")
    write_wheel(directory / "outdated", "torch", "1+cpu")
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.05,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def refusing_url():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}"


@pytest.fixture
def run_bootstrap(server_url, refusing_url, tmp_path):
    for name in ("bootstrap.py", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "pyproject.toml").write_text(PYPROJECT)
    (tmp_path / "backend.py").write_text(BUILD_BACKEND)
    write_wheel(tmp_path, "kerbsight", "1", "torch>=2; extra == 'train'")
    for name in (".venv/uv/bin", "bin"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / ".venv/uv/bin/uv").symlink_to(uv.find_uv_bin())

    def run_with_index(torch_index):
        variables = {
            "PATH": os.pathsep.join([str(tmp_path / "bin"), str(Path(sys._base_executable).parent)]),
            "HOME": str(tmp_path),
            "HTTPS_PROXY": refusing_url,
            "PIP_INDEX_URL": f"{server_url}/pypi",
            "KERBSIGHT_TORCH_INDEX": torch_index,
        }
        command = [sys._base_executable, tmp_path / "bootstrap.py", "demo"]
        result = subprocess.run(command, cwd=tmp_path / "bin", env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result

    return run_with_index


def test_only_torch_comes_from_the_cpu_index_and_only_once(run_bootstrap, server_url):
    assert run_bootstrap(f"{server_url}/cpu").stdout == CPU_PACKAGES
    repeated = run_bootstrap(f"{server_url}/cpu")
    assert (repeated.stdout, repeated.stderr) == (CPU_PACKAGES, "")


@pytest.mark.parametrize("is_reachable", [False, True])
def test_an_index_without_the_cpu_build_is_skipped(run_bootstrap, server_url, refusing_url, is_reachable):
    result = run_bootstrap(f"{server_url}/outdated" if is_reachable else refusing_url)
    assert result.stdout == CUDA_PACKAGES and "CPU build is not available" in result.stderr


def test_a_machine_with_an_nvidia_driver_gets_the_cuda_build(run_bootstrap, server_url, tmp_path):
    (tmp_path / "bin/nvidia-smi").touch(mode=0o755)
    assert run_bootstrap(f"{server_url}/cpu").stdout == CUDA_PACKAGES
