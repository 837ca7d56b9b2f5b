"""Graphs of ONNX operators, and the passes that turn a model into a step of training.

An architecture (`layers`) or a user's file (`importer`) becomes a graph of `tensor`s, built with
`ops`. A row of `covey.tasks` adds a head and one of the `losses`, which makes an `objective`, and
`selection` says which weights it trains. Then `step` applies `training_mode`, `lowering`,
`autodiff` with its table of `gradients`, and `optimisers`. `export` writes any graph as ONNX.

`covey.compiler` drives these for a job. It runs on the aggregator; devices need only `covey.plan`.
"""
