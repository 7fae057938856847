"""The contract between models and backends: the ops, and how a model names its weights."""
