# One bundle for both phases of generation; examples/generate.py says how to get the model.
jobs:
  - name: smollm2
    model: ../models/smollm2-kv-dynamo.onnx
    dims: {batch_size: 1}
    variants:
      - {past_sequence_length: 0} # prefill: a prompt of any length, and an empty cache
      - {sequence_length: 1} # decode: one token, and a cache of any length
