"""A `podTemplate`: the part of a pod that a template or a workgroup writes itself."""
