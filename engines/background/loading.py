"""From a specification and its loaded stages to the engine that runs them."""

from taktd.engines.background.network import Network
from taktd.engines.bundle.background_spec import BackgroundSpec, WorldSpec
from taktd.engines.kinds.segmentation.promptable import PromptableSegmenter
from taktd.engines.kinds.segmentation.segmenter import Segmenter
from taktd.engines.kinds.segmentation.semantic import SemanticSegmenter
from taktd.engines.kinds.world.model import WorldModel


def engine_for(spec: BackgroundSpec, network: Network) -> Segmenter | WorldModel:
    if isinstance(spec, WorldSpec):
        return WorldModel(spec, network)
    return PromptableSegmenter(spec, network) if spec.prompting else SemanticSegmenter(spec, network)
