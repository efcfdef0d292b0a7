"""The configuration file, and the devices that it assigns."""

import pytest

from model_support import FRAME, toy_latent, toy_pair
from support import STATE, TOP, assert_refused, taktd
from taktd.engines.errors import ConfigError
from taktd.robots import Client
from taktd.runtime.config import Assignment, read_models
from taktd.runtime.launch import launch_daemon

TEXT = 'format_version = 1\n[models."bras gauche é"]\nbundle = "arm"\ndevice = "gpu1"\n[models.sam]\nbundle = "/sam"\n'


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_paths_start_from_the_file_in_any_spelling(tmp_path, encoding, newline):
    (path := tmp_path / "taktd.toml").write_text(TEXT, encoding, newline=newline)
    assert read_models(path) == {
        "bras gauche é": Assignment(tmp_path / "arm", "gpu1"),
        "sam": Assignment(tmp_path / "/sam"),
    }


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [("gpu1", "cuda:1", "device"), ("device", "devise", "devise"), ("= 1", "= 2", "Upgrade"), ('"arm"', "3", "bundle")],
)
def test_mistakes_are_named(tmp_path, old, new, phrase):
    (path := tmp_path / "taktd.toml").write_text(TEXT.replace(old, new), "utf-8")
    with pytest.raises(ConfigError, match=phrase):
        read_models(path)


@pytest.mark.parametrize("backend", ["tensorrt", "cuda"])
def test_each_model_runs_on_the_device_that_it_is_given(gpu_processes, tmp_path, backend):
    toy_pair(tmp_path)
    places = {
        "arm": ("head", "gpu1"),
        "first": ("world", "gpu0"),
        "second": ("world", "gpu1"),
        "third": ("world", "cpu"),
    }
    lines = (
        f'models.{name} = {{ bundle = "{bundle}", device = "{device}" }}\n' for name, (bundle, device) in places.items()
    )
    (config := tmp_path / "taktd.toml").write_text("".join(lines))
    assert_refused(taktd("serve", "--config", config), "assigned to gpu1", "there is no gpu1: CUDA shows 1")
    assert_refused(taktd("serve", "--config", config, "--backend=cpu"), "rule out")

    gpu_processes.set(count=2)
    with launch_daemon([f"--config={config}", f"--backend={backend}"]) as daemon, Client(daemon.endpoint) as client:
        assert client.predict({TOP: FRAME, STATE: [0, 0]}).actions[0] == pytest.approx(toy_latent()[:2], abs=1e-5)
        for name in ("first", "second", "third"):
            assert client.encode({TOP: FRAME}, model=name).latent == pytest.approx(toy_latent(), abs=1e-5)
        models = client.health()["models"]
    assert [model["device_id"] for model in models] == [device for _, device in places.values()]
    assert [model["cuda_graphs"] for model in models] == ["on", "on", "on", None]
    assert daemon.process.returncode == 0
