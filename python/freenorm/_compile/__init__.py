"""The backend of `torch.compile`. It rewrites Dynamo's graph, and hands that to Inductor.

Dynamo's graph comes before autograd, so the operations that replace its nodes bring their own
backward passes. It also comes before autocast and functionalization, which `hazards` allows for.

`rewrite` runs the passes. `graph` reads and edits a graph, `patterns` finds the parts of a block,
and `fusions` lists the calls that could replace them. `choices` picks among those, `insertion` puts
them in, and `decisions` says why. docs/architecture.md has the other modules.

`torch.compile` finds `backend` through an entry point, and `fuse_exported` is the way in for an
exported program. Only `report` is imported with the package, as the rest loads Dynamo and SymPy.
"""

from torch.export import ExportedProgram

from freenorm._calls.checks import flag


def fuse_exported(program: ExportedProgram, *, attention: bool = True) -> ExportedProgram:
    """Returns the program with the fusions of `torch.compile(backend="freenorm")`.

    `program` is left as it is, and the two share their parameters. `record_fusions` reports on it.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"program is a {type(program).__name__}; expected an ExportedProgram")
    from freenorm._compile import export

    return export.fuse(program, attention=flag("attention", attention))
