"""Set up .venv beside this file, then run the demo, the tests or any other kerbsight command.

python3 bootstrap.py demo
python3 bootstrap.py test [pytest's arguments]
python3 bootstrap.py train DATA --time 10m
"""

import ast
import os
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
UV_DIRECTORY = ENVIRONMENT / "uv"
UV = UV_DIRECTORY / ("bin/uv.exe" if os.name == "nt" else "bin/uv")
TORCH_INDEX = os.environ.get("KERBSIGHT_TORCH_INDEX", "https://download.pytorch.org/whl/cpu")
UV_VARIABLES_BY_PIP_OPTION = {"index-url": "UV_DEFAULT_INDEX", "cert": "SSL_CERT_FILE"}
IS_ACTIVATED = Path(sys.prefix).resolve() == ENVIRONMENT.resolve()
PIP = [sys._base_executable if IS_ACTIVATED else sys.executable, "-m", "pip"]  # .venv has no pip


def run_installer(command: list[str | Path], variables: dict[str, str] | None = None) -> None:
    if subprocess.call(command, cwd=ROOT, env=variables, stdout=sys.stderr):
        sys.exit("error: the install failed")


def build_uv_variables() -> dict[str, str]:
    """Return uv's environment variables. uv does not read pip's configuration, so that is copied."""
    variables = {"UV_COMPILE_BYTECODE": "1", "UV_SYSTEM_CERTS": "1"}
    listing = subprocess.run([*PIP, "config", "list"], capture_output=True, text=True).stdout
    configuration = dict(line.split("=", 1) for line in listing.splitlines())
    for section in ("global", "install", ":env:"):  # in ascending precedence
        for option, variable in UV_VARIABLES_BY_PIP_OPTION.items():
            if value := configuration.get(f"{section}.{option}"):
                variables[variable] = ast.literal_eval(value)
    return variables | dict(os.environ)


def needs_cpu_torch() -> bool:
    """Return whether PyPI's torch would bring CUDA libraries that this machine cannot use."""
    return sys.platform == "linux" and not (shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists())


def install_cpu_torch(variables: dict[str, str]) -> None:
    """Install torch and torchvision from TORCH_INDEX if it has them. Their dependencies come from PyPI."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    requirements = [requirement for requirement in extras["train"] if requirement.startswith("torch")]
    command = [UV, "pip", "install", "--python", PYTHON, "--no-deps", "--default-index", TORCH_INDEX]
    variables = variables | {"UV_HTTP_RETRIES": "0", "UV_HTTP_CONNECT_TIMEOUT": "5"}
    if subprocess.run([*command, *requirements], cwd=ROOT, env=variables, capture_output=True).returncode:
        print("torch's CPU build is not available, so the larger CUDA build is used.", file=sys.stderr)


def install_package(extra: str) -> None:
    """Install kerbsight[`extra`], unless it or `dev` was installed from the same pyproject.toml."""
    expected_stamp = os.fsencode(ROOT) + (ROOT / "pyproject.toml").read_bytes()
    stamps = [ENVIRONMENT / f"installed-{name}" for name in (extra, "dev")]
    if any(stamp.exists() and stamp.read_bytes() == expected_stamp for stamp in stamps):
        return
    print(f"Installing into {ENVIRONMENT}; the first time takes a few minutes.", file=sys.stderr)
    if not UV.exists():
        run_installer([*PIP, "install", "-qq", "--upgrade", "--target", UV_DIRECTORY, "uv>=0.14"])
    variables = build_uv_variables()
    if not PYTHON.exists():
        # uv finds or downloads the Python in .python-version: the latest with an ONNX Runtime build.
        run_installer([UV, "venv", "--quiet", "--allow-existing", ENVIRONMENT], variables)
    if TORCH_INDEX and needs_cpu_torch():
        install_cpu_torch(variables)
    run_installer([UV, "pip", "install", "--quiet", "--python", PYTHON, "-e", f".[{extra}]"], variables)
    stamps[0].write_bytes(expected_stamp)


def run_module(module: str, arguments: list[str], working_directory: Path) -> int:
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is handled by the child process
    return subprocess.call([PYTHON, "-m", module, *arguments], cwd=working_directory)


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["test"]:
        install_package("dev")
        return run_module(
            "pytest", ["-n", "auto", "--maxprocesses", "4", "--dist", "worksteal", *arguments[1:]], ROOT
        )
    install_package("train")
    return run_module("kerbsight", arguments, Path.cwd())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
