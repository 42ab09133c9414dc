"""Many order books of fixed capacity.

`matcher`, `flow` and `traders` define them in torch, and `loop` puts those together as one operator.
`native` is that operator for the CPU, in Numba.
"""
