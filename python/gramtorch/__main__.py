"""`python -m gramtorch` is the `gramkernels` command, in the form that `torchrun -m` takes."""

from gramtorch.cli import main

main()
