"""The settings: the file, the environment and flags; what they open to the network; the devices that they assign."""

import inspect
import random
import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import ROOT, STATE, TOP, assert_refused, taktd
from support.model import FRAME, toy_latent, toy_pair
from support.service import make_keys
from taktd.engines.documents import read_text
from taktd.engines.errors import ConfigError
from taktd.robots import Client
from taktd.runtime.cli.serve import serve
from taktd.runtime.config.settings import SETTABLE, DaemonSettings
from taktd.runtime.config.sources import SettingsSources
from taktd.runtime.launch import launch_daemon
from taktd.runtime.protocols.access import Access

TEXT = """format_version = 1
# threads, at 20 °C
backend = "cpu"
bind = [
    "tcp://127.0.0.1:1",
]
threads = 2
[models."bras gauche é"]
bundle = "bundles/arm"
device = "gpu1"
[models.sam]
bundle = "/sam"
device = "cpu"
"""


def read(folder, text=TEXT, encoding="utf-8", newline=None, **others):
    (path := folder / "taktd.toml").write_text(text, encoding, newline=newline)
    return SettingsSources(path, **others).read()[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_from_windows_says_the_same_and_its_paths_start_from_it(tmp_path, encoding):
    settings = read(tmp_path, TEXT.replace('"bundles/arm"', "'bundles" + chr(92) + "arm'"), encoding, "\r\n")
    assert settings == read(tmp_path)
    assert {name: (model.bundle, model.device) for name, model in settings.models.items()} == {
        "bras gauche é": (tmp_path / "bundles/arm", "gpu1"),
        "sam": (Path("/sam"), "cpu"),
    }


@pytest.mark.parametrize(
    "encoding",
    ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252"],
)
def test_a_short_file_is_never_taken_for_another_encoding(tmp_path, encoding):
    words = ["é", "à 20 °C", "Größe", "€", "“x”", "µ±½", "ÀÉÎÕÜ", "arm", "-" * 40]
    words += [] if encoding == "cp1252" else ["左腕", "рука", "ロボットアーム", "🤖", "ذراع"]
    forms, rng = ["# {}", "#{}", 'record = "{}"', '[models."{}"]', "threads = 2", ""], random.Random(0)
    lines = [rng.choice(forms).format(" ".join(rng.choices(words, k=rng.randint(1, 3)))) for _ in range(200)]
    files = ["\n".join(rng.choices(lines, k=rng.choice([1, 2, 3, 20]))) for _ in range(100)]
    tokens = ["".join(map(chr, rng.choices(range(33, 127), k=20))) + rng.choice(["", "\n"]) for _ in range(20)]
    for text in (*files, *tokens, "# é ÀÉÎÕÜ\n"):
        (tmp_path / "file").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "file", ConfigError, "TOML") == text


