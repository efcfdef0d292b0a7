"""Each finding of the doctor, on a made-up file system and the GPU's double."""

import grp
import json
import os
import sys

import pytest

from doubles.gpu import ORIN
from support import taktd
from taktd.runtime import doctor

NVPMODEL = """# < POWER_MODEL ID=id_num NAME=mode_name >
< POWER_MODEL ID=0 NAME=15W >
< POWER_MODEL ID=1 NAME=25W >
< POWER_MODEL ID=2 NAME=MAXN_SUPER >
< PM_CONFIG DEFAULT=1 >
"""


def write(root, name, text=""):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(text)
    return root / name


@pytest.fixture
def orin(tmp_path):
    write(tmp_path, "etc/nv_tegra_release", "# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic\n")
    write(tmp_path, "etc/nvpmodel.conf", NVPMODEL)
    write(tmp_path, "dev/nvmap").chmod(0o660)
    return tmp_path


def said(findings):
    return "\n".join(f"{item.status} {item.subject}: {item.detail} / {item.fix}" for item in findings)


def test_a_machine_without_a_gpu_has_no_problem(tmp_path):
    result = taktd("doctor", "--root", tmp_path, "--json")
    findings = {item["subject"]: item["status"] for item in json.loads(result.stdout)["findings"]}
    assert (result.returncode, findings["driver"], findings["backend cpu"]) == (0, "absent", "ok")


def test_a_jetson_whose_gpu_does_not_answer_has_one(orin):
    result = taktd("doctor", "--root", orin)
    assert result.returncode == 1
    assert "problem  driver" in result.stdout and "Fix: " in result.stdout and "6.1 or 6.2 (L4T 36.4)" in result.stdout


def test_a_working_jetson(gpu, orin):
    gpu.set(**ORIN, providers="cpu")
    text = said(doctor.examine_software(orin, {"cuda-bindings": "12.9.1", "pycuda": "2026.1"}))
    for line in (
        "ok driver: for CUDA 12.6",
        "Orin, sm_87, 8.6 GB, shared",
        "works, with TensorRT 10.3.0 through PyCUDA",
        "absent backend tensorrt-rtx: TensorRT-RTX does not run on a Jetson",
        "absent backend cuda",
    ):
        assert line in text
    assert "problem" not in text


def test_a_desktop_with_only_a_driver_and_the_rtx_extra(gpu, tmp_path, monkeypatch):
    gpu.set(providers="cpu")
    for module in ("tensorrt", "taktd.engines.backends.cuda.pycuda_device"):
        monkeypatch.setitem(sys.modules, module, None)
    text = said(doctor.examine_software(tmp_path, {"cuda-bindings": "13.4.4", "tensorrt-rtx-cu13": "1.7.1.116"}))
    assert "ok backend tensorrt-rtx: works, with TensorRT-RTX 1.7.1.116 through cuda-bindings" in text
    assert "problem" not in text and "warning" not in text


def test_f26_a_closed_device_node_names_its_group(orin, monkeypatch):
    node = orin / "dev/nvmap"
    if os.getuid() == 0:  # Root may open anything.
        os.chown(node, 0, grp.getgrnam("video").gr_gid)
    monkeypatch.setattr(os, "access", lambda path, mode: path != node)
    group = grp.getgrgid(node.stat().st_gid).gr_name
    assert f"may not open /dev/nvmap, whose group is {group} / Run `sudo usermod -aG {group}" in said(
        doctor.permissions(orin)
    )
    node.chmod(0o600)
    assert "udev rule" in said(doctor.permissions(orin))


def test_a_desktop_without_the_uvm_node(tmp_path):
    write(tmp_path, "dev/nvidiactl")
    result = taktd("doctor", "--root", tmp_path)
    assert result.returncode == 1
    assert "problem  device nodes: /dev/nvidia-uvm is missing" in result.stdout
    assert "sudo nvidia-modprobe -u -c 0" in result.stdout
    write(tmp_path, "dev/nvidia-uvm")
    assert [item.status for item in doctor.permissions(tmp_path)] == ["ok"]


