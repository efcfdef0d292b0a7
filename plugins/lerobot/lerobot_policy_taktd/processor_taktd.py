"""The steps around the policy. They leave frames and joints in the robot's units, since the daemon normalises."""

from lerobot.processor import AddBatchDimensionProcessorStep, PolicyProcessorPipeline, RenameObservationsProcessorStep
from lerobot.processor.factory import make_policy_processor_pipelines

from lerobot_policy_taktd.configuration_taktd import TaktdConfig


def make_taktd_pre_post_processors(
    config: TaktdConfig, dataset_stats: object = None
) -> tuple[PolicyProcessorPipeline, PolicyProcessorPipeline]:
    steps = [RenameObservationsProcessorStep(rename_map=config.rename_map), AddBatchDimensionProcessorStep()]
    before, after = make_policy_processor_pipelines(steps, [])
    return before, after
