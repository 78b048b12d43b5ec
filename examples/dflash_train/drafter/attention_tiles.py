"""The GPUs that the attention kernel is tiled for. This can be imported where Triton is not."""

#: Where the Triton kernel runs, by a GPU's major capability and the head size: the tile and the pipeline
#: stages of its backward pass. A block has 227 KiB of shared memory on Hopper (9), and 99 KiB on sm_120 (12).
BACKWARD_TILES = {(9, 64): (64, 3), (9, 128): (128, 3), (12, 64): (64, 3), (12, 128): (64, 2)}
