"""Makes a chain of links one differentiable operation, with one node in autograd's graph.

In a chain, stages that work on rows alternate with linear layers. Going forward, a linear layer
takes in the stage after it. Going backward, it takes in the stage before it.

A node saves no result that the user sees, so results may be modified in place. What it saves
instead, such as the normalized rows, are further outputs of the node. They have gradients like any
other, which is what makes a backward pass differentiable in turn.
"""
