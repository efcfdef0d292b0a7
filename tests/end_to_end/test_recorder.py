"""Recordings of a real daemon, read with MCAP's own library, and what they feed."""

import base64
import contextlib
import io
import json
import resource
import shutil
import time

import numpy as np
import pytest
from mcap.reader import make_reader
from mcap_protobuf.decoder import DecoderFactory
from PIL import Image

from support import DATA, STATE, TOP, WRIST, assert_refused, lerobot_case, taktd, wait_until
from support.energy import orin_nano
from support.model import colour_segmenter
from support.service import offset_of
from taktd.engines.errors import CaseError
from taktd.engines.kinds.cases import digest_of
from taktd.engines.kinds.registry import open_bundle
from taktd.engines.verify.recording.reader import read_recording
from taktd.robots import Client, RequestError, RobotStatus
from taktd.runtime.launch import launch_daemon
from tools.references.echo_policy import CAMERA, echo_policy, observation

PREFIX = np.float32(np.random.default_rng(0).normal(size=(4, 6)))


def messages_in(folder):
    """By topic. It fails on any file that is not a whole MCAP."""
    found = {}
    for path in sorted(folder.glob("*.mcap")):
        with path.open("rb") as file:
            for schema, channel, message in make_reader(file, validate_crcs=True).iter_messages(log_time_order=False):
                decode = DecoderFactory().decoder_for(channel.message_encoding, schema) or json.loads
                found.setdefault(channel.topic, []).append(decode(message.data))
    return found


def replayed(*arguments):
    result = taktd("replay", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def recorder(client):
    return client.health()["recorder"]


def noisy_observation(seed, side=128):
    return observation(seed) | {CAMERA: np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)}


@pytest.fixture(scope="module")
def recording(fp32_bundle, tmp_path_factory):
    """Eight answers, with frames in each spelling, and one refusal."""
    root = tmp_path_factory.mktemp("recording")
    orin_nano(root)
    arguments, chunks = [f"arm={fp32_bundle}", f"--record={root}/ring", f"--sysfs-root={root}/sys"], []
    with launch_daemon(arguments) as daemon, Client(daemon.endpoint, 60) as client:
        wait_until(lambda: client.health()["energy"]["total_w"])
        first, second = lerobot_case(index=0)[0], lerobot_case(index=1)[0]
        chunks.append(client.predict(first | {"note": "=1+1\n", "depth": np.arange(3)}, robot=RobotStatus("left", 30)))
        chunks.append(client.predict(second, prefix=PREFIX, delay_rows=2))
        chunks.append(client.predict(first | {TOP: first[TOP].transpose(2, 0, 1) / 255, STATE: [1, 2, 3, 4, 5, 6]}))
        with Client(daemon.endpoint, 60, jpeg_quality=80) as compressing:
            chunks.append(compressing.predict(second))
        with pytest.raises(RequestError):
            client.predict(first | {STATE: np.full(6, np.nan)})
        chunks += [client.predict(first | {WRIST: np.roll(first[WRIST], shift, 0)}) for shift in range(1, 5)]
    return root / "ring", chunks


def test_the_file_holds_what_was_sent_and_answered(recording):
    folder, chunks = recording
    found, sent = messages_in(folder), lerobot_case()[0]
    first, guided, _, _, refused, *_ = found["/arm/request"]
    image = found[f"/arm/image/{TOP}"][0]
    assert (image.DESCRIPTOR.full_name, image.encoding, image.step) == ("foxglove.RawImage", "rgb8", 3 * image.width)
    assert (image.height, image.width, 3) == sent[TOP].shape
    assert image.data == found[f"/arm/image/{TOP}"][2].data == sent[TOP].tobytes()
    assert Image.open(io.BytesIO(found[f"/arm/jpeg/{TOP}"][0].data)).format == "JPEG"

    texts = {entry["name"]: entry["text"] for entry in first["observation"] if "text" in entry}
    assert (texts, first["robot"]["name"]) == ({"task": sent["task"], "note": "=1+1\n"}, "left")
    assert first["state"] == sent[STATE].tolist()
    assert [row["joints"] for row in first["actions"]] == chunks[0].actions.tolist()
    assert first["timing"]["engine_ms"] == chunks[0].timing.engine_ms
    assert 0.8 < np.frombuffer(base64.b64decode(first["noise"]["base64"]), "<f4").std() < 1.2
    assert ([row["joints"] for row in guided["prefix"]], guided["delay_rows"]) == (PREFIX.tolist(), 2)
    assert (refused["error"]["code"], "actions" in refused) == ("invalid_observation", False)
    assert (found["/power"][0]["total_w"] > 0, found["/power"][0]["origin"]) == (True, "integrated")


