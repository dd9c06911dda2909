"""The child process that compiles kernels, and what its parent must know of them.

The kernel cache is keyed on the files of this folder. So they import each other by relative
names, and nothing else of ours.
"""
