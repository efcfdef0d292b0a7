"""The tensors that a request gives its stages. docs/bundles.md lists them."""

from collections.abc import Collection, Sequence

import numpy as np

from taktd.engines.arrays import Array, Floats, Shape, Tensors
from taktd.engines.kinds.images import bilinear_sources
from taktd.engines.kinds.policy.observation import View
from taktd.engines.kinds.policy.spec import Images, PolicySpec


def camera_shapes(spec: PolicySpec) -> dict[str, Shape]:
    size = spec.images.size
    return {
        "frame": (None, None, 3),
        "fitted_size": (2,),
        "frame_pixels": (None, 3),
        **dict.fromkeys(("row_places", "row_weights"), (2, size.height)),
        **dict.fromkeys(("column_places", "column_weights"), (2, size.width)),
        **dict.fromkeys(("pixel_offset", "pixel_scale"), (3, 1, 1)),
    }


def shared_shapes(spec: PolicySpec) -> dict[str, Shape]:
    return {
        **({"latents": (1, *spec.encoder.latent_shape)} if spec.encoder else {}),
        "token_ids": (1, None),
        "padded_token_ids": (1, spec.max_tokens),
        **dict.fromkeys(("token_count", "camera_count"), (1,)),
        "state": (1, spec.history or 1, spec.state.size),
        **({"step_noise": (spec.solver.steps, *spec.noise_shape)} if spec.solver.method == "ddpm" else {}),
        **{
            f"frames_{index}": (spec.history or 1, size.height, size.width, 3)
            for index, size in enumerate(spec.camera_sizes if spec.images.fit == "as_trained" else ())
        },
    }


def camera_tensors(view: View, images: Images, wanted: Collection[str]) -> Tensors:
    if images.fit == "as_trained":  # Those frames are among the shared tensors.
        return {}
    scaling, (height, width, _), size = view.camera.scaling, view.frame.shape, images.size
    centred = images.fit == "pad_centre"
    tensors: Tensors = {
        "frame": view.frame,
        "fitted_size": np.array(view.fitted_size, np.int64),
        "frame_pixels": view.frame.reshape(-1, 3),
        "pixel_offset": np.array(scaling.offset, np.float32).reshape(3, 1, 1),
        "pixel_scale": np.array(scaling.scale, np.float32).reshape(3, 1, 1),
    }
    if "frame_pixels" in wanted:
        tensors["row_places"], tensors["row_weights"] = bilinear_sources(
            height, view.fitted_size[0], size.height, width, centred
        )
        tensors["column_places"], tensors["column_weights"] = bilinear_sources(
            width, view.fitted_size[1], size.width, 1, centred
        )
    return {name: tensor for name, tensor in tensors.items() if name in wanted}


def shared_tensors(
    spec: PolicySpec, ids: Array, state: Floats, views: Sequence[View], wanted: Collection[str]
) -> Tensors:
    count = ids.shape[1]
    # Padding is masked but still computed. A real word keeps it within the ranges that calibration saw.
    padded = np.full((1, spec.max_tokens), ids[0, -1] if count else 0, np.int64)
    padded[:, :count] = ids
    tensors = {
        "token_ids": ids,
        "padded_token_ids": padded,
        "token_count": np.array([count], np.int64),
        "camera_count": np.array([len(views)], np.int64),
        "state": np.atleast_2d(state)[None],
        **{f"frames_{index}": view.frame for index, view in enumerate(views)},
    }
    return {name: tensor for name, tensor in tensors.items() if name in wanted}


def real_latents(tensors: Tensors) -> Floats | None:
    """Without the slots that the request left unused."""
    latents, present = tensors.get("latents"), tensors.get("present")
    return latents if latents is None or present is None else latents[:, present > 0]
