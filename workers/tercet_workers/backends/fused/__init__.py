"""The back end for CPUs: a step, sampling included, is one call into C.

    *.py, c/module.c, c/rows.c           From Python to C, where every size and index is checked
    c/model.c, c/weights.c, c/pages.c    Memory, packing and quantising, and KV to and from the wire layout
    c/step.c, c/attention.c, c/sample.c  The forward pass and sampling
    c/experts.c                          Routing, and experts run on the tokens that chose them
    c/pool.c                             Threads, which claim small items of work
    c/kernels/, c/isa_*.c                The arithmetic, written once and compiled for each instruction set

Weights are packed at load into panels of 32 outputs, in huge pages, as two long streams in the order that a
step reads them. A thread multiplies up to 96 rows by a panel. With a few rows it streams the panel from
memory, and they cost little more than one. With more it works from cache and meanwhile prefetches its next
panel, even one of the next matrix.
"""
