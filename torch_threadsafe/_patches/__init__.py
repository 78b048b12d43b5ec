"""The patches, grouped by what they mend. Each module holds one patch and opens with the race that it cures.

Importing a module registers its patch. No patch depends on the order in which they are applied.
`groundwork` has no patch of its own, only steps that several share.
"""

from . import children, cuda_graphs, dynamo, eager, forks, imports, kernels, random, state, tracing
