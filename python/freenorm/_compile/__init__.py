"""The backend of `torch.compile`. It rewrites Dynamo's graph, and hands that to Inductor.

Dynamo's graph comes before autograd, so the operations that replace its nodes bring their own
backward passes. It also comes before autocast and functionalization, which `hazards` allows for.

`torch.compile` finds `backend` through an entry point. Only `report` is imported with the package,
as the rest loads Dynamo and SymPy.
"""
