"""A frame that a client has letterboxed is put right or refused, and no other frame is touched."""

import io

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

from support import TOP, WRIST, lerobot_case, load, training_statistic
from support.family import family_case, statistic
from support.letterbox import as_openpi, as_vla_cpp, padded, scene
from taktd.engines.errors import InputError
from taktd.engines.kinds.inputs import ImageSize
from taktd.engines.kinds.policy.letterbox import unboxed
from taktd.engines.kinds.policy.observation import check_observation
from taktd.engines.kinds.policy.spec import Images

FITS = ("pad_top_left", "pad_centre", "stretch")
REMOVE = "Remove the client's resizing and padding, such as openpi's `resize_with_pad`"
VGA = scene(480, 640)


@pytest.fixture(scope="module")
def smolvla(fp32_bundle):
    return load(fp32_bundle).model


@pytest.fixture(scope="module")
def checked(smolvla):
    """What the encoder would be given for a frame, by a policy with that fit and those sizes."""

    def check(frame, fit, side=224, trained=(480, 640)):
        size = trained and ImageSize(height=trained[0], width=trained[1])
        cameras = [smolvla.spec.cameras[0].model_copy(update={"trained_size": size})]
        images = Images(size=ImageSize(height=side, width=side), fit=fit)
        seen = {name: value for name, value in lerobot_case()[0].items() if name != WRIST} | {TOP: frame}
        observation = check_observation(seen, smolvla.spec.model_copy(update={"cameras": cameras, "images": images}))
        return observation.views[0], observation.warnings

    return check


def through_jpeg(frame, quality, subsampling):
    Image.fromarray(frame).save(stream := io.BytesIO(), "JPEG", quality=quality, subsampling=subsampling)
    return np.asarray(Image.open(stream))


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_c1_a_frame_that_was_only_padded_gives_lerobots_actions(smolvla, share):
    seen, answers = lerobot_case()
    reply = smolvla.predict(seen | {name: padded(seen[name], 64, share) for name in (TOP, WRIST)}, answers["noise"])
    assert (
        np.abs(reply.actions - answers["action"]) <= 1e-3 * training_statistic("default", "action.std") + 1e-6
    ).all()
    assert reply.warnings == []


def test_c1_vla_cpps_frames_give_lerobots_actions_for_a_policy_that_centres(family_bundle):
    case = family_case(name := "pi0")
    frames = {camera: as_vla_cpp(case.inputs[camera], 28) for camera in (TOP, WRIST)}
    reply = load(family_bundle(name)).model.predict(case.inputs | frames, case.arguments["noise"])
    assert (np.abs(reply.actions - case.answers["action"]) <= 0.04 * statistic(name, "action.std")).all()


@pytest.mark.parametrize(("fit", "side"), [("pad_top_left", 512), ("pad_top_left", 224), ("stretch", 224)])
@pytest.mark.parametrize("trained", [(480, 640), (720, 1280), (640, 480), None])
def test_c1_openpis_resizing_is_refused_where_the_policy_pads_otherwise(checked, fit, side, trained):
    """With a size in training that is the camera's, wider, turned, and unknown."""
    with pytest.raises(InputError, match=f"'{TOP}' is 224x224: it has black bars on both sides.*{REMOVE}") as caught:
        checked(as_openpi(VGA), fit, side, trained)
    assert ("--dataset" in str(caught.value)) == (trained is None)


@pytest.mark.parametrize(("fit", "trained"), [("stretch", (480, 640)), ("pad_centre", None)])
def test_vla_cpps_frames_are_refused_where_they_cannot_be_put_right(checked, fit, trained):
    with pytest.raises(InputError, match=f"bars at the top or left.*{REMOVE}"):
        checked(as_vla_cpp(VGA, 224), fit, 224, trained)


def test_a_picture_that_was_shrunk_below_the_encoders_size_is_refused(checked):
    with pytest.raises(InputError, match="resizing cannot be undone"):
        checked(as_vla_cpp(VGA, 224), "pad_top_left", 512)


@pytest.mark.parametrize("trained", [(480, 640), None])
def test_bars_in_the_policys_own_place_are_served_and_openpis_smoothing_is_reported(checked, trained):
    for frame, fit, share in ((as_openpi(VGA), "pad_centre", 0.5), (as_vla_cpp(VGA, 224), "pad_top_left", 1)):
        view, warnings = checked(frame, fit, 224, trained)
        np.testing.assert_array_equal(padded(view.frame, 224, share), frame)
        assert view.fitted_size == view.frame.shape[:2]
        assert [REMOVE in warning for warning in warnings] == [True] * (fit == "pad_centre")


@pytest.mark.parametrize("name", ["act", "diffusion_ddim"])
def test_c2_a_policy_that_needs_its_training_size_says_what_to_remove(family_bundle, name):
    seen, frame = family_case(name).inputs, as_openpi(VGA).transpose(2, 0, 1)
    with pytest.raises(InputError, match=f"48x64, as in training; got 224x224. {REMOVE}"):
        load(family_bundle(name)).model.predict(seen | {TOP: frame if name == "act" else np.stack([frame] * 2)})


