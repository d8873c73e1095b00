"""What `torch.compile` traces in place of gradtx's own code.

Importing Dynamo takes seconds, and eager code never needs it. So the rest of the package imports
these modules only under `if torch.compiler.is_dynamo_compiling()`. Dynamo carries out an import
that it meets, which registers their functions with it just in time.
"""
