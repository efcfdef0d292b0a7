"""SAM 2 and 2.1 in transformers' format, for single images."""

from functools import partial

from taktd.engines.documents import parse
from taktd.engines.errors import CheckpointError
from taktd.engines.families.checkpoint.config import Hints
from taktd.engines.families.checkpoint.weights import Weights
from taktd.engines.families.recipe import Recipe, StageRecipe
from taktd.engines.families.sam2.config import PreprocessorConfig, Sam2Config
from taktd.engines.families.sam2.decoder import MAX_POINTS, prompt_graph
from taktd.engines.families.sam2.hiera import image_stages
from taktd.engines.kinds.inputs import ImageSize, Picture
from taktd.engines.kinds.segmentation.spec import Prompting, SegmentationSpec
from taktd.engines.repository import Repository

_UNUSED = (
    # The video tracker.
    r"memory_.*|mask_downsample\..*|object_pointer_proj\..*|temporal_positional_encoding_projection_layer\..*",
    r"no_memory_positional_encoding|no_object_pointer|occlusion_spatial_embedding_parameter",
    r"mask_decoder\.pred_obj_score_head\..*",
    # Masks as prompts.
    r"prompt_encoder\.mask_embed\..*",
)


def read(source: Repository, hints: Hints) -> Recipe:
    hints.refuse_all_but("SAM 2")
    config = parse(Sam2Config, source.json("config.json"), f"{source.name}/config.json", CheckpointError)
    preprocessor, decoder, side = _read_preprocessor(source), config.mask_decoder_config, config.size_px
    if (preprocessor.size.height, preprocessor.size.width) != (side, side):
        raise CheckpointError(f"{source.name}: the processor's size is not config.json's image_size of {side}")
    tensors = Weights(source.require("model.safetensors"))
    for pattern in _UNUSED:
        tensors.skip(pattern)
    spec = SegmentationSpec(
        frame=Picture(size=ImageSize(height=side, width=side), resize="stretch_antialiased"),
        labels=None,
        prompting=Prompting(
            max_points=MAX_POINTS,
            stability_delta=decoder.dynamic_multimask_stability_delta,
            min_stability=decoder.dynamic_multimask_stability_thresh * decoder.dynamic_multimask_via_stability,
        ),
    )
    prompt = StageRecipe("prompt", "prompt", partial(prompt_graph, tensors, config))
    return Recipe("sam2", spec, [*image_stages(tensors, config, preprocessor), prompt], tensors)


def _read_preprocessor(source: Repository) -> PreprocessorConfig:
    """The image processor's settings, which transformers 5 saves inside the processor's file."""
    name = "preprocessor_config.json"
    if source.find(name) is None and source.find("processor_config.json") is not None:
        document = source.json(name := "processor_config.json").get("image_processor")
    else:
        document = source.json(name)
    return parse(PreprocessorConfig, document, f"{source.name}/{name}", CheckpointError)
