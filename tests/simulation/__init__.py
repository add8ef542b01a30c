"""Evidence about the engine as a whole: a seeded simulation, real kills, and deliberate breaks.

    PYTHONPATH=tests python -m simulation.soak     # many schedules and kills; --replay SEED tells one's story
    PYTHONPATH=tests python -m simulation.breaks   # breaks a copy of the engine, and expects the suite to notice

A schedule (`schedule`) draws a saga or a scope (`plans`), declares it (`tools`, `hooks`) and calls it (`callers`). The
real runtime runs it, sync and async, in processes (`process`) whose threads and loops live on virtual time (`system`,
`threads`, `loop`, `timeline`). Faults (`weather`, `network`), `deploys` and `people` interfere. `checker`, with `order`
and `truth`, judges by what really happened (`world`) and by the ledger's JSON (`stored`). None of those imports amends.
"""
