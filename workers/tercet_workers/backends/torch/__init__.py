"""The PyTorch back end: `loading.load` runs it on a CPU and `loading.load_cuda` on a GPU.

    loading.py                       Putting it together for a device
    backend.py, checks.py, batch.py  From rows to checked indices on the device
    model.py, sampling.py            The forward pass and sampling
    attention.py, mlp.py             The two halves of a layer, in each of their kinds
    weights.py                       From a checkpoint to tensors on the device
    operators.py                     The operators between matrix products
    plain_operators.py               Those in plain PyTorch
    kernels.py, triton_operators.py  The same in Triton, and the tile sizes to tune
    cuda_graphs.py                   Decode steps as CUDA graphs
    cache.py                         The KV layout, and pages to and from the wire

On CUDA, matrix products are cuBLAS's. One attention kernel reads the cache's blocks in place; for decode it
splits each context several ways, and a second kernel merges the parts. A step with prompt tokens is launched
kernel by kernel, and so is every step of a model with experts. Latent attention is plain PyTorch everywhere.
"""