def test_the_file_has_an_index_and_only_schemas_that_foxglove_reads(recording):
    def check(schema):
        assert schema["type"] in ("object", "array", "string", "number", "integer", "boolean")
        assert schema.keys() == {"type"} | {"object": {"properties"}, "array": {"items"}}.get(schema["type"], set())
        assert schema.get("items", {}).get("type") != "array"
        for part in (*schema.get("properties", {}).values(), *filter(None, [schema.get("items")])):
            check(part)

    (path,) = recording[0].glob("*.mcap")
    with path.open("rb") as file:
        summary = make_reader(file).get_summary()
    assert summary.chunk_indexes
    schemas = {schema.name: json.loads(schema.data) for schema in summary.schemas.values() if "json" in schema.encoding}
    assert schemas.keys() == {"taktd.Request", "taktd.Power"}
    for schema in schemas.values():
        check(schema)


def test_a_replay_on_the_same_bundle_is_the_same_bit_for_bit_and_on_another_is_not(recording, fp32_bundle, int8_bundle):
    same, other = (replayed(recording[0], bundle) for bundle in (fp32_bundle, int8_bundle))
    assert (same["requests"], same["identical"], same["action_max_sigma"]) == (8, 8, 0)
    assert (other["identical"], other["with_other_noise"], len(other["joints"])) == (0, 0, 6)
    assert 0 < other["action_rms_sigma"] < other["action_max_sigma"]
    assert "2 of 2 chunks are the same" in taktd("replay", recording[0], fp32_bundle, "--last=2").stdout


def test_a_replay_shows_each_joints_difference_and_matches_joints_by_name(echo, fp32_bundle, tmp_path):
    with launch_daemon([f"a={echo(1)}", f"b:1={echo(2)}", f"--record={tmp_path}/ring"]) as daemon:  # noqa: SIM117
        with Client(daemon.endpoint) as client:
            for name in ("a", "a", "b:1"):
                client.predict(observation(10, 20), model=name)
    assert_refused(taktd("replay", tmp_path / "ring", echo(4)), "Choose one", "ring:a")
    for name, count, difference in (("a", 2, 3), ("b:1", 1, 2)):
        result = replayed(f"{tmp_path}/ring:{name}", echo(4))
        assert result["requests"] == count
        assert [joint["max_error"] for joint in result["joints"]] == pytest.approx([difference] * 2, abs=1e-5)
    swapped = replayed(f"{tmp_path}/ring:a", echo_policy(tmp_path / "swapped", 1, ("lift", "pan"), rows=10))
    assert (swapped["with_other_noise"], swapped["action_max_sigma"] < 0.02) == (2, True)
    assert_refused(taktd("replay", f"{tmp_path}/ring:a", fp32_bundle), "has 2 joints, and the bundle has 6")


