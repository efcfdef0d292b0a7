"""Models: bundles, converters, quantization, verification, pipelines and backends."""