def test_an_exact_fit_says_so_too_and_takes_bars_at_its_own_size(checked):
    frame = as_openpi(VGA)
    assert checked(frame, "exact", 224, (224, 224))[0].frame is frame
    with pytest.raises(InputError, match=f"got 224x224. {REMOVE}"):
        checked(frame, "exact", 256, (256, 256))


@given(
    height=st.integers(20, 90), width=st.integers(20, 90), share=st.sampled_from([0, 0.5, 1]), fit=st.sampled_from(FITS)
)
def test_any_padded_camera_is_fitted_as_its_own_frame_is(checked, height, width, share, fit):
    assume(abs(height - width) > 2)
    frame = scene(height, width)
    own, boxed = (
        checked(each, fit, 224, (height, width))[0] for each in (frame, padded(frame, max(frame.shape), share))
    )
    np.testing.assert_array_equal(boxed.frame, frame)
    assert boxed.fitted_size == own.fitted_size


def test_a_picture_that_rounding_left_a_pixel_short_is_not_resized_again(checked):
    width = next(width for width in range(300, 900) if int(width / (width / 224)) == 223)
    view, _ = checked(as_vla_cpp(scene(200, width), 224), "pad_centre", 224, (200, width))
    assert view.frame.shape[:2] == view.fitted_size == (int(200 / (width / 224)), 223)


def dark_edged(height, width):
    """Frames that no client has padded. A 4:3 picture in 224x224 would leave 28 rows on each side, or 56 on one."""
    rng, frame = np.random.default_rng(0), scene(height, width)
    yield frame
    yield np.zeros_like(frame)  # A missing camera.
    for top, bottom in ((28, 28), (56, 0), (0, 56)):
        for low, high in ((0, 4), (0, 12), (3, 4), (16, 17)):
            dark = rng.integers(low, high, frame.shape, np.uint8)
            dark[top : height - bottom] = frame[top : height - bottom]
            yield dark
    for rows in (1, 10, 20, 27, 50):
        yield np.concatenate([0 * frame[:rows], frame[rows:]])
    lit = padded(scene(168, 224), 224, 0.5)
    lit[3, 100] = 200
    yield lit


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("trained", [(480, 640), (256, 256), None])
def test_a_dark_edge_and_a_black_frame_reach_the_encoder_untouched(checked, fit, trained):
    for frame in (*dark_edged(224, 224), *dark_edged(240, 320)):
        assert checked(frame, fit, 224, trained)[0].frame is frame


@pytest.mark.parametrize("fit", FITS)
def test_bars_that_training_could_have_had_stay(checked, fit):
    frame = as_openpi(VGA)
    view, warnings = checked(frame, fit, 224, (256, 256))
    assert (view.frame is frame, warnings) == (True, [])


def test_a_black_scene_that_hides_where_the_bars_end_is_refused_and_not_cropped(checked):
    frame = VGA.copy()
    frame[:130], frame[400:] = 0, 0
    lone_object = np.zeros((224, 224, 3), np.uint8)
    lone_object[56:, 100:120] = 200
    either_client = padded(scene(140, 224), 224, 2 / 3)  # Its sharp edge is where vla.cpp's bar would end.
    for boxed in (as_vla_cpp(frame, 224), as_openpi(frame), lone_object, either_client):
        with pytest.raises(InputError, match=f"cannot tell a client's bars from the scene. {REMOVE}"):
            checked(boxed, "pad_centre")
    assert checked(lone_object, "pad_top_left")[0].frame is lone_object


@pytest.mark.parametrize("subsampling", [0, 2])
@pytest.mark.parametrize("quality", [30, 50, 75, 90])
@pytest.mark.parametrize("side", [64, 224, 512])
def test_a_jpegs_bars_never_reach_the_encoder_in_the_wrong_place(checked, side, quality, subsampling):
    for boxed, own, other in ((as_openpi(VGA, side), *FITS[1::-1]), (as_vla_cpp(VGA, side), *FITS[:2])):
        frame = through_jpeg(boxed, quality, subsampling)
        view, _ = checked(frame, own, side)
        assert view.frame is frame or view.frame.shape == (side * 3 // 4, side, 3)
        try:
            outcome = checked(frame, other, side)[0].frame.shape
        except InputError as error:
            outcome = REMOVE in str(error)
        assert outcome in (True, (side * 3 // 4, side, 3))


class Watched(np.ndarray):
    """A frame that notes the size of each operand that a calculation reads from it."""

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        self.read.append(self.size)
        return getattr(ufunc, method)(*map(np.asarray, inputs), **options)

    def __array_finalize__(self, source):
        self.read = getattr(source, "read", [])


@pytest.mark.parametrize(("shape", "lines"), [((480, 640), 0), ((360, 640), 4), ((512, 512), 8)])
def test_of_an_ordinary_frame_at_most_the_outermost_lines_are_read(shape, lines):
    frame = scene(*shape).view(Watched)
    unboxed(
        "top", frame, ImageSize(height=480, width=640), Images(size=ImageSize(height=224, width=224), fit="stretch")
    )
    assert len(frame.read) == lines
    assert max(frame.read, default=0) <= 3 * shape[1]