@pytest.mark.parametrize("unseen", ["etc/nv_tegra_release", "dev/nvmap"])
def test_an_orin_needs_no_uvm_node(orin, unseen):
    write(orin, "dev/nvidiactl")
    (orin / unseen).unlink()
    assert [item.status for item in doctor.permissions(orin)] == ["ok"]


@pytest.mark.parametrize("device", ["17000000.gpu", "gpu-gpc-0"])
def test_a_clock_that_may_fall_between_requests(orin, device):
    write(orin, f"sys/class/devfreq/{device}/max_freq", "1020000000\n")
    assert "clocks" not in [item.subject for item in doctor.jetpack(orin)]
    write(orin, f"sys/class/devfreq/{device}/min_freq", "306000000\n")
    text = said(doctor.jetpack(orin))
    assert "warning clocks: the GPU's clock may fall from 1020 to 306 MHz" in text and "sudo jetson_clocks" in text
    write(orin, f"sys/class/devfreq/{device}/min_freq", "1020000000\n")
    assert "ok clocks: the GPU's clock is held at 1020 MHz" in said(doctor.jetpack(orin))


def test_jetpack_and_the_power_mode(orin):
    assert "warning power mode: 25W caps the clocks" in said(doctor.jetpack(orin))
    write(orin, "var/lib/nvpmodel/status", "pmode:0000 fmode:quiet")
    assert "15W caps the clocks / For the lowest latency" in said(doctor.jetpack(orin))
    assert "sudo nvpmodel -m 2" in said(doctor.jetpack(orin))
    write(orin, "var/lib/nvpmodel/status", "pmode:0002")
    assert "ok power mode: MAXN_SUPER" in said(doctor.jetpack(orin))
    write(orin, "etc/nv_tegra_release", "# R35 (release), REVISION: 4.1")
    assert "has no TensorRT 10.3 / Install JetPack 6.1" in said(doctor.jetpack(orin))


@pytest.mark.parametrize(
    ("packages", "phrase"),
    [
        ({"onnxruntime": "1.23.2", "onnxruntime-gpu": "1.23.2"}, "overwrite each other's files / pip uninstall"),
        ({"tensorrt-cu12-libs": "10.3", "tensorrt-cu13-libs": "11.4"}, "different CUDA versions"),
        ({"tensorrt-cu12": "10.3"}, "hides JetPack's own"),
        (
            {"tensorrt-cu13": "11.4"},
            "built for CUDA 13, and the driver stops at CUDA 12 / Update the driver, or pip install tensorrt-cu12",
        ),
        ({"tensorrt-rtx-cu12-libs": "1.7", "tensorrt-rtx-cu13-libs": "1.7"}, "Uninstall every tensorrt-rtx package"),
        ({"tensorrt-rtx-cu13": "1.7"}, "replace its packages with tensorrt-rtx-cu12"),
        ({"cuda-bindings": "13.4.4"}, "pip install 'cuda-bindings<13'"),
    ],
)
def test_clashes(gpu, orin, packages, phrase):
    gpu.set(**ORIN)
    assert phrase in said(doctor.examine_software(orin, packages))


def test_a_virtual_environment_that_hides_jetpacks_tensorrt(gpu, orin, monkeypatch):
    gpu.set(**ORIN, providers="cpu")
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    write(orin, "usr/lib/python3.10/dist-packages/tensorrt/__init__.py")
    text = said(doctor.examine_software(orin, {}))
    assert "problem TensorRT: JetPack's is installed" in text and "problem backend tensorrt" in text


def test_a_driver_that_was_updated_while_running(gpu, tmp_path):
    gpu.set(faults={"init": ("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", 0, 1)})
    write(
        tmp_path, "proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.65.06  Sun Jul 27"
    )
    assert "Reboot." in said(doctor.examine_software(tmp_path, {}))
    assert "ok driver: 580.65.06, for CUDA 13.0" in said(doctor.examine_software(tmp_path, {}))


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setenv("TAKTD_CACHE_DIR", str(write(tmp_path, "file") / "cache"))
    assert "builds at every start / Set TAKTD_CACHE_DIR" in said([doctor.engine_cache()])