def test_a_recording_calibrates_a_conversion_and_verifies_it(recording, checkpoint, fp32_bundle, tmp_path):
    folder, bundle = recording[0], tmp_path / "int8"
    result = taktd("convert", checkpoint, bundle, "--precision=int8", "--for=cpu", "--calibration", folder)
    assert "Calibrated on 6 of the 8 cases" in result.stdout
    digests = open_bundle(bundle).manifest.variants[0].calibration.case_digests
    assert digest_of(lerobot_case(index=1)[0]) in digests
    for arguments, source in (([], "recording"), (["--reference", fp32_bundle], "reference")):
        report = json.loads(taktd("verify", bundle, "--cases", folder, "--json", *arguments).stdout)
        assert (len(report["cases"]), report["answers_from"], report["action_max_sigma"] > 0) == (8, [source], True)
    assert json.loads(taktd("verify", fp32_bundle, "--cases", folder, "--json").stdout)["action_max_sigma"] == 0
    manifest = colour_segmenter(tmp_path / "colours")
    assert "of the 8 cases" in taktd("convert", manifest, tmp_path / "masks", "--cases", folder).stdout


def test_a_quantized_models_own_actions_do_not_verify_it(int8_bundle, tmp_path):
    with launch_daemon([str(int8_bundle), f"--record={tmp_path}"]) as daemon, Client(daemon.endpoint, 60) as client:
        client.predict(lerobot_case()[0])
    assert_refused(taktd("verify", int8_bundle, "--cases", tmp_path), "answered in int8", "--reference")
    assert replayed(tmp_path, int8_bundle)["identical"] == 1


def test_verify_takes_only_the_last_bundles_answers_from_a_recording(echo, tmp_path):
    for offset in (2, 1, 1):
        with (
            launch_daemon([f"arm={echo(offset)}", f"--record={tmp_path}"]) as daemon,
            Client(daemon.endpoint) as client,
        ):
            offset_of(client)
    result = taktd("verify", echo(1), "--cases", tmp_path)
    assert (result.returncode, "on 2 cases" in result.stdout, "left out 1 requests" in result.stderr) == (0, True, True)


def test_the_ring_keeps_the_newest_within_its_limit_and_leaves_other_files_alone(echo, tmp_path):
    (mine := tmp_path / "taktd-keep-this.mcap.txt").write_text("mine")
    arguments = [str(echo(0)), f"--record={tmp_path}", "--record-limit-mb=1"]
    for seeds in (range(30), range(30, 60)):
        with launch_daemon(arguments) as daemon, Client(daemon.endpoint) as client:
            for count, seed in enumerate(seeds, 1):
                client.predict(noisy_observation(seed))
                wait_until(lambda count=count: recorder(client)["recorded"] == count)
                assert sum(path.stat().st_size for path in tmp_path.glob("*.mcap")) <= 10**6
            client.predict(noisy_observation(99, side=400))
            wait_until(lambda: "larger than a third" in "".join(client.health()["warnings"]))
            assert_refused(taktd("serve", *arguments, "--bind=tcp://127.0.0.1:0"), "another daemon records")
    kept = [round(request["state"][0]) for request in messages_in(tmp_path)["/" + echo(0).name + "/request"]]
    assert (kept, len(kept) > 12, mine.read_text()) == (list(range(60 - len(kept), 60)), True, "mine")


def test_after_kill_9_the_file_is_whole_and_one_that_was_cut_in_a_write_is_mended(echo, tmp_path):
    arguments = [f"arm={echo(1)}", f"--record={tmp_path}"]
    with launch_daemon(arguments) as daemon, Client(daemon.endpoint) as client:
        for seed in range(1, 6):
            client.predict(noisy_observation(seed))
            wait_until(lambda seed=seed: recorder(client)["recorded"] == seed)
        daemon.process.kill()
    assert replayed(tmp_path, echo(1))["identical"] == 5
    (path,) = tmp_path.glob("*.mcap")
    path.write_bytes(path.read_bytes()[:-20_000])
    assert replayed(tmp_path, echo(1))["identical"] == 4
    with launch_daemon(arguments):
        pass
    assert len(messages_in(tmp_path)["/arm/request"]) == 4


