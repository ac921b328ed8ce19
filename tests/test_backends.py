"""Backend selection, OpenVINO's telemetry, and the thread count on shared cores."""

import shutil
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import kerbsight
from kerbsight.data.synthetic import render_street_scene
from kerbsight.inference.backends.adaptive import AdaptiveBackend
from kerbsight.inference.backends.onnx_runtime import CUDA_PROVIDER
from kerbsight.storage.model_paths import BUNDLED_WEIGHTS
from kerbsight.utils import concurrency
from kerbsight.utils.errors import KerbsightError
from support import run_python

BUNDLED_ONNX = BUNDLED_WEIGHTS.with_suffix(".onnx")
BATCH = render_street_scene(96, 64)[None]
needs_no_cuda = pytest.mark.skipif(CUDA_PROVIDER in onnxruntime.get_available_providers(), reason="has CUDA")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("kerb-n", {"backend": "tensorrt"}, "`backend` must be one of"),
        ("kerb-n", {"backend": "openvino", "device": "cuda"}, "cannot run on `device` 'cuda'"),
        ("kerb-n", {"backend": "cuda", "device": "cpu"}, "cannot run on `device` 'cpu'"),
        (BUNDLED_WEIGHTS, {"backend": "openvino"}, "needs an ONNX model"),
        (BUNDLED_ONNX, {"backend": "torch"}, "pass its run directory"),
        pytest.param("kerb-n", {"backend": "cuda"}, "onnxruntime-gpu", marks=needs_no_cuda),
    ],
)
def test_an_unusable_backend_is_rejected(model, options, message):
    with pytest.raises(KerbsightError, match=message):
        kerbsight.bench(model, **options)


@needs_no_cuda
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_cuda_does_not_fall_back_to_the_cpu(monkeypatch, synthetic_dataset):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA_PROVIDER])
    with pytest.raises(KerbsightError, match="cannot use GPU 1"):
        kerbsight.evaluate(synthetic_dataset, "kerb-n", backend="cuda", device="cuda:1")


def test_missing_openvino_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    monkeypatch.delitem(sys.modules, "kerbsight.inference.backends.openvino_runtime", raising=False)
    with pytest.raises(KerbsightError, match=r"kerbsight\[openvino\]"):
        kerbsight.load(backend="openvino")


def test_openvino_rejects_a_truncated_file(tmp_path):
    (tmp_path / "model.onnx").write_bytes(BUNDLED_ONNX.read_bytes()[:1000])
    with pytest.raises(KerbsightError, match=r"model\.onnx is not a readable ONNX model for OpenVINO"):
        kerbsight.load(tmp_path / "model.onnx", backend="openvino")


def test_openvino_sends_no_telemetry_and_imports_no_torch(tmp_path, monkeypatch):
    for name in ("OPENVINO_TELEMETRY_OPTOUT", "CI"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    code = """
import os, sys
def block_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request"):
        print(event, flush=True)
        os._exit(1)
sys.addaudithook(block_network)
import kerbsight
kerbsight.bench("kerb-n", backend="openvino", frames=1, imgsz=64, threads=1)
assert "openvino_telemetry" in sys.modules and "torch" not in sys.modules
"""
    process = run_python(code)
    assert (process.returncode, process.stdout) == (0, ""), process.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_concurrent_calls_match_sequential_calls_after_the_file_is_deleted(name, tmp_path):
    path = shutil.copy(BUNDLED_ONNX, tmp_path / "model.onnx")
    backend = kerbsight.load(path, backend=name, threads=2).backend
    path.unlink()
    parallel_backend, worker_count = backend.create_parallel_backend(8)
    assert worker_count == 2
    batches = [BATCH ^ index for index in range(8)]
    results = list(concurrency.map_with_prefetch(parallel_backend, batches, worker_count))
    for batch, (boxes, _) in zip(batches, results, strict=True):
        np.testing.assert_allclose(boxes, backend(batch)[0], atol=0.01)


class ThreadReportingBackend:
    def __init__(self, threads):
        self.threads = threads

    def __call__(self, images):
        return self.threads

    def with_threads(self, threads):
        return ThreadReportingBackend(threads)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/stat")
def test_thread_count_follows_the_load_of_other_processes(tmp_path, monkeypatch):
    clock = SimpleNamespace(wall=0, process=0, system=0)
    path = tmp_path / "stat"
    path.write_text("cpu0 0 0 0 0")
    fake_time = SimpleNamespace(perf_counter=lambda: clock.wall, process_time=lambda: clock.process)
    monkeypatch.setattr(concurrency, "time", fake_time)
    monkeypatch.setattr(concurrency, "CPU_STATISTICS_PATH", path)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1, 2, 3})
    monkeypatch.setattr("os.process_cpu_count", lambda: 4)
    backend = AdaptiveBackend(ThreadReportingBackend(4))
    for own_load, other_load, expected in [(3.9, 0.1, 4), (3.5, 0.5, 2), (1, 3, 1), (0, 4, 1), (1, 0, 4)]:
        clock.wall += 1
        clock.process += own_load
        clock.system += round(100 * (own_load + other_load))
        path.write_text(f"cpu0 {clock.system} 0 0 0\ncpu7 {100 * clock.wall} 0 0 0")
        assert backend(BATCH) == expected


def test_only_the_default_thread_count_adapts():
    assert isinstance(kerbsight.load().backend, AdaptiveBackend)
    assert kerbsight.load(threads=2).backend.threads == 2