def test_a_flag_overrides_a_variable_which_overrides_the_file(tmp_path):
    variables = {"TAKTD_THREADS": "3", "TAKTD_BACKEND": "cuda", "TAKTD_BIND": "ipc://a, ipc://b", "TAKTD_METRICS": ""}
    variables |= {"TAKTD_TELEMETRY": "off", "TAKTD_PORT": "tcp://10.0.0.1:5555", "TAKTD_RECORD": "here"}
    settings = read(tmp_path, environment=variables, flags={"threads": "4"}, bundles=["sam=other"])
    assert (settings.threads, settings.backend, settings.bind) == (4, "cuda", ["ipc://a", "ipc://b"])
    assert (settings.telemetry, settings.record, settings.max_clients) == (False, Path("here"), 64)
    assert (settings.models["sam"].bundle, settings.models["sam"].device) == (Path("other"), "cpu")
    assert read(tmp_path, 'record = "here"', environment={"TAKTD_RECORD": "off"}).record is None
    assert read(tmp_path, "record = false\nthreads = 2").record is None
    assert SettingsSources(environment={"TAKTD_CONFIG": str(tmp_path / "taktd.toml")}).read()[0].threads == 2


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("threads =", "thread =", "taktd.toml: thread: unknown key; the nearest is 'threads'"),
        ("threads =", "Max-Clients =", "the nearest is 'max_clients'"),
        ('device = "cpu"', 'devise = "cpu"', "taktd.toml: models.sam.devise: unknown key; the nearest is 'device'"),
        (
            'device = "cpu"',
            'device = "cuda:1"',
            "taktd.toml: models.sam.device: got 'cuda:1', but .* nearest is 'gpu1'",
        ),
        ('device = "cpu"', "insecure = true", "taktd.toml: models.sam.insecure: .* move it above the first"),
        ('backend = "cpu"', 'backend = "TensorRT10"', "taktd.toml: backend: .* the nearest is 'tensorrt'"),
        ('backend = "cpu"', 'backend = "rtx"', "the nearest is 'tensorrt-rtx'"),
        ("127.0.0.1:1", "127.0.0.1", "taktd.toml: bind: .* such as tcp://"),
        ("= 2", "= 0", "taktd.toml: threads: got 0, but expected greater than or equal to 1"),
        ("= 2", "= true", "taktd.toml: threads: .* expected a number"),
        ('bundle = "/sam"', "", "taktd.toml: models.sam.bundle: it is missing"),
        ('"/sam"', "3", "taktd.toml: models.sam.bundle: got 3"),
        ('"/sam"', '"a' + chr(92) + 'new"', "write / where Windows has"),
        ('"/sam"', '"C:' + chr(92) + 'sam"', "taktd.toml is not valid TOML: .*line 12"),
        ('backend = "cpu"', "backend = cpu", "taktd.toml is not valid TOML: .*line 3"),
        ("threads = 2", "[server]\nthreads = 2", "taktd.toml: server: .* at the top of the file"),
        ("threads = 2", 'bundle = "arm"', "taktd.toml: bundle: .* put it below a line such as"),
        ("threads = 2", "port = 5555", "the nearest is 'bind'"),
        ("threads = 2", "record = true", 'expected a folder, or "off"'),
        ("format_version = 1", "format_version = 2", "Upgrade"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_the_nearest_valid_thing(tmp_path, old, new, phrase):
    with pytest.raises(ConfigError, match=phrase):
        read(tmp_path, TEXT.replace(old, new))


@pytest.mark.parametrize(
    ("sources", "phrase"),
    [
        (
            SettingsSources(environment={"TAKTD_BACKEN": "cpu"}),
            "TAKTD_BACKEN: unknown variable; the nearest is TAKTD_BACKEND",
        ),
        (
            SettingsSources(environment={"TAKTD_INSECURE": "maybe"}),
            "TAKTD_INSECURE: got 'maybe', but expected true or false",
        ),
        (SettingsSources(flags={"max_clients": "many"}), "--max-clients: got 'many'"),
    ],
)
def test_so_is_one_in_a_variable_or_a_flag(sources, phrase):
    with pytest.raises(ConfigError, match=phrase):
        sources.read()


def listeners(count, port=1):
    return "".join(f'[listeners.l{i}]\nprotocol = "openpi"\nbind = "ws://127.0.0.1:{port}"\n' for i in range(count))


@pytest.mark.parametrize(
    ("within", "beyond", "said", "documented"),
    [
        (listeners(8), listeners(9), "listeners: there are 9 listeners, and at most 8", "At most 8 tables"),
        (listeners(8), listeners(500), "there are 500 listeners, and at most 8", "At most 8 tables"),
        (f"bind = {['ipc://a'] * 3}", f"bind = {['ipc://a'] * 4}", "4 addresses, and at most 3", "1 to 3 addresses"),
        ("bind = ['ipc://a']", "bind = []", "bind: it is empty; give at least one address", "1 to 3 addresses"),
        ("bind = 'tcp://lo:65535'", "bind = 'tcp://lo:65536'", "from 0 to 65535", "0 to 65535"),
        ("metrics = 0", "metrics = -1", "from 0 to 65535", "0 to 65535"),
        (listeners(1, 65535), listeners(1, 65536), "from 0 to 65535", "0 to 65535"),
        (f"bind = 'ipc://{'a' * 107}'", f"bind = 'ipc://{'a' * 108}'", "at most 107 bytes", "At most 107 bytes"),
        ("max_clients = 1024", "max_clients = 1025", "equal to 1024", "1 to 1024"),
        ("threads = 1024", "threads = 1025", "equal to 1024", "1 to 1024"),
        ("record_limit_mb = 10000000", "record_limit_mb = 10000001", "equal to 10000000", "1 to 10000000"),
        (TEXT.replace("gpu1", "gpu99"), TEXT.replace("gpu1", "gpu100"), "gpu0 to gpu99", "`gpu0` to `gpu99`"),
        (listeners(1) + "rows = 1", listeners(1) + "rows = 0", "equal to 1", "From 1 to the rows"),
        (listeners(1) + "state.a = [0]", listeners(1) + "state.a = []", "at least one joint", "At least one joint"),
        (listeners(1) + "state.a = [0]", listeners(1) + "state.a = [0.5]", "a joint's name", "At least one joint"),
        ("models.a.bundle = 'a'", "models.''.bundle = 'a'", "models: a table's name is empty", "one character"),
        ("#" * 2**20, "#" * (2**20 + 1), "at most 1 MiB", "At most 1 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_each_limit_is_said_in_one_line_and_is_in_the_manual(tmp_path, within, beyond, said, documented):
    read(tmp_path, within)
    with pytest.raises(ConfigError, match=said) as caught:
        read(tmp_path, beyond)
    assert re.fullmatch(r"[^\n{]{,240}", str(caught.value).removeprefix(str(tmp_path)))
    assert documented in (ROOT / "docs/serving.md").read_text()


@given(place=st.integers(0, len(TEXT)), cut=st.integers(0, 9), piece=st.text('[]{}=.,"' + chr(92) + "0a~ ", max_size=4))
def test_any_edit_gives_settings_or_a_clear_error(tmp_path_factory, place, cut, piece):
    with suppress(ConfigError):
        assert isinstance(
            read(tmp_path_factory.getbasetemp(), TEXT[:place] + piece + TEXT[place + cut :]), DaemonSettings
        )


def test_every_setting_is_a_flag_and_is_in_the_shipped_file_and_the_manual(tmp_path):
    shipped = (ROOT / "systemd/taktd.toml").read_text()
    assert read(tmp_path, shipped) == DaemonSettings()
    assert read(tmp_path, re.sub(r"(?m)^#(?=[a-z[])", "", shipped)).models["arm"].device == "gpu0"
    for name in SETTABLE:
        assert name in inspect.signature(serve).parameters
        assert f"#{name} = " in shipped
        assert f"`{name}`" in (ROOT / "docs/serving.md").read_text()


def test_check_shows_where_each_setting_is_from_and_a_mistake_comes_before_any_loading(tmp_path, fp32_bundle):
    (path := tmp_path / "taktd.toml").write_text(f'threads = 2\nmodels.arm.bundle = "{fp32_bundle}"')
    shown = taktd("serve", "--check", "--config", path, "--no-telemetry").stdout
    assert re.search(r"(?m)threads +2 +.*taktd.toml *$", shown)
    assert re.search(r"telemetry +false +--telemetry", shown)
    result = taktd("serve", "--config", path, "--backend=cdua")
    assert_refused(result, "the nearest is 'cuda'")
    assert "listening" not in result.stderr
    path.write_text('[models.arm]\nbundle = "nowhere"')
    assert_refused(taktd("serve", "--check", "--config", path), "taktd.toml: models.arm.bundle: ", "is not a folder")


def access(**flags):
    """Nothing is bound."""
    return Access(*SettingsSources(flags=flags).read())


@pytest.mark.parametrize("host", ["*", "0.0.0.0", "[::]", "eth0", "192.0.2.7", "127.0.0.1.example"])
def test_f21_any_address_but_loopback_needs_keys_or_the_insecure_setting(host, tmp_path):
    make_keys(tmp_path, "daemon", "arm")
    keys, bind = {"key": tmp_path / "daemon.key_secret", "allowed_clients": tmp_path / "arm.key"}, f"tcp://{host}:5555"
    with pytest.raises(ConfigError, match=r"--bind: .*taktd keygen.*--insecure"):
        access(bind=["ipc://socket", bind])
    assert access(bind=bind, insecure=True).key_for(bind) is None
    assert access(bind=bind, **keys).key_for(bind).secret
    with pytest.raises(ConfigError, match="metrics have no authentication"):
        access(metrics=f"{host}:9464", **keys)
    assert "open to the network" in access(metrics=f"{host}:9464", insecure=True).warnings[0]


def test_keys_that_would_not_guard_are_refused(tmp_path):
    make_keys(tmp_path, "daemon", "arm")
    (tmp_path / "none").mkdir()
    key, allowed = tmp_path / "daemon.key_secret", tmp_path / "arm.key"
    for flags, phrase in [
        ({"key": key}, "no client is allowed"),
        ({"key": key, "allowed_clients": tmp_path / "none"}, "no client is allowed"),
        ({"allowed_clients": allowed}, "it needs `key` too"),
        ({"key": tmp_path / "daemon.key", "allowed_clients": allowed}, "is a public key. Give .*daemon.key_secret"),
        ({"key": key, "allowed_clients": tmp_path / "gone.key"}, "allowed_clients: .*gone.key is not a key file"),
        ({"key": key, "allowed_clients": allowed, "bind": "ipc://@open"}, "would bypass the keys"),
    ]:
        with pytest.raises(ConfigError, match=phrase):
            access(**flags)
    key.chmod(0o644)
    assert "every user can read" in access(key=key, allowed_clients=allowed).warnings[0]


@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx", "cuda"])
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
