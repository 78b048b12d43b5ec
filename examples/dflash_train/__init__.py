"""A trainer for DFlash speculative-decoding drafters: target threads feed drafter threads in one process.

Imports only go down this list:

    cli, commands
    plan                              a run's costs, from configs alone
    training, evaluate, regenerate    what the commands of these names do
    output, inference, corpus         a run's folder; decoding with the target; a run's samples
    migrations                        all that is done for what an earlier release stored
    target, optimiser
    drafter, data
    devices, config, display
"""
