"""CPU kernels in Numba. They work on raw addresses, so their wrappers check every tensor."""
