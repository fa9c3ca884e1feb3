# One bundle for both phases of generation. `python -m benchmarks.export_models smollm2-kv -o models` makes the model.
jobs:
  - name: smollm2
    model: ../models/smollm2-kv-dynamo.onnx
    dims: {batch_size: 1}
    variants:
      - {past_sequence_length: 0} # prefill: a prompt of any length, and an empty cache
      - {sequence_length: 1} # decode: one token, and a cache of any length