def test_a_disk_that_takes_no_more_stops_the_recording_and_not_the_answers(echo, tmp_path):
    with launch_daemon([f"arm={echo(1)}", f"--record={tmp_path}"]) as daemon, Client(daemon.endpoint) as client:
        client.predict(noisy_observation(1))
        wait_until(lambda: recorder(client)["recorded"] == 1)
        limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (80_000, limits[1]))
        client.predict(noisy_observation(2))
        wait_until(lambda: recorder(client)["missed"] == 1)
        assert (recorder(client)["recording"], offset_of(client)) == (False, 1)
        assert "has stopped: File too large" in client.health()["warnings"][-1]
        assert len(messages_in(tmp_path)["/arm/request"]) == 1

        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, limits)
        wait_until(lambda: offset_of(client) and recorder(client)["recording"])
    assert len(messages_in(tmp_path)["/arm/request"]) > 1


def test_a_folder_that_is_moved_away_to_be_kept_is_left_alone(echo, tmp_path):
    ring = tmp_path / "ring"
    with launch_daemon([f"arm={echo(1)}", f"--record={ring}"]) as daemon, Client(daemon.endpoint) as client:
        offset_of(client)
        wait_until(lambda: recorder(client)["recorded"] == 1)
        ring.rename(tmp_path / "incident")
        time.sleep(0.7)  # The power is still being recorded.
        wait_until(lambda: offset_of(client) and recorder(client)["recorded"] > 1)
        assert recorder(client)["missed"] == 0
    assert (len(read_recording(tmp_path / "incident")), len(read_recording(ring)) > 0) == (1, True)


def test_a_damaged_recording_gives_its_good_requests_or_a_clear_error(recording, tmp_path):
    data, rng = next(recording[0].glob("*.mcap")).read_bytes(), np.random.default_rng(0)
    answers, counts = {chunk.actions.tobytes() for chunk in recording[1]}, set()
    for _ in range(150):
        spoilt = bytearray(data[: rng.integers(len(data))] if rng.random() < 0.3 else data)
        for place in rng.integers(max(len(spoilt), 1), size=rng.integers(4) * bool(spoilt)):
            spoilt[int(place * rng.random() ** 3)] = rng.integers(256)
        (tmp_path / "spoilt.mcap").write_bytes(spoilt)
        damage = []
        try:
            found = [recorded.load().actions.tobytes() for recorded in read_recording(tmp_path, damage.append)]
            assert len(found) == 8 or damage or not spoilt.endswith(data[-8:])
        except CaseError:
            found = []
        assert set(found) <= answers
        counts.add(len(found))
    assert {0, 8} < counts


def test_a_chunk_that_is_taken_for_another_kind_of_record_is_reported(recording, tmp_path):
    with next(recording[0].glob("*.mcap")).open("rb") as file:
        offset = make_reader(file).get_summary().chunk_indexes[0].chunk_start_offset
        file.seek(0)
        data = file.read()
    for opcode, cut_bytes in ((5, 0), (7, 0), (150, 0), (150, 9)):
        spoilt, damage = bytearray(data[: len(data) - cut_bytes]), []
        spoilt[offset] = opcode
        (tmp_path / "spoilt.mcap").write_bytes(spoilt)
        with contextlib.suppress(CaseError):
            read_recording(tmp_path, damage.append)
        assert f"damaged part at byte {offset}" in damage[0]


def test_a_recording_of_format_version_1_still_replays_and_a_newer_one_is_refused(tmp_path):
    result = replayed(DATA / "recording_v1", echo_policy(tmp_path / "echo", 1))
    assert (result["requests"], result["action_max_sigma"] < 1e-5) == (3, True)
    newer = shutil.copy(next((DATA / "recording_v1").iterdir()), tmp_path)
    with open(newer, "r+b") as file:  # noqa: PTH123
        file.seek(file.read().index(b"format_version") + len(b"format_version") + 4)
        file.write(b"2")
    with pytest.raises(CaseError, match=r"format version 2.*Upgrade"):
        read_recording(tmp_path)
