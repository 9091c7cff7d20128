"""Each kind of line in a recording is one dataclass, which its writer and its readers share.

The recorder imports these in the user's environment, so they need only the standard library.
"""
