"""Evidence about the engine as a whole: a seeded simulation, real kills, and deliberate breaks.

    PYTHONPATH=tests python -m simulation.soak     # many schedules and kills; --replay SEED tells one's story
    PYTHONPATH=tests python -m simulation.breaks   # breaks a copy of the engine, and expects the suite to notice

A schedule (`schedule`) draws a saga or a scope (`plans`, `tools`, `callers`) and runs it on the real asyncio runtime,
in processes that live on virtual time (`timeline`, `process`). Faults (`weather`) and people (`people`) interfere.
`checker`, with `order` and `truth`, judges by what really happened (`world`). None of those four imports amends.
"""
