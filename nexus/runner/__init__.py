"""The Python runner: what runs inside a pod, or a local Job, for a template that has a `function`.

The image may have nothing but Python 3.9, so this package imports only the standard library. It travels in
a variable of the Job and is loaded under another name, so its modules import each other by relative names.
"""
